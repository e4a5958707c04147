"""A session's tokens are redacted in answers, and its data is not."""

from itertools import count

import pytest

from stillsane.redaction.patterns import is_session_token
from tests.cli.support import capture_baselines
from tests.fakes.provider import Reply


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("session", "sess-0001"),
        ("connect.sid", "10000001"),
        ("csrftoken", "abcdefgh"),
        ("thread", "thread-17"),
        ("job_id", "10000001"),
        ("s", "abc12345"),
        ("s", "xKqPzLmN"),
        ("plan", "3f2b8c1e-9d4a-4e6f-a1b2-7c8d9e0f1a2b"),
    ],
)
def test_is_session_token_credential_or_id_is_true(name, value):
    assert is_session_token(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("plan", "Enterprise"),
        ("plan", "ProPlus2027"),
        ("plan_id", "tier-2"),
        ("session", "Cancelled"),
        ("task", "Refund the order"),
        ("balance", "1049.99"),
        ("balance", "12345678"),
        ("renewal", "2027-03-31"),
        ("model", "gpt-4o-mini"),
        ("city", "Düsseldorf"),
    ],
)
def test_is_session_token_data_is_false(name, value):
    assert not is_session_token(name, value)


@pytest.fixture
def account(cli):
    """An app whose login sets a plan and a new token, both of which its answers repeat."""
    account, numbers = {"plan": "Enterprise"}, count(1)

    def build_reply(prompt):
        request = cli.provider.requests[-1]
        if request.path.endswith("/login"):
            return Reply(
                body={"t": f"tok-{next(numbers):04}"}, headers={"set-cookie": f"plan={account['plan']}"}
            )
        return Reply(body=f"Your plan is {account['plan']}. Reference {request.headers['x-api-key']}.")

    cli.provider.answer = build_reply
    login = {"path": "/login", "save": {"t": "t"}}
    target = cli.build_target(type="http", setup=login, headers={"X-Api-Key": "{{t}}"})
    capture_baselines(cli, "a", strategy="exact", config={"targets": [target]})
    return account


def test_check_rotating_token_passes_and_changed_cookie_is_drift(cli, account):
    assert cli.run_json("check")["level"] == "pass"
    account["plan"] = "Cancelled"
    [result] = cli.run_json("check")["probes"]
    assert (result["level"], result["now"]["text"]) == (
        "drift",
        "Your plan is Cancelled. Reference [redacted].",
    )
    assert not any(b"tok-0" in data for data in cli.read_state_files().values())


def test_check_baseline_with_redacted_cookie_passes_with_note_until_recaptured(cli, account):
    [path] = cli.state.glob("baselines/*/*/v1/samples.jsonl")
    path.write_text(path.read_text().replace("Enterprise", "[redacted]"))
    [result] = cli.run_json("check")["probes"]
    assert result["level"] == "pass"
    assert "Recapture the baseline to compare it." in " ".join(result["notes"])

    assert cli.run("baseline").returncode == 0
    [result] = cli.run_json("check")["probes"]
    assert (result["level"], result["baseline_version"]) == ("pass", 2)
    assert b"Enterprise" in cli.read_state_files("baselines")["baselines/prod/a/v2/samples.jsonl"]
