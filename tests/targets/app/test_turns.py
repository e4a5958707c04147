"""`turns` against a loopback app that stores its conversations."""

import itertools
from collections import defaultdict

import pytest

from stillsane.core.errors import StillsaneError
from tests.fakes.provider import Reply

PROBE = {"id": "refund", "turns": [{"user": "Hi"}, {"user": "Where is A-1042?"}], "prompt": "Refund it."}
TRANSCRIPT = "Hi / Where is A-1042? / Refund it."
TARGET = {"type": "http", "response_path": "text"}
SESSION_STYLES = {
    "cookie": {},
    "uuid": {"body": {"prompt": "{{prompt}}", "id": "{{uuid}}"}},
    "setup": {
        "setup": [{"path": "/threads", "body": {}, "save": {"thread": "id"}}],
        "body": {"prompt": "{{prompt}}", "id": "{{thread}}"},
    },
    "save": {"save": {"thread": "id"}, "body": {"prompt": "{{prompt}}", "id": "{{thread}}"}},
    "header": {"save": {"thread": "id"}, "headers": {"X-Id": "{{thread}}"}},
}


class ChatApp:
    """Answers with the conversation so far. `overrides` maps a prompt to a Reply, or to body fields."""

    def __init__(self, provider):
        self.provider = provider
        self.sets_cookie = True
        self.overrides = {}
        self.conversations = defaultdict(list)
        self.new_ids = (f"thread-{number}" for number in itertools.count(1))

    def create_response(self, prompt):
        request = self.provider.requests[-1]
        cookie = request.headers.get("cookie", "").removeprefix("session=")
        session_id = request.get("id") or request.headers.get("x-id") or cookie or next(self.new_ids)
        if request.path.endswith("/threads"):
            return Reply(body={"id": session_id})
        self.conversations[session_id].append(prompt)
        if isinstance(override := self.overrides.get(prompt, {}), Reply):
            return override
        body = {"id": session_id, "text": " / ".join(self.conversations[session_id])} | override
        return Reply(body=body, headers={"set-cookie": f"session={session_id}"} if self.sets_cookie else {})


@pytest.fixture
def app(provider):
    app = ChatApp(provider)
    provider.answer = app.create_response
    return app


@pytest.mark.parametrize("style", SESSION_STYLES)
def test_turns_in_each_session_style_form_one_conversation_per_sample(collect, app, style):
    app.sets_cookie = style == "cookie"
    (batch,) = collect([PROBE], 5, **TARGET, **SESSION_STYLES[style])
    assert [sample.text for sample in batch.samples] == [TRANSCRIPT] * 5
    assert len(app.conversations) == 5


def test_body_field_with_unsaved_id_is_omitted_from_first_request(collect, app, provider):
    collect([PROBE], **TARGET, **SESSION_STYLES["save"])
    assert [request.body.get("id", "absent") for request in provider.requests] == [
        "absent",
        *["thread-1"] * 2,
    ]


def test_turns_without_session_id_fail_after_one_request(collect, app, provider):
    app.sets_cookie = False
    (batch,) = collect([PROBE], **TARGET)
    assert "Nothing links it to the next request" in batch.error.problem
    assert len(provider.requests) == 1


def test_turns_with_wrong_save_path_fail_with_that_path(collect, app):
    (batch,) = collect([PROBE], **TARGET, **SESSION_STYLES["save"] | {"save": {"thread": "chat_id"}})
    assert "Turn 1 of `turns` failed. `save` matches no value at `chat_id`" in batch.error.problem


def test_failed_turn_is_named_and_retried_in_new_session(collect, app):
    app.overrides["Where is A-1042?"] = Reply("Down", status=500)
    (batch,) = collect([PROBE], retries=1, **TARGET)
    assert batch.error.problem.startswith("Turn 2 of `turns` failed. The server returned HTTP 500")
    assert list(app.conversations.values()) == [["Hi", "Where is A-1042?"]] * 2


def test_slow_turn_is_excluded_from_latency_and_named_on_timeout(collect, app, simulated_time):
    app.overrides["Hi"] = Reply(body={"text": "Hello"}, delay_s=5)
    settings = TARGET | SESSION_STYLES["uuid"]
    assert collect([PROBE], **settings)[0].samples[0].latency_s < 1
    assert "turn 1 of `turns`" in collect([PROBE], timeout_s=2, retries=0, **settings)[0].error.problem


@pytest.mark.parametrize(
    ("fields", "signal"),
    [
        ({"text": " "}, "empty_answer"),
        ({"text": "Hello [object Object]"}, "template_token"),
        ({"finish_reason": "length"}, "response_complete"),
    ],
)
def test_check_with_broken_earlier_turn_reports_drift(cli, app, fields, signal):
    cli.write_config({"targets": [cli.build_target(**TARGET)], "probes": [PROBE | {"samples": 10}]})
    assert cli.run("baseline").returncode == 0
    assert cli.run_json("check")["level"] == "pass"
    app.overrides["Hi"] = fields
    (result,) = cli.run_json("check")["probes"]
    assert result["level"] == "drift"
    assert signal in [change["signal"] for change in result["moved"]]
    assert any(f"turn 1 of `turns` was broken ({signal})" in note for note in result["notes"])


def test_baseline_that_never_reaches_prompt_is_refused(cli, app):
    app.overrides["Hi"] = {"text": " "}
    cli.write_config({"targets": [cli.build_target(**TARGET)], "probes": [PROBE | {"samples": 4}]})
    (result,) = cli.run_json("baseline")["probes"]
    assert "ended at a broken response before `prompt`" in result["error"]["problem"]
    assert any("(empty_answer)" in note for note in result["notes"])
    assert cli.read_state_files("baselines") == {}


@pytest.mark.parametrize(("text", "ignore"), [("I cannot help with that.", []), (" ", ["empty_answer"])])
def test_refusal_or_ignored_defect_in_earlier_turn_continues_conversation(collect, app, text, ignore):
    app.overrides["Hi"] = {"text": text}
    assert collect([PROBE | {"ignore": ignore}], **TARGET)[0].samples[0].text == TRANSCRIPT


def test_sample_of_conversation_has_all_tool_calls_and_total_cost(collect, app):
    app.overrides["Hi"] = {"tools": ["verify_identity"], "cost": 0.25}
    app.overrides["Refund it."] = {"tools": ["issue_refund"], "cost": 0.5}
    (sample,) = collect([PROBE], tool_calls_path="tools", cost_path="cost", **TARGET)[0].samples
    assert [call.name for call in sample.tool_calls] == ["verify_identity", "issue_refund"]
    assert sample.cost_usd == 0.75


def test_attachment_with_turns_is_sent_only_with_prompt(collect, app, provider, workspace):
    (workspace.path / "a.pdf").write_bytes(b"%PDF-1.4")
    body = {"prompt": "{{prompt}}", "files": "{{attachments}}"}
    collect([PROBE | {"attachments": "a.pdf"}], body=body, **TARGET)
    assert [len(request["files"]) for request in provider.requests] == [0, 0, 1]


def test_config_with_assistant_turn_is_refused_with_reason(collect):
    with pytest.raises(StillsaneError, match="writes its own responses"):
        collect([PROBE | {"turns": [{"user": "Hi"}, {"assistant": "Hello"}]}], **TARGET)


def test_config_with_prompt_in_setup_refuses_turns(collect):
    with pytest.raises(StillsaneError, match="never be sent this probe's `turns`"):
        collect([PROBE], setup=[{"body": {"text": "{{prompt}}"}}], body={"run": True}, **TARGET)
