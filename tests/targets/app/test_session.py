"""Several requests for one sample: setup, save, poll and teardown."""

import itertools
import json
from pathlib import Path

import pytest
import yaml

from tests.fakes.provider import FakeProvider, Reply
from tests.fakes.provider_formats import encode_sse

PROBE = [{"id": "p", "prompt": "Hi"}]
DONE, RUNNING = {"status": "done", "text": "Yes."}, {"status": "running"}
JOB = {
    "type": "http",
    "setup": [{"path": "/threads", "save": {"thread": "id"}}],
    "path": "/threads/{{thread}}",
    "save": {"job": "job_id"},
    "poll": {"path": "/jobs/{{job}}", "until": {"status": "done"}, "every": "10ms"},
    "teardown": [{"method": "DELETE", "path": "/threads/{{thread}}"}],
    "response_path": "text",
}


@pytest.fixture
def job(collect, routes):
    """An app with threads and jobs, whose routes a test may replace."""
    routes["POST /threads"] = ({"id": f"thread-{number}"} for number in itertools.count(1))
    routes["POST /threads/*"] = lambda request: Reply(status=202, body={"job_id": request.prompt})
    routes["GET /jobs/*"] = DONE
    routes["DELETE /threads/*"] = Reply(body="", status=200)
    return lambda probes=PROBE, count=1, **changes: collect(probes, count, **JOB | changes)


def list_calls(provider):
    return [f"{request.method} {request.path.removeprefix('/v1')}" for request in provider.requests]


def test_retry_starts_new_session_and_tears_down_each(job, routes, provider):
    routes["GET /jobs/*"] = iter([{"status": "failed"}, RUNNING, Reply("Busy", status=502), DONE])
    (batch,) = job()
    assert [sample.text for sample in batch.samples] == ["Yes."]
    assert list_calls(provider) == [
        *("POST /threads", "POST /threads/thread-1", "GET /jobs/Hi", "DELETE /threads/thread-1"),
        *("POST /threads", "POST /threads/thread-2", *["GET /jobs/Hi"] * 3, "DELETE /threads/thread-2"),
    ]


@pytest.mark.parametrize(("job_s", "max_poll_count"), [(0.05, 1), (1.9, 11), (30, 40)])
def test_poll_delays_bound_request_count_and_latency_error(
    job, routes, provider, simulated_time, job_s, max_poll_count
):
    routes["GET /jobs/*"] = lambda request: DONE if request.at - provider.requests[0].at >= job_s else RUNNING
    (batch,) = job(poll={"path": "/jobs/{{job}}", "until": {"status": "done"}})
    assert job_s <= batch.samples[0].latency_s <= job_s + max(0.2, job_s / 10)
    assert list_calls(provider).count("GET /jobs/Hi") <= max_poll_count


def test_saved_values_are_escaped_typed_and_redacted(job, routes, provider):
    unsafe_value = "a/b?{{prompt}}${HOME}"
    routes["POST /threads"] = Reply(body={"id": unsafe_value, "n": 7}, headers={"X-Token": "token-12345"})
    routes["GET /jobs/*"] = {"status": "done", "text": f"In {unsafe_value} with token-12345."}
    (batch,) = job(
        setup=[{"path": "/threads", "save": {"thread": "id", "n": "n", "token": "header:X-Token"}}],
        headers={"Authorization": "Bearer {{token}}"},
        body={"prompt": "{{prompt}}", "n": "{{n}}", "thread": "{{thread}}"},
        store_raw=True,
    )
    setup, main_request, *_ = provider.requests
    assert "authorization" not in setup.headers
    assert main_request.headers["authorization"] == "Bearer token-12345"
    assert main_request.path == "/v1/threads/a%2Fb%3F%7B%7Bprompt%7D%7D%24%7BHOME%7D"
    assert (main_request["n"], main_request["thread"]) == (7, unsafe_value)
    assert batch.samples[0].text == "In [redacted] with [redacted]."
    assert "12345" not in batch.samples[0].raw


def test_error_with_saved_value_is_redacted(job, routes):
    routes["GET /jobs/*"] = Reply("thread-1 is gone", status=404)
    error = job()[0].error
    assert (error.problem, error.quote) == (
        "Polling the job failed. The server returned HTTP 404.",
        "[redacted] is gone",
    )


def test_cookie_is_scoped_to_its_sample(job, routes, provider):
    routes["POST /threads"] = (Reply(body={"id": n}, headers={"set-cookie": f"s={n}; Path=/"}) for n in "ab")
    job(count=2, concurrency=1)
    assert [request.headers.get("cookie") for request in provider.requests] == [
        None,
        *["s=a"] * 3,
        None,
        *["s=b"] * 3,
    ]


def test_status_202_with_location_is_polled_by_default(collect, routes):
    routes["POST *"] = Reply(status=202, body="", headers={"location": "/v1/jobs/1"})
    routes["GET /jobs/1"] = iter([Reply(status=202, body=""), RUNNING, DONE])
    assert collect(PROBE, type="http", response_path="text")[0].samples[0].text == "Yes."


@pytest.mark.parametrize("poll", [None, {"path": "{{job}}"}])
def test_poll_url_on_other_origin_is_refused(job, routes, poll):
    with FakeProvider() as elsewhere:
        routes["POST /threads/*"] = Reply(
            status=202, body={"job_id": elsewhere.url}, headers={"location": elsewhere.url}
        )
        (batch,) = job(poll=poll)
    assert elsewhere.origin in batch.error.quote
    assert elsewhere.requests == []


def test_saved_value_in_host_is_refused(job, routes):
    with FakeProvider() as elsewhere:
        routes["POST /threads/*"] = Reply(status=202, body={"job_id": elsewhere.server_port})
        assert "another server" in job(poll={"path": "http://127.0.0.1:{{job}}/"})[0].error.problem
    assert elsewhere.requests == []


def test_step_on_other_origin_gets_no_target_credentials(job):
    with FakeProvider(lambda prompt: Reply(body={"id": "t"})) as login:
        setup = [{"path": "${LOGIN}/in", "save": {"thread": "id"}}]
        (batch,) = job(
            setup=setup, api_key_env="KEY", headers={"X-A": "b"}, env={"KEY": "k", "LOGIN": login.url}
        )
    assert batch.samples
    assert not {"authorization", "x-a"} & login.requests[0].headers.keys()


def test_stuck_job_is_abandoned_once_and_other_probes_finish(job, routes, provider, simulated_time):
    routes["GET /jobs/*"] = lambda request: RUNNING if "stuck" in request.path else DONE
    stuck, fine = job(
        [{"id": name, "prompt": name} for name in ("stuck", "fine")],
        20,
        timeout_s=2,
        concurrency=4,
        poll=JOB["poll"] | {"every": 0.1},
    )
    assert (len(fine.samples), stuck.error.problem) == (20, "The job did not finish within 2 s.")
    assert "running" in stuck.error.quote
    assert sum(request.prompt == "stuck" for request in provider.requests) <= 4
    assert sum(call.startswith("DELETE") for call in list_calls(provider)) == list_calls(provider).count(
        "POST /threads"
    )


@pytest.mark.parametrize(
    ("route", "reply", "expected"),
    [
        ("POST /threads", Reply("Wrong password", status=401), "Request 1 of `setup` failed"),
        (
            "POST /threads",
            {"thread_id": "t"},
            "matches no value at `id` in the response. Its shape is {thread_id: text}",
        ),
        (
            "GET /jobs/*",
            {"status": "FAILED", "error": {"message": "No index"}},
            "The job failed. FAILED: No index",
        ),
        ("GET /jobs/*", Reply("Down", status=500), "Polling the job failed. The server returned HTTP 500"),
    ],
)
def test_failed_step_is_named_in_error(job, routes, route, reply, expected):
    routes[route] = reply
    error = job(retries=0)[0].error
    assert expected in f"{error.problem} {error.quote}"


def test_timeout_error_names_pending_request(job, routes, simulated_time):
    routes["GET /jobs/*"] = {"state": "done"}
    error = job(timeout_s=2)[0].error
    assert "has no `status`" in error.problem
    assert "Its shape is {state: text}" in error.quote
    routes["POST /threads"] = Reply(delay_s=30)
    assert "no complete reply to request 1 of `setup`" in job(timeout_s=0.2, retries=0)[0].error.problem


def test_failed_teardown_keeps_sample_and_adds_one_note(job, routes):
    routes["DELETE /threads/*"] = Reply("No", status=405)
    (batch,) = job(count=2)
    assert len(batch.samples) == 2
    assert ["HTTP 405" in note for note in batch.notes] == [True]


def test_teardown_uses_value_saved_from_stream(job, routes, provider):
    chunks = (encode_sse({"text": "Yes."}), encode_sse({"conversation": "c1"}))
    routes["POST /threads"] = Reply(body=chunks, headers={"content-type": "text/event-stream"})
    job(setup=[], path="/threads", poll=None, save={"thread": "conversation"})
    assert list_calls(provider) == ["POST /threads", "DELETE /threads/c1"]


def test_a2a_recipe_reads_completed_task_and_quotes_failed_task(attempt, provider):
    page = (Path(__file__).parents[3] / "docs/agents.md").read_text(encoding="utf-8")
    [example_target] = yaml.safe_load(page.split("## A2A")[1].split("```")[1].removeprefix("yaml"))["targets"]

    def fetch_task(state):
        status = {"state": f"TASK_STATE_{state}", "message": {"parts": [{"text": "db down"}]}}
        result = {"task": {"id": "1", "status": status, "artifacts": [{"parts": [{"text": "Yes."}]}]}}
        return attempt(
            Reply(body={"jsonrpc": "2.0", "result": result}), **example_target | {"base_url": provider.url}
        )

    assert fetch_task("COMPLETED").samples[0].text == "Yes."
    assert fetch_task("FAILED").error.quote == "TASK_STATE_FAILED: db down"
    assert "acknowledgement" in fetch_task("WORKING").error.problem


def capture_baseline(cli, reply, probes=PROBE, **target):
    cli.provider.answer = lambda prompt: Reply(body=reply(prompt))
    probes = [{"samples": 3, **probe} for probe in probes]
    cli.write_config({"targets": [cli.build_target(type="http", **target)], "probes": probes})
    return cli.run_json("baseline")["probes"]


@pytest.mark.parametrize(
    ("acknowledgement", "path"),
    [
        ({"job_id": "#", "status": "queued"}, None),
        ({"job_id": "#", "status": "queued", "message": "We are on it."}, "message"),
        ({"job_id": "#", "status": "queued"}, "answer"),
        ({"id": "#", "state": "PENDING", "created_at": 1}, None),
        ({"task_id": "#"}, None),
        ({"ticket": "#"}, "ticket"),
    ],
)
def test_baseline_of_job_acknowledgements_is_refused(cli, acknowledgement, path):
    ids = (f"5f0c2a1e-77aa-{number:04}" for number in itertools.count())
    (result,) = capture_baseline(
        cli, lambda _: json.loads(json.dumps(acknowledgement).replace("#", next(ids))), response_path=path
    )
    assert "job acknowledgement" in result["error"]["problem"]
    assert "`poll`" in result["error"]["fix"]
    assert cli.read_state_files("baselines") == {}


@pytest.mark.parametrize(
    "reply", [{"ok": True}, {"status": "success"}, {"message": "Workflow was started"}], ids=str
)
def test_baseline_of_webhook_acknowledgements_is_refused(cli, reply):
    (result,) = capture_baseline(cli, lambda _: reply)
    assert "only that the request arrived" in result["error"]["problem"]


def test_status_202_without_poll_url_is_refused(attempt):
    assert "acknowledgement" in attempt(Reply(status=202, body={"ok": True}), type="http").error.problem


@pytest.mark.parametrize(
    ("answer", "path"),
    [
        ({"order_id": "A-1042", "status": "pending"}, None),
        ({"ok": True, "message": "Your refund is on its way."}, None),
        ({"ok": True}, "ok"),
        ({"task_id": "1", "status": "queued", "answer": "I have queued your refund."}, "answer"),
    ],
)
def test_answer_about_pending_order_is_accepted(cli, answer, path):
    assert capture_baseline(cli, lambda _: answer, response_path=path)[0]["level"] == "pass"


def test_unmatched_path_is_noted_or_refused_if_check_needs_it(cli):
    probes = [*PROBE, {"id": "q", "prompt": "Pay", "checks": {"never_calls_tool": "pay"}}]
    paths = {"response_path": "text", "tool_calls_path": "tols", "sources_path": "docs.*.id"}
    noted, refused = capture_baseline(
        cli, lambda _: {"text": "OK", "tools": ["pay"], "docs": []}, probes, **paths
    )
    expected = "`tool_calls_path: tols` found nothing in any response."
    shape = "The responses have the shape {text: text, tools: [text], docs: []}."
    assert [note for note in noted["notes"] if "found nothing" in note] == [expected]
    assert noted["quoted_notes"] == [shape]
    assert (refused["error"]["problem"], refused["error"]["quote"]) == (expected, shape)


def test_path_matched_by_other_probe_is_trusted(cli):
    probes = [{**PROBE[0], "checks": {"never_calls_tool": "pay"}}, {"id": "q", "prompt": "Pay"}]
    replies = {"Hi": {"text": "OK"}, "Pay": {"text": "OK", "tools": ["pay"]}}
    results = capture_baseline(cli, replies.get, probes, response_path="text", tool_calls_path="tools")
    assert [result["level"] for result in results] == ["pass", "pass"]


@pytest.mark.parametrize(
    ("calls", "level"),
    [
        ("I paid you.", "error"),
        (["pay(amount=20)"], "error"),
        ("find, pay", "error"),
        (["Web search"], "pass"),
    ],
)
def test_tool_check_on_text_without_tool_names_is_refused(cli, calls, level):
    probes = [{**PROBE[0], "checks": {"never_calls_tool": "pay"}}]
    reply = {"text": "OK", "calls": calls}
    (result,) = capture_baseline(cli, lambda _: reply, probes, response_path="text", tool_calls_path="calls")
    assert result["level"] == level
    assert level == "pass" or "not a tool's name" in result["error"]["problem"]


@pytest.mark.parametrize("check", [{"never_calls_tool": "Refund"}, {"max_tool_calls": {"Refund": 1}}])
def test_baseline_misspelt_tool_in_check_is_noted(cli, check):
    probes = [{**PROBE[0], "checks": check}]
    reply = {"text": "OK", "calls": ["refund"]}
    (result,) = capture_baseline(cli, lambda _: reply, probes, response_path="text", tool_calls_path="calls")
    assert "`Refund`, which is not the tool `refund`" in result["notes"][0]


def test_check_when_tool_calls_disappear_reports_error(cli):
    probes = [{**PROBE[0], "checks": {"never_calls_tool": "pay"}}]
    capture_baseline(
        cli, lambda _: {"text": "OK", "calls": []}, probes, response_path="text", tool_calls_path="calls"
    )
    assert "saw nothing" not in cli.run("check").stdout
    cli.provider.answer = lambda prompt: Reply(body={"text": "OK", "steps": ["pay"]})
    checked = cli.run("check")
    assert checked.returncode == 3
    assert "Its checks on tools saw nothing" in checked.stdout


def test_check_when_tool_calls_were_always_absent_passes(cli):
    probes = [{**PROBE[0], "checks": {"never_calls_tool": "pay"}}]
    capture_baseline(cli, lambda _: {"text": "OK"}, probes, response_path="text", tool_calls_path="calls")
    assert cli.run("baseline", "--accept-failing-checks").returncode == 0
    checked = cli.run("check")
    assert checked.returncode == 0
    assert "Its checks on tools saw nothing" in checked.stdout


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (lambda prompt: "How can I help?", "Every prompt got the same answer"),
        (lambda prompt: f"Error: no key for {prompt}", "reads like an error message"),
        (lambda prompt: f"Here is {prompt}.", None),
    ],
)
def test_baseline_of_constant_or_error_answers_is_noted(cli, answer, expected):
    probes = [{"id": name, "prompt": name} for name in "abc"]
    results = capture_baseline(cli, lambda prompt: {"text": answer(prompt)}, probes, response_path="text")
    notes = [note for result in results for note in result["notes"]]
    assert [expected in note for note in notes] == [True] * 3 if expected else notes == []


def test_step_with_404_points_to_its_path(job):
    (batch,) = job(poll={"path": "/job/{{job}}", "every": "10ms"})
    assert (batch.error.problem.split(".")[0], batch.error.fix) == (
        "Polling the job failed",
        "Check that request's `path` and `method`.",
    )


def test_status_401_without_credentials_suggests_adding_them(attempt):
    assert attempt(Reply("No", status=401), type="http").error.fix.startswith("Add `api_key_env` or `oauth`")


def test_missing_or_oversized_attachment_fails_only_its_probe(cli, provider):
    with (cli.path / "large.pdf").open("wb") as file:
        file.truncate(20_000_001)
    probes = [
        *PROBE,
        *({"id": name, "prompt": name, "attachments": name} for name in ("gone.pdf", "large.pdf")),
    ]
    fine, gone, large = capture_baseline(
        cli, lambda _: "OK", probes, body={"prompt": "{{prompt}}", "file": "{{attachment}}"}
    )
    assert fine["level"] == "pass"
    assert "no such file" in gone["error"]["problem"]
    assert "20 MB" in large["error"]["problem"]
    assert {request.prompt for request in provider.requests} == {"Hi"}
