"""Samples that `baseline` refuses, or approves only with a note."""

import json

import pytest

from stillsane.core.findings import remove_excerpts
from stillsane.core.report import Report
from tests.fakes.provider import Reply
from tests.fakes.provider_formats import encode_sse


@pytest.fixture
def capture(cli, provider):
    def capture(reply, *flags, **target):
        provider.answer = lambda prompt: reply
        probe = {"id": "p", "prompt": "Hi", "baseline_samples": 10}
        cli.write_config({"targets": [cli.build_target(type="http", **target)], "probes": [probe]})
        return cli.run_json("baseline", *flags)

    return capture


def test_baseline_envelope_without_response_path_names_likely_path(capture):
    reply = Reply(body={"request_id": "r-1", "zq81": {"answer": "Open daily."}})
    report = capture(reply)
    (result,) = report["probes"]
    assert result["level"] == "pass"
    assert any("`response_path` is not set" in note for note in result["notes"])
    assert result["quoted_notes"] == ["The answer is probably at `response_path: zq81.answer`."]
    assert "zq81" not in remove_excerpts(Report.model_validate(report)).model_dump_json()
    assert "`response_path`" not in json.dumps(capture(reply, response_path="$")["probes"][0]["notes"])


def test_baseline_structured_output_without_response_path_has_no_note(capture):
    assert capture(Reply(body={"label": "spam", "score": 0.9}))["probes"][0]["quoted_notes"] == []


@pytest.mark.parametrize(
    ("reply", "target", "expected"),
    [
        (
            Reply(body='{"token": "Open"}\n{"token": " daily."}\n'),
            {},
            "`stream: ndjson`, `response_path: token`",
        ),
        (
            Reply(body={"parts": ["Open daily.", "Open daily."]}),
            {"response_path": "parts.*"},
            "same text twice",
        ),
    ],
)
def test_baseline_raw_events_or_repeated_answer_is_refused_unless_accepted(
    cli, capture, reply, target, expected
):
    assert expected in json.dumps(capture(reply, **target)["probes"][0]["error"])
    assert not any(path.endswith("samples.jsonl") for path in cli.read_state_files())
    assert capture(reply, "--accept-failing-checks", **target)["level"] == "pass"


def test_baseline_response_path_matching_in_no_stream_is_refused(capture):
    events = (encode_sse({"event": "bot", "words": "Open daily."}), encode_sse({"event": "end"}))
    error = capture(Reply(body=events), stream="sse", response_path="text")["probes"][0]["error"]
    assert error["problem"] == "`response_path: text` found nothing in any response."
    assert "words: text" in error["quote"]
