"""The curl parser: each shell's quoting, curl's options, and malformed input."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillsane.core.errors import StillsaneError
from stillsane.importers.curl.conversion import convert_request
from stillsane.importers.curl.parser import parse_curl
from stillsane.importers.curl.shell import split_script

URL = "https://app.example.com/ask"


def parse_command(text):
    return parse_curl(text, lambda message: None)


def quote_chrome_bash(text):
    escaped = re.sub(r"[\\']", r"\\\g<0>", text)
    return "$'" + re.sub(r"[\x00-\x1f\x7f-\x9f!]", lambda match: rf"\u{ord(match[0]):04x}", escaped) + "'"


def quote_bash_double(text):
    return '"' + re.sub(r'[\\"$`]', r"\\\g<0>", text) + '"'


def quote_chrome_cmd(text):
    escaped = re.sub(r"[^a-zA-Z0-9\s_\-:=+~'/.,?;()*`]", r"^\g<0>", re.sub(r'[\\"]', r"\\\g<0>", text))
    return '^"' + re.sub(r"%(?=\w)", "%^", escaped).replace("\n", "^\n\n") + '^"'


def quote_cmd(text):
    return subprocess.list2cmdline([f"{text} "]).removesuffix(' "') + '"'


def quote_powershell(text):
    return "'" + text.replace("'", "''") + "'"


def quote_powershell_double(text):
    return '"' + re.sub(r'[`"$]', r"`\g<0>", text) + '"'


DIALECTS = [
    (shlex.quote, "\\"),
    (quote_chrome_bash, "\\"),
    (quote_bash_double, "\\"),
    (quote_chrome_cmd, "^"),
    (quote_cmd, "^"),
    (quote_powershell, "`"),
    (quote_powershell_double, "`"),
]
FRAGMENTS = [
    *"'\"\\^`$%&|;#!<>(){}@=é语😀 \n\t",
    "$HOME",
    "${X}",
    "$(id)",
    '^"',
    " ^\n",
    " \\\n",
    "curl.exe",
    "a",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join) | st.text(max_size=8)


@pytest.mark.parametrize(("quote", "continuation"), DIALECTS)
@given(text=TEXTS, indent=st.sampled_from([None, 2]), option=st.sampled_from(["-d", "--data-raw", "--json"]))
def test_parse_curl_any_quoted_json_returns_same_body(quote, continuation, text, indent, option):
    body = {"question": text, "options": [1.5, None]}
    content = json.dumps(body, indent=indent, ensure_ascii=False)
    lines = [f"curl {quote(URL)}", f"-H {quote('X-Team: a b')}", f"{option} {quote(content)}"]
    request = parse_command(f" {continuation}\n  ".join(lines))
    assert (request.url, request.method, request.body) == (URL, "POST", body)
    assert (request.headers["x-team"], request.variables) == ("a b", set())


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_split_script_bash_quoting_matches_bash():
    words = r"""a\ b 'it'\''s' "x\"y\\z\n" $'\xc3\xa9\t\101\'\q' a"b"'c' "" "5$" a#b "a\
b" c\
d"""
    output = subprocess.run(["bash", "-c", f"printf '%s\\0' {words}"], capture_output=True, encoding="utf-8")
    assert [word.text for word in split_script(words).commands[0].words] == output.stdout.split("\0")[:-1]


SYNTAX = [
    *FRAGMENTS,
    *(" -H ", " -d ", " -G ", " -F ", " -u ", " --data-urlencode ", " -X ", "<<E\n", "\nE\n", "?k=", "\\u12"),
    *("'a: b'", """'{"q":"a b"}'""", """'{"messages":[{"role":"user","content":1}]}'""", "/chat/completions"),
]


@given(st.lists(st.sampled_from([fragment for fragment in SYNTAX if fragment not in "@<"]), max_size=12))
def test_convert_request_arbitrary_syntax_raises_only_user_errors(fragments):
    try:
        conversion = convert_request(parse_command(f"curl {URL}" + "".join(fragments)), None, {})
    except StillsaneError as error:
        assert error.problem and error.fix
    else:
        assert conversion.probe["prompt"].strip()


@pytest.mark.parametrize(
    "text",
    [
        f"""$ curl -sSLXPOST {URL} -d'{{"q": "It is 5"}}' | jq .answer""",
        f"""```bash\n# Ask\ncurl --url {URL} \\ \n  --data '{{"q": "It is 5"}}' > out.json\n```""",
        f"""curl --request POST '{URL}#top' \\   --data='{{"q": "It is 5"}}'""",
        f"""curl\u00a0{URL}\n  -d @- <<'EOF'\n{{"q": "It is 5"}}\nEOF\n""",
        f'''curl "{URL}" -d "{{\\"q\\": \\"It is 5\\"}}"''',
        f'''curl "{URL}" --data-raw "{{""q"": ""It is 5""}}"''',
        f'''curl "{URL}" ^\n  --data-raw "^{{^\\^"q^\\^":^\\^"It is 5^\\^"^}}"''',
        f'''curl "{URL}" ^\n--data "{{^\n  \\"q\\": \\"It is 5\\"^\n}}"''',
        f"""PS C:\\> curl.exe {URL} -d '{{\\"q\\": \\"It is 5\\"}}'""",
        f'''curl.exe {URL} -d "{{`"q`": `"It is 5`"}}"''',
        """curl app.example.com/ask --json '{"q": "It is 5"}'""",
    ],
)
def test_parse_curl_pasted_variants_return_same_request(text):
    request = parse_command(text)
    assert (request.method, request.url, request.body) == ("POST", URL, {"q": "It is 5"})


@pytest.mark.parametrize(
    "header",
    [
        '"X-Key: $MY_KEY"',
        '"X-Key: ${MY_KEY}"',
        "'X-Key: '$MY_KEY",
        '"X-Key: %MY_KEY%"',
        '"X-Key: $env:MY_KEY"',
    ],
)
def test_parse_curl_shell_variable_stays_reference(header):
    request = parse_command(f"curl {URL} -H {header}")
    assert (request.headers, request.variables) == ({"x-key": "${MY_KEY}"}, {"MY_KEY"})


BROWSER_MULTIPART = (
    r"""-H 'content-type: multipart/form-data; boundary=--B' --data-raw $'----B\r\n"""
    r"""Content-Disposition: form-data; name="q"\r\n\r\nCafé open?\r\n----B--\r\n'"""
)


@pytest.mark.parametrize(
    ("options", "query", "body"),
    [
        ("-d a=1+2 --data-urlencode 'q=x & y'", "", {"a": "1 2", "q": "x & y"}),
        ("-G --data-urlencode 'q=x & y' -d n=1", "?q=x%20%26%20y&n=1", None),
        ("""-F 'q="a; b"' -F 'f=@"in.pdf";type=application/pdf'""", "", {"q": "a; b", "f": Path("in.pdf")}),
        (BROWSER_MULTIPART, "", {"q": "Café open?"}),
        ('--data-raw "q=a^%^20b^&n=1"', "", {"q": "a b", "n": "1"}),
        (r'''-d "{\"q\": \"^{\"}"''', "", {"q": "^{"}),
        ("--data-raw '@home, is 1=1?'", "", "@home, is 1=1?"),
        (r"""-d $'{"q":"caf\xe9 \ud83d\ude00"}'""", "", {"q": "café 😀"}),
    ],
)
def test_parse_curl_data_options_decode_body(options, query, body):
    request = parse_command(f"curl {URL} {options}")
    assert (request.url, request.body) == (URL + query, body)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no `curl` command"),
        (f"Invoke-WebRequest -Uri {URL}", "PowerShell web request"),
        ("curl -H 'Accept: hunter2'", "no URL"),
        (f'curl {URL} \\\n -d \'{{"q": "hunter2', "quote (') on line 2"),
        (f"curl {URL} -H “Key: hunter2”", "typographic quote"),
        (f"curl {URL} -H Key: hunter2", "belongs to no option"),
        (f"curl {URL} -H hunter2", "has no colon"),
        (f"curl {URL} -d", "`--data` on line 1 has no value"),
        (f"""curl {URL} -d '{{"q": "hunter2",}}'""", "not valid JSON"),
        (f"curl {URL} --json {'[' * 50_000}", "not valid JSON"),
        (f"curl {URL} --json {'[' * 40}{']' * 40}", "levels deep"),
        (f"curl {URL} -d @- <<EOF\nhunter2", "no complete heredoc"),
        (f"curl {URL} -K hunter2", "`-K` on line 1"),
        (f"curl {URL} --proxy hunter2", "`--proxy` on line 1"),
        (f"curl {URL} -b hunter2.txt", "names a file"),
        (f"curl {URL} -d a=1 ;\ncurl {URL} -d a=hunter2", "second curl command, on line 2"),
    ],
    ids=lambda value: value[:40],
)
def test_parse_curl_malformed_input_names_cause_without_values(text, message):
    with pytest.raises(StillsaneError) as error:
        parse_command(text)
    assert message in error.value.problem and "hunter2" not in str(error.value)
