"""Recognises credentials by the name that they are stored under, or by their format."""

import base64
import re
import string
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from stillsane.redaction.masking import REDACTION_MARKER, Span

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
VARIABLE = re.compile(rf"\$\{{({VARIABLE_NAME.pattern})\}}")

_CERTAIN_NAME = (
    r"(?:api|access|account|auth|license|private|secret|signing|subscription)[-_ ]?key"
    r"|(?:api|access|auth|secret|private|subscription)[-_]?token"
    r"|secret|passw[a-z]{0,3}|passphrase|authorization|^(?:token|pass|pwd)$"
)
_LIKELY_NAME = (
    r"token(?!s)|jwt|pwd|credentials?|signature|hmac|cookie|session[-_]?id|(?<![a-z])(?:sig|pass)(?![a-z])"
)
_POSSIBLE_NAME = r"key|auth|session$|^code$"
# The matching group selects the test that `is_secret_field` applies to the value.
_SECRET_NAME = rf"(?i:(?P<certain>{_CERTAIN_NAME})|(?P<likely>{_LIKELY_NAME})|{_POSSIBLE_NAME})"
_CREDENTIAL_LABEL = rf"(?i:{_CERTAIN_NAME}|{_LIKELY_NAME})"
# Each match of `_CREDENTIAL_LABEL` contains one of these.
_LABEL_KEYWORDS = "key token secret pass auth jwt pwd credential sig hmac cookie session".split()  # noqa: SIM905

_SESSION_ID_NAME = (
    r"(?i)^id$|(?:thread|conversation|chat|job|task|run|execution|operation|request|message|trace)[-_]?(?:id)?$"
    r"|(?:sess|s|uu)id$|csrf|xsrf|nonce|url$"
)
# Such as `Enterprise`, `ProPlus2027`, `1049` or `500GB`.
_READABLE_RUN = r"(?:[A-Za-z][a-z]{2,20}+|[A-Z]{2,20}+){1,3}[0-9]{0,4}|[0-9]++[A-Za-z]{0,2}"

# Token prefixes. Those of vendors other than model providers follow the rules of gitleaks.
_TOKEN_PREFIXES = (
    # Model providers and LLM tools.
    "sk- gsk_ xai- hf_ api_org_ AIza ya29. pplx- r8_ nvapi- csk- fw_ tvly- lsv2_ pcsk_ "
    # GitHub, GitLab and package registries.
    "github_pat_ ghp_ gho_ ghu_ ghs_ ghr_ GR1348941 glpat- gldt- glft- glffct- glsoat- glrt- glcbt- glimt- "
    "glptt- glagent- gloas- npm_ pypi-AgE rubygems_ "
    # Stripe, Square and Shopify.
    "sk_live_ sk_test_ sk_prod_ rk_live_ rk_test_ rk_prod_ whsec_ sq0csp- sq0atp- shpat_ shpca_ shppa_ "
    "shpss_ "
    # Slack, Brevo, Atlassian, DigitalOcean, Doppler, Grafana, Heroku, Pulumi, Sentry and age.
    "xapp- xoxa- xoxb- xoxe- xoxo- xoxp- xoxr- xoxs- xkeysib- ATATT3 dop_v1_ doo_v1_ dor_v1_ dp.pt. glsa_ "
    "HRKU- pul- sntryu_ AGE-SECRET-KEY-1"
)
_TOKEN_FORMATS = {
    "prefixed": rf"(?:{'|'.join(map(re.escape, _TOKEN_PREFIXES.split()))})[\w-]{{16,}}+={{0,2}}",
    "Bedrock, Grafana, Sentry": r"(?:ABSK|bedrock-api-key-|glc_|sntrys_)[\w+/-]{16,}+={0,2}",
    "AWS": r"(?:A3T[A-Z0-9]|A[BKS]IA|ACCA)[A-Z0-9]{16}",
    "Artifactory": r"(?:AKC|AP[0-9A-F])[A-Za-z0-9]{17,}+(?![\w+/=-])",
    "Databricks": r"dapi[0-9a-f]{32}",
    "Discord": r"[MNO][\w-]{23,27}\.[\w-]{6,7}\.[\w-]{27}",
    "Mailchimp": r"[0-9a-z]{32}-us[0-9]",
    "Microsoft Entra": r"[\w~.]{3}[0-9]Q~[\w~.-]{31,34}",
    "SendGrid": r"SG\.[\w-]{22}\.[\w-]{43}",
    "Slack webhook": r"https://hooks\.slack\.com/(?:services|workflows|triggers)/[\w/]{20,}+",
    "SoftLayer": r"https?://api\.softlayer\.com/soap/v3(?:\.1)?/\w{64}",
    "Telegram": r"(?:bot)?[0-9]{8,10}:[\w-]{35}",
    "Twilio": r"(?:AC|SK)[0-9a-z]{32}",
}

# After a separator, which in a URL may be percent-encoded.
_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-F]{2}))"
# The lookahead rejects most separators before the slower alternation of names is tried.
_QUERY_NAME_START = r"[?&;](?=[\w. -]{1,80}+=)[\w.-]{0,40}?"
_QUERY_VALUE = r"(?P<secret>[\w%+/=~-]{8,}+(?:[.:][\w%+/=~-]++)*+)"
_TEXT_VALUE = r"(?P<secret>[\w+/~-]{12,}+(?:\.[\w+/~-]++)*+={0,2})"
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"

_KEY_CHARACTERS = (string.ascii_letters + string.digits + "_+/-").encode()
# Maps a key character to "x", punctuation that may occur inside a token to ".", and the rest to a space.
_CHARACTER_CLASSES = bytes(
    ord("x" if byte in _KEY_CHARACTERS else "." if byte in b".:=%~" else " ") for byte in range(256)
)
_MIN_KEY_RUN = b"x" * 12
_MAX_LABEL_DISTANCE = 40


def is_key_like(text: str) -> bool:
    """Return True for a long run of letters and digits. Names are short words with separators."""
    return any(
        len(run) >= 28 or len(re.findall(r"[0-9]+", run)) >= (1 if len(run) >= 20 else 2)
        for run in re.findall(r"[A-Za-z0-9]{12,}", text)
    )


@lru_cache(maxsize=4096)
def is_random(text: str) -> bool:
    if is_key_like(text) or re.search(rf"[A-Z0-9]{{20}}|{_UUID}", text):
        return True
    return len(re.findall(r"[a-z][A-Z0-9]|[A-Z][0-9]|[0-9][A-Za-z]", text)) >= 5


def is_plain_word(text: str) -> bool:
    return len(text) <= 15 and text.isalpha() and (text[1:].islower() or text.isupper())


def format_key(key: str) -> str:
    """Return a mapping key for an error message, without the value that a missing space joined to it."""
    name = re.split(r"[:=]", key, maxsplit=1)[0]
    return REDACTION_MARKER if is_key_like(name) else name[:60] + ("" if name[:60] == key else "...")


def match_secret_name(name: str) -> re.Match[str] | None:
    """Match the end of `name`, since `token_url` and `password_policy` are not secrets."""
    return re.search(f"{_SECRET_NAME}$", name)


def is_secret_field(name: str, value: str) -> bool:
    """Names such as `stop_token` and `sort_key` are ordinary settings too, so `value` decides for them."""
    if not (match := match_secret_name(name)):
        return False
    if match["certain"]:
        return True
    if not re.fullmatch(r"[^\s<>{}\[\]]{8,}", value):
        return False
    return bool(match["likely"]) or is_random(value) or (name.lower() == "key" and len(value) >= 16)


def is_secret_header(name: str, value: str) -> bool:
    return bool(re.search(_SECRET_NAME, name)) or value.lower().startswith(("bearer ", "basic "))


def is_secret_variable(name: str, value: str) -> bool:
    """Also True where a suffix follows the secret's name, as in `DB_PASSWORD_PROD` or `SECRET_KEY_BASE`."""
    match = match_secret_name(name)
    # A passphrase may contain any character. A chat template's token starts with a bracket.
    if match and match["likely"] and not re.fullmatch(r"[<\[].*[>\]]", value):
        return True
    has_secret_name = match or re.search(_CREDENTIAL_LABEL, name)
    is_mixed_word = re.fullmatch(r"(?=.*[0-9])(?=.*[A-Za-z])(?!.*://)\S{8,}", value)
    return is_secret_field(name, value) or bool(has_secret_name and is_mixed_word)


def is_session_token(name: str, value: str) -> bool:
    """Return True if a cookie or saved value is a credential or an id, and not data such as a plan's name."""
    if is_secret_field(name, value) or is_random(value):
        return True
    if re.search(_SESSION_ID_NAME, name) or match_secret_name(name):
        return " " not in value and not is_plain_word(value)
    return not all(re.fullmatch(_READABLE_RUN, run) for run in re.findall(r"[A-Za-z0-9]{6,}", value))


def has_credential_label(text: str, index: int) -> bool:
    """Return True if a word such as `password` comes shortly before `text[index]`."""
    return bool(re.search(_CREDENTIAL_LABEL, text[max(index - _MAX_LABEL_DISTANCE, 0) : index]))


def _is_basic_login(encoded: str) -> bool:
    try:
        login = base64.b64decode(encoded, validate=True).decode()
    except ValueError:
        return False
    return ":" in login and login.isprintable()


class _Rule(NamedTuple):
    # `pattern` is compiled and run only if the lower-cased text contains one of these.
    keywords: list[str]
    pattern: str
    is_secret: Callable[[str], bool] = bool


_RULES = (
    _Rule(["eyj"], rf"{_WORD_START}(?P<secret>eyJ[\w-]{{8,2000}}+\.[\w-]*+(?:\.[\w-]++|(?<!\.)){{1,3}})"),
    _Rule(
        ["private key"],
        r"(?P<secret>-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,10}-----"
        r"(?:[\s\w+/=\\:,]|-(?!----)){20,}+(?:-----END [A-Z ]{0,40}-----)?)",
    ),
    _Rule(["@"], r"://[^\s:/@\"]{0,200}+:(?P<secret>[^\s/@\"]{1,200}+)@"),
    _Rule(["basic "], r"(?i:basic) (?P<secret>[A-Za-z0-9+/]{6,}+={0,2})", _is_basic_login),
    _Rule(
        ["="], rf"{_QUERY_NAME_START}(?i:{_CERTAIN_NAME})={_QUERY_VALUE}", lambda value: value != "undefined"
    ),
    # A word, as in `?token=expired`, must stay distinct from a real token.
    _Rule(
        ["="],
        rf"{_QUERY_NAME_START}(?i:{_LIKELY_NAME})={_QUERY_VALUE}",
        lambda value: not is_plain_word(value),
    ),
)
# Ordinary text matches these patterns too, so the value must also be random.
_RANDOM_VALUE_RULES = (
    _Rule([""], rf"{_WORD_START}(?P<secret>(?:{'|'.join(_TOKEN_FORMATS.values())})[\w-]*+)", is_random),
    _Rule(["="], rf"[?&;](?i:key|code|auth)={_QUERY_VALUE}", is_random),
    _Rule(["bearer "], rf"(?i:bearer) {_TEXT_VALUE}", is_random),
    _Rule(
        _LABEL_KEYWORDS,
        rf"{_CREDENTIAL_LABEL}[\"'*`]{{0,2}}(?: ?[:=]| is:?)[ \"'*`]{{0,6}}{_TEXT_VALUE}",
        is_random,
    ),
    _Rule(["key"], r"[\"'`](?i:key)[\"'`] ?[:=] ?[\"'`](?P<secret>[\w+/-]{24,}+={0,2})[\"'`]", is_random),
    _Rule(["key", "pw"], r"(?i:key|pw)[:=]{1,2}(?P<secret>[\w-]{44,}+)", is_random),
)


def find_credentials(text: str) -> list[Span]:
    """Return the spans of credentials, possibly overlapping. Most texts cost only substring searches."""
    spans = _apply_rules(_RULES, text, 0, len(text))
    for start, end in _find_random_regions(text):
        spans += _apply_rules(_RANDOM_VALUE_RULES, text, start, end)
    return list(dict.fromkeys(spans))


def has_credential(text: str) -> bool:
    """Also finds a credential that is split by JSON escapes."""
    if "\\" in text:
        text = re.sub(r"\\+(?:u00([0-7][0-9a-fA-F])|([/\"])|[nrt])", _decode_escape, text)
    return bool(find_credentials(text))


def _decode_escape(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else escape[2] or " "


def _apply_rules(rules: Iterable[_Rule], text: str, start: int, end: int) -> list[Span]:
    lower = text[start:end].lower()
    return [
        match.span("secret")
        for rule in rules
        if any(map(lower.__contains__, rule.keywords))
        for match in re.compile(rule.pattern, re.ASCII).finditer(text, start, end)
        if rule.is_secret(match["secret"])
    ]


def _find_random_regions(text: str) -> Iterator[Span]:
    """Yield each word that contains a random run, extended backwards to include a label."""
    runs = text.encode("ascii", "replace").translate(_CHARACTER_CLASSES) + b" "
    offset = 0
    while (start := runs.find(_MIN_KEY_RUN, offset)) >= 0:
        word_end = runs.index(b" ", start)
        if any(map(is_random, re.findall(r"[\w+/-]{12,}", text[start:word_end], re.ASCII))):
            yield max(runs.rfind(b" ", 0, start) - _MAX_LABEL_DISTANCE, 0), word_end + 1
        offset = word_end
