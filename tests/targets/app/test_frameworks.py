"""Apps built with real frameworks go from a baseline to PASS, and to DRIFT when one number changes."""

import hashlib
import json
from contextlib import ExitStack

import pytest

PDF = b"%PDF-1.4\r\n--\xff\x00 an invoice"
SUPPORT = {
    "oauth": {
        "token_url": "${APP_URL}/token",
        "client_id_env": "CLIENT_ID",
        "client_secret_env": "CLIENT_SECRET",
    },
    "setup": [{"path": "/threads", "save": {"thread": "id"}}],
    "path": "/threads/{{thread}}/messages",
    "body": {"text": "{{prompt}}", "message_id": "{{uuid}}"},
    "save": {"job": "job_id"},
    "poll": {
        "path": "/jobs/{{job}}",
        "until": {"status": "done"},
        "fail": {"status": "failed"},
        "every": "20ms",
    },
    "teardown": [{"method": "DELETE", "path": "/threads/{{thread}}"}],
    "response_path": "result.text",
}
UPLOAD = {
    "path": "/extract",
    "headers": {"Content-Type": "multipart/form-data"},
    "body": {"file": "{{attachment}}", "question": "{{prompt}}"},
}
AGENTS = {
    "pydantic-ai": (
        "build_pydantic_ai_app",
        {"path": "/json", "response_path": "output", "tool_calls_path": "messages"},
    ),
    "ag-ui": ("build_pydantic_ai_app", {"path": "/ag-ui", "stream": "ag-ui"}),
    "langgraph": (
        "build_langgraph_app",
        {
            "path": "/invoke",
            "body": {"messages": ["{{turns}}", {"role": "user", "content": "{{prompt}}"}]},
            "response_path": "messages.-1.content",
            "tool_calls_path": "messages",
        },
    ),
}


@pytest.fixture
def deploy(cli):
    """Serves an app, and returns its script. The frameworks are imported here, since that takes seconds."""
    from tests.fakes import frameworks

    def start_app(app, target, **probe):
        script = frameworks.Script()
        address = stack.enter_context(frameworks.serve_app(getattr(frameworks, app)(script)))
        cli.env |= {"APP_URL": address, "CLIENT_ID": "canary", "CLIENT_SECRET": frameworks.CLIENT_SECRET}
        target = cli.build_target(type="http", base_url="${APP_URL}", **target)
        cli.write_config(
            {"targets": [target], "probes": [{"id": "refund", "prompt": "Refund A-1042.", **probe}]}
        )
        return script

    with ExitStack() as stack:
        yield start_app


def assert_pass_then_drift(cli, script):
    """Returns the baseline's first sample."""
    assert cli.run_json("baseline")["level"] == cli.run_json("check")["level"] == "pass"
    script.amount = 200
    done = cli.run("check")
    assert (done.returncode, "200" in done.stdout) == (1, True), done.stdout
    return json.loads(cli.read_state_files()["baselines/prod/refund/v1/samples.jsonl"].splitlines()[0])


def test_fastapi_session_with_expiring_token_passes_then_drifts(cli, deploy):
    script = deploy("build_support_app", SUPPORT)
    assert assert_pass_then_drift(cli, script)["text"] == "I refunded $20. Ref [redacted]."
    assert script.threads == set()
    assert 0 in script.remaining_calls.values()
    stored = b"".join(cli.read_state_files().values()).decode(errors="replace")
    assert not any(secret in stored for secret in [*script.remaining_calls, cli.env["CLIENT_SECRET"]])


def test_fastapi_upload_passes_then_drifts(cli, deploy):
    (cli.path / "in voice.pdf").write_bytes(PDF)
    script = deploy("build_support_app", UPLOAD, attachments="in voice.pdf")
    digest = hashlib.sha256(PDF).hexdigest()
    answer = json.loads(assert_pass_then_drift(cli, script)["text"])
    assert (answer["file"], answer["asked"]) == (
        ["in voice.pdf", "application/pdf", digest[:6]],
        "Refund A-1042.",
    )
    meta = json.loads(cli.read_state_files("baselines")["baselines/prod/refund/v1/meta.json"])
    assert meta["request"]["attachments"] == [f"sha256:{digest}"]
    (cli.path / "in voice.pdf").write_bytes(PDF + b"!")
    assert "attachments" in cli.run_json("check")["probes"][0]["error"]["problem"]


@pytest.mark.parametrize("name", AGENTS)
def test_agent_changed_argument_or_failed_tool_is_reported(cli, deploy, name):
    script = deploy(*AGENTS[name], checks={"calls_tool": "refund"})
    sample = assert_pass_then_drift(cli, script)
    assert sample["text"] == "Done."
    assert [(call["name"], json.loads(call["arguments"])) for call in sample["tool_calls"]] == [
        ("refund", {"order": "A-1042", "amount": 20})
    ]
    script.amount, script.database_is_up = 20, False
    assert "db down" in cli.run("check").stdout


@pytest.mark.filterwarnings("ignore:System prompts in the client")
def test_ag_ui_server_system_turns_and_file_are_accepted(cli, deploy):
    (cli.path / "a.pdf").write_bytes(PDF)
    turns = [
        {"user": "Hi"},
        {"role": "assistant", "tool_calls": [{"name": "refund"}]},
        {"tool": "no"},
        {"assistant": "No."},
    ]
    deploy(*AGENTS["ag-ui"], system="Be brief.", turns=turns, attachments="a.pdf", samples=2)
    assert cli.run_json("baseline")["level"] == "pass"
