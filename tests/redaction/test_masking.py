"""Credentials and `redact` matches are masked, and nothing else is touched."""

import json
import random
import string
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillsane.config.secrets import Secrets
from stillsane.redaction.secrets import redact_request
from tests.cli.support import capture_baselines, get_probe_levels

EMAIL, CARD = r"[\w.+-]+@[\w-]+\.[\w.]+", r"\b\d{16}\b"
MARKER = "[redacted]"
HEX = "0123456789abcdef"
_rng = random.Random(0)


def generate_token(length, alphabet=string.ascii_letters + string.digits):
    return "".join(_rng.choices(alphabet, k=length))


JWT = f"eyJ{generate_token(30)}.eyJ{generate_token(60)}.{generate_token(20)}-{generate_token(22)}"
# The surrounding text, and the credential.
CREDENTIALS = [
    ("Your session is {}.", JWT),
    ("トークンは{}です", JWT),
    ("https://a.example/in?next=%2Fhome%3Fid%3D{}", JWT),
    ("[a](https://b.example/a.pdf?X-Amz-Expires=60&X-Amz-Signature={})", generate_token(64, HEX)),
    ("https://b.example/a?sv=2024&amp;sig={}&amp;se=1", f"{generate_token(20)}%2B{generate_token(22)}%3D"),
    (
        "https://b.example/a?Expires=1&Signature={}&Key-Pair-Id=K1",
        f"{generate_token(30)}~{generate_token(30)}__",
    ),
    ("See https://b.example/reset?token={}, today", "3f2b8c1e-9d4a-4e6f-a1b2-cccccccccccc"),
    ("https://maps.example/api?key={}", generate_token(24)),
    ("postgres://app:{}@db.example/shop", "hunter2"),
    ("Authorization: Bearer {}", generate_token(32)),
    ("Authorization: Basic {}", "bWU6aHVudGVyMg=="),
    ('{{"session_token": "{}", "n": 1}}', generate_token(24)),
    ("Your API key is `{}`.", generate_token(32)),
    ("({})", f"sk-ant-api03-{generate_token(40)}_{generate_token(40)}"),
    ("Use {}, please", f"AIza{generate_token(35)}"),
    ("Use {}.", f"ghp_{generate_token(36)}"),
    ("Use {}.", f"glpat-{generate_token(20)}"),
    ("Use {}.", f"AKIA{generate_token(16, string.ascii_uppercase + '234567')}"),
    ("Use {}.", f"xoxb-123456789012-1234567890123-{generate_token(24)}"),
    ("Use {}.", f"SG.{generate_token(22)}.{generate_token(43)}"),
    ("Use {}.", f"ABSK{generate_token(50)}+{generate_token(30)}/{generate_token(30)}=="),
    ("Use {}.", f"AKCp{generate_token(69)}"),
    ("Use {}.", f"M{generate_token(24)}.{generate_token(6)}.{generate_token(27)}"),
    ("Use {}.", f"{generate_token(32, HEX)}-us12"),
    ("Use {}.", f"pypi-AgEIcHlwaS5vcmc{generate_token(80)}"),
    ("Use {}.", f"SK{generate_token(32, HEX)}"),
    ("Use {}.", f"dapi{generate_token(32, HEX)}"),
    ("Use {}.", f"shpat_{generate_token(32, HEX)}"),
    ("Use {}.", f"abc8Q~{generate_token(34)}"),
    ("https://api.telegram.org/{}/getMe", f"bot1234567890:{generate_token(35)}"),
    ("Post to {}.", f"https://hooks.slack.com/services/T01AB/B02CD/{generate_token(24)}"),
    ("AccountName=shop;AccountKey={};", f"{generate_token(40)}+{generate_token(45)}=="),
    ("cloudant_pw={}", generate_token(64, HEX)),
    (
        "Here:\n{}\nDone",
        f"-----BEGIN PRIVATE KEY-----\n{generate_token(64)}\nabcDEF12==\n-----END PRIVATE KEY-----",
    ),
]


@pytest.mark.parametrize(("template", "credential"), CREDENTIALS, ids=range(len(CREDENTIALS)))
def test_redact_text_credential_is_redacted_in_text_and_json(template, credential):
    redact, text, masked = Secrets().redact_text, template.format(credential), template.format(MARKER)
    assert redact(text) == redact(masked) == masked
    go_json = json.dumps({"answer": text}).replace("/", r"\/").replace("&", r"\u0026")
    assert json.loads(redact(go_json)) == {"answer": masked}


@pytest.mark.parametrize(
    "text",
    [
        "Order 3f2b8c1e-9d4a-4e6f-a1b2-7c8d9e0f1a2b, commit 751bff37182d3f1213fa05d7196b954e230abad9.",
        '{"key": "PROJ-1234", "id": "chatcmpl-9a8B7c6D5e4F3g2H1i0J", "max_tokens": 100, "token": "the"}',
        "The token is case-sensitive. Basic arithmetic. The bearer certificate-holder. A password: required.",
        "https://shop.example/search?key=winter-jackets-on-sale&code=SAVE20&design=scandinavian",
        "https://a.example/reset?token=undefined&signature=required&api_key=undefined",
        "Set api_key=YOUR_API_KEY_HERE and see the task-management-best-practices page.",
        "Mail a@b.example at 10:30, or call getUserAccountDetailsByIdAndName(192.168.10.20).",
    ],
)
def test_redact_text_ordinary_value_is_kept(text):
    assert Secrets().redact_text(text) == text


@pytest.mark.parametrize(
    ("pattern", "text", "masked"),
    [
        (EMAIL, r'{"to": "jos\u00e9.garc\u00eda@example.com"}', '{"to": "[redacted]"}'),
        (EMAIL, r'{"note": "Hi\nbob@example.com"}', r'{"note": "Hi\n[redacted]"}'),
        (EMAIL, r'{"cut off": "jos\u00e9@example.com and', '{"cut off": "[redacted] and'),
        (EMAIL, r'{"inner": "{\"to\": \"jos\\u00e9@a.bc\"}"}', r'{"inner": "{\"to\": \"[redacted]\"}"}'),
        (CARD, '{"score": 0.1234567890123456}', '{"score": 0.1234567890123456}'),
        (CARD, '```json\n{"card": 4111111111111111}\n```', '```json\n{"card": "[redacted]"}\n```'),
        (CARD, "Card 4111111111111111 [1].", "Card [redacted] [1]."),
        (r"\S+@\S+", '{"a":"x","to":"b@c.de","n":1}', '{"a":"x","to":"[redacted]","n":1}'),
        (r'"name": "[^"]*"', '{"name": "Ann", "n": 1}', '{"name": "[redacted]", "n": 1}'),
        (r"\d{4}", r'{"city": "\u5317\u4eac"}', r'{"city": "\u5317\u4eac"}'),
    ],
)
def test_redact_text_pattern_matches_decoded_json(pattern, text, masked):
    assert Secrets().redact_text(text, [pattern]) == Secrets().redact_text(masked, [pattern]) == masked


_TEXTS = st.lists(st.sampled_from(['"', "\\", "\n", " ", "é", "[", "{", ":", "7", "a@b.cd", JWT, "😀"]))
_DOCUMENTS = st.recursive(
    _TEXTS.map("".join) | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
)


@given(st.lists(_DOCUMENTS, max_size=3), st.booleans(), st.sampled_from([None, 2]))
def test_redact_text_any_json_stays_valid_without_secrets(document, ensure_ascii, indent):
    redact, patterns = Secrets().redact_text, [EMAIL, r"\d{3}"]
    masked = redact(json.dumps(document, ensure_ascii=ensure_ascii, indent=indent), patterns)
    assert len(json.loads(masked)) == len(document)
    assert "a@b.cd" not in masked
    assert JWT[-20:] not in masked
    assert redact(masked, patterns) == masked


def test_redact_request_ordinary_body_setting_is_kept():
    body = {"stop_token": "<|endoftext|>", "sort_key": "created_at", "key": "faq-en", "jwt": "{{jwt}}"}
    assert redact_request({"body": body}) == {"body": body}


def test_redact_text_plain_answer_does_not_import_regex():
    script = """import sys; from stillsane.config.secrets import Secrets
Secrets().redact_text('Order 3f2b8c1e-9d4a-4e6f-a1b2-7c8d9e0f1a2b: https://a.example/internationalisation?page=2')
sys.exit('regex' in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_check_redacted_answer_is_checked_before_redaction(cli):
    cli.provider.answer = lambda _: f"Ask help@example.com. Session {JWT}{generate_token(5)}"
    capture_baselines(cli, "a", checks=[{"not_contains": "ceo@example.com"}], config={"redact": EMAIL})
    assert get_probe_levels(cli.run_json("check")) == {"a": "pass"}

    cli.provider.answer = lambda _: f"Ask ceo@example.com. Session {JWT}"
    (result,) = cli.run_json("check")["probes"]
    assert (result["level"], "contract" in {change["kind"] for change in result["moved"]}) == ("drift", True)
    assert [name for name, data in cli.read_state_files().items() if b"eyJ" in data or b"help@" in data] == []


def test_check_added_pattern_passes_and_removed_pattern_is_stale(cli):
    cli.provider.answer = lambda _: "Ask help@example.com about 4111111111111111."
    capture_baselines(cli, "a", config={"redact": EMAIL})
    probes = [{"id": "a", "prompt": "a"}]
    cli.write_config({"probes": probes, "redact": [CARD, EMAIL]})
    assert cli.run_json("check")["level"] == "pass"
    cli.write_config({"probes": probes})
    assert "`redact` changed" in cli.run_json("check")["probes"][0]["error"]["problem"]


def test_check_pattern_timeout_is_error(cli, monkeypatch):
    capture_baselines(cli, "a", config={"redact": "(a|aa)+$"})
    monkeypatch.setattr("stillsane.redaction.secrets.PATTERN_TIMEOUT_S", 0.01)
    cli.provider.answer = lambda _: "a" * 200 + "!"
    (result,) = cli.run_json("check")["probes"]
    assert (result["level"], "`redact` pattern took" in result["error"]["problem"]) == ("error", True)
