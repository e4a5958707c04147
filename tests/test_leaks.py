"""Plants seeded random values in replies, logins and the environment, and searches every output for them."""

import json
import os
import random
import string
import sys
from urllib.parse import quote_plus

import pytest

from tests.fakes.github_server import FakeWebhook
from tests.fakes.provider import Reply
from tests.github.shop import Shop

# The requests that upload a baseline's files.
COMMIT_PATHS = ("/git/blobs", "/git/trees")
SEEDS = range(int(os.environ.get("FUZZ_EXAMPLES", 0)) // 100 or 1)


class Planter:
    """Generates values, and finds them again in any letter case."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        # Each marker, and the case that planted it.
        self.markers = {}
        self.case = ""

    def create_word(self, alphabet=string.ascii_lowercase, length=9):
        word = "".join(self.rng.choices(alphabet, k=length))
        self.markers[word.lower()] = self.case
        return word

    def create_number(self):
        number = int(self.create_word("123456789", 7))
        self.markers[f"{number:,}"] = self.case
        return number

    def create_secret(self):
        """A word, a passphrase or a password with symbols: none has the format of a credential."""
        return self.rng.choice(["{}", "{} 7", "{}!&9", '{}"<1', "{}/+=", "é{}"]).format(self.create_word())

    def assert_absent(self, outputs):
        leaks = {}
        for name, text in outputs.items():
            lower = text.lower()
            for marker, case in self.markers.items():
                if (index := lower.find(marker)) >= 0:
                    leaks.setdefault(case, f"{name}: {text[max(index - 100, 0) : index + 40]}")
        assert not leaks, "\n".join(f"{case}: {context!r}" for case, context in leaks.items())


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {
        path.relative_to(directory).as_posix(): path.read_bytes().decode(errors="replace") for path in paths
    }


# Prints its environment as text, JSON, a form and a Python value, or crashes with it.
PROGRAM = """
import json, os, sys, urllib.parse
values = {name: value for name, value in os.environ.items() if name.startswith("APP_")}
text = " ".join([*values.values(), json.dumps(values), urllib.parse.urlencode(values), repr(values)])
mode = os.environ["MODE"]
sys.exit(text) if mode == "error" else print(mode * 40, text)
"""


@pytest.mark.parametrize("seed", SEEDS)
def test_secrets_echoed_by_targets_reach_no_output_or_file(cli, tmp_path, seed):
    planter = Planter(seed)

    def create_secret(case, create=planter.create_secret):
        planter.case = case
        return create()

    names = ("APP_DB_PASSWORD", "APP_PASS", "APP_API_KEY", "APP_CLIENT_SECRET", "PHRASE", "OTHER")
    environ = {name: create_secret(name) for name in names}
    environ |= {name: create_secret(name, planter.create_word) for name in ("KEY", "HEADER", "APP_TOKEN")}
    environ["APP_DATABASE_URL"] = f"postgres://app:{create_secret('URL', planter.create_word)}@db/shop"
    form_password, token, cookie = (
        create_secret("form"),
        create_secret("token", planter.create_word),
        create_secret("cookie", lambda: planter.create_word(string.ascii_letters + string.digits, 24)),
    )
    (tmp_path / "app.py").write_text(PROGRAM)
    login = {"path": "/login", "save": {"t": "token"}}
    app = {"type": "http", "path": "/chat", "headers": {"Authorization": "Bearer {{t}}"}, "store_raw": True}
    targets = [
        {"name": "program", "type": "command", "command": [sys.executable, "-IS", str(tmp_path / "app.py")]},
        cli.build_target("model", api_key_env="KEY", headers={"X-Api-Token": "${HEADER}"}, store_raw=True),
        cli.build_target("json", setup=login | {"body": {"pass": "${PHRASE}", "x": ["${OTHER}"]}}, **app),
        cli.build_target(
            "form", setup=login | {"body": f"user=a&password={quote_plus(form_password)}"}, **app
        ),
    ]
    sent = [environ[name] for name in ("PHRASE", "OTHER", "KEY", "HEADER")] + [form_password]

    def build_reply(prompt):
        request = cli.provider.requests[-1]
        if request.path.endswith("/login") and environ["MODE"] != "error":
            return Reply(body={"token": token}, headers={"set-cookie": f"s={cookie}"})
        echo = f"{environ['MODE'] * 40} {' '.join(sent)} {json.dumps(request.headers)}"
        if environ["MODE"] == "error":
            return Reply(f"{' '.join(sent)} {request.content.decode()}", status=400)
        if request.path.endswith("/chat"):
            return Reply(body=echo)
        return Reply(echo, tool_calls=[("log", {"text": echo})], model=f"m-{environ['KEY']}")

    cli.provider.answer = build_reply
    outputs = {}
    with FakeWebhook() as hooks:
        alerts = {
            "webhook": f"{hooks.url}/hooks/a",
            "slack_webhook": f"{hooks.url}/hooks/b",
            "excerpts": True,
        }
        probe = {
            "id": "a",
            "prompt": "a",
            "samples": 10,
            "max_check_samples": 10,
            "checks": {"contains": "yes"},
        }
        cli.write_config(
            {"targets": [t | {"retries": 0} for t in targets], "probes": probe, "alerts": alerts}
        )
        exit_codes = []
        for mode, command in (("yes ", "baseline"), ("no ", "check"), ("error", "check")):
            environ["MODE"] = mode
            exports = [f"--{kind}=out/{mode.strip()}.{kind}" for kind in ("html", "junit", "metrics")]
            (cli.path / "out").mkdir(exist_ok=True)
            process = cli.run(command, "-v", *(exports if command == "check" else ()), env=environ)
            exit_codes.append(process.returncode)
            outputs[f"{command} {mode}"] = process.stdout + process.stderr
        outputs["alerts"] = "".join(request.body.decode() for request in hooks.requests)
    for command in ("probes", "status", "history", "bands"):
        outputs[command] = "".join(cli.run(command, *flags, env=environ).stdout for flags in ((), ["--json"]))
    outputs |= read_files(cli.state) | read_files(cli.path / "out")

    assert exit_codes == [0, 1, 3]
    assert all("[redacted]" in outputs[name] for name in ("alerts", "check error", "no.html"))
    planter.assert_absent(outputs)


APP = {"type": "http", "response_path": "answer"}
JOB = APP | {"save": {"job": "id"}, "poll": {"path": "/{{job}}", "until": {"state": "done"}, "every": "10ms"}}


def build_error_cases(planter):
    """Return each case's target settings, and a function that builds its failing reply."""
    word, number = planter.create_word, planter.create_number

    def build_document():
        return {word(): {word(): word(), word(): [number()]}}

    def build_stream():
        body = f"event: {word()}\ndata: {json.dumps(build_document())}\n\n".encode()
        return Reply(body=body, headers={"content-type": "text/event-stream"})

    return {
        "http-400": ({}, lambda: Reply(status=400, body={"error": {"code": word(), "message": word()}})),
        "http-401": ({}, lambda: Reply(word(), status=401, headers={"www-authenticate": word()})),
        "http-500": ({}, lambda: Reply(body=f"<html>{word()}</html>", status=500)),
        "redirect": (
            {},
            lambda: Reply(status=307, headers={"location": f"https://{word()}.invalid/{word()}"}),
        ),
        "error-body": ({}, lambda: Reply(body={"error": {"type": word(), "message": word()}})),
        "other-api": ({}, lambda: Reply(body=build_document())),
        "content-type": ({}, lambda: Reply(body=word(), headers={"content-type": f"text/{word()}"})),
        "encoding": ({}, lambda: Reply(body=word(), headers={"content-encoding": word()})),
        "truncated": (APP, lambda: Reply(body=json.dumps(build_document())[:-9])),
        "not-json": (APP, lambda: Reply(body=word())),
        "no-answer": (APP, lambda: Reply(body=build_document())),
        "stream": (APP | {"stream": "sse"}, build_stream),
        "receipt": (APP, lambda: Reply(body={"job_id": word(), "status": "queued", **build_document()})),
        "accepted": (APP, lambda: Reply(status=202, body=build_document())),
        "location": (
            APP,
            lambda: Reply(status=202, body={}, headers={"location": f"http://{word()}.invalid"}),
        ),
        "no-save": (
            APP | {"setup": {"path": "/", "save": {"a": "id"}}},
            lambda: Reply(body=build_document()),
        ),
        "job-failed": (JOB, lambda: Reply(body={"id": "1", "state": "failed", "reason": word()})),
        "job-stuck": (JOB, lambda: Reply(body={"id": "1", **build_document()})),
        "tool-shape": (
            APP | {"tool_calls_path": "calls"},
            lambda: Reply(body={"answer": "OK", "calls": [build_document()]}),
        ),
    }


def build_answer_cases(planter):
    """Return each case's target settings, and a function that builds another reply on each call."""
    word, number = planter.create_word, planter.create_number
    sources = APP | {"sources_path": "sources"}
    layouts = iter(["{} {}", "```\n" + "    <{0}>{1}</{0}>\n" * 9 + "```"])
    planter.case = "tool-order"
    calls = [(word(), {}), (word(), {})]
    orders = iter([calls, calls[::-1]])
    return {
        "name": ({}, lambda: Reply(f"Please ask {word().title()} about it.")),
        "prose": ({}, lambda: Reply(" ".join(f"The {word()} is {word()}." for _ in range(4)))),
        "link": ({}, lambda: Reply(f"See https://{word()}.example/{word()}?{word()}={word()}")),
        "json-value": ({}, lambda: Reply(json.dumps({"total": number(), "plan": word()}))),
        "json-key": ({}, lambda: Reply(json.dumps({word(): {word(): [1]}}))),
        "tool-name": ({}, lambda: Reply(tool_calls=[(word(), {})])),
        "tool-arguments": ({}, lambda: Reply(tool_calls=[("refund", {word(): word(), "sum": number()})])),
        "envelope": ({"type": "http"}, lambda: Reply(body={word(): {word(): f"It is {word()} today."}})),
        "sources": (sources, lambda: Reply(body={"answer": word(), "sources": [f"{word()}.md"]})),
        "balance": ({}, lambda: Reply(f"Your balance is {number()} dollars.")),
        "finish-reason": ({}, lambda: Reply("OK", finish_reason=word())),
        "layout": ({}, lambda: Reply(next(layouts).format(word(), number()))),
        "tool-order": ({}, lambda: Reply(tool_calls=next(orders))),
        "no-sources": (sources, lambda: Reply(body={"answer": word(), word(): [word()]})),
    }


class PublicShop(Shop):
    """A public repository with a target and a probe for each case, under the case's name."""

    def __init__(self, directory, planter, cases):
        super().__init__(directory)
        self.planter, self.cases, self.replies, self.outputs = planter, cases, {}, {}
        self.github.private = False
        self.provider.answer = lambda _: self.replies[self.provider.requests[-1].path.split("/")[2]]
        self.config["probes"] = [{"id": "a", "prompt": "a", "samples": 6, "max_check_samples": 6}]
        self.config["targets"] = [
            {"name": name, "base_url": f"${{SHOP_URL}}/{name}", "retries": 0}
            | (settings or {"model": "m", "verify_model": False})
            for name, (settings, _) in cases.items()
        ]
        self.push_config()

    def generate_replies(self):
        for name, (_, build_reply) in self.cases.items():
            self.planter.case = name
            self.replies[name] = build_reply()

    def capture_baseline(self):
        job = self.record_outputs(self.dispatch(command="baseline", deliver="none"))
        if job.exit_code == 0:
            files = read_files(job.workspace / ".stillsane/baselines")
            self.repository.push({f".stillsane/baselines/{name}": text for name, text in files.items()})
        return job

    def record_outputs(self, job):
        """Baselines are left out: they are the answers that the repository has approved."""
        files = read_files(job.workspace / "stillsane-output")
        outputs = {name: text for name, text in files.items() if "baselines/" not in name}
        outputs |= {"log": job.log, "summary": job.summary, "outputs": json.dumps(job.outputs)}
        for name, server in (("GitHub", self.github), ("alerts", self.hooks)):
            requests = (request for request in server.requests if not request.path.endswith(COMMIT_PATHS))
            outputs[name] = "".join(request.body.decode() for request in requests)
        self.outputs |= {f"run {job.run['id']}, {name}": text for name, text in outputs.items()}
        return job


@pytest.mark.parametrize("seed", SEEDS)
def test_action_without_excerpts_publishes_nothing_from_failed_replies(tmp_path, seed):
    planter = Planter(seed)
    cases = build_error_cases(planter)
    with PublicShop(tmp_path, planter, cases) as shop:
        for name, (settings, _) in cases.items():
            document = {"answer": "OK", "id": "1", "state": "done", "calls": []}
            shop.replies[name] = Reply(body=document) if settings else Reply("OK")
        shop.replies["stream"] = Reply(body=b'data: {"answer": "OK"}\n\n')
        job = shop.capture_baseline()
        assert job.exit_code == 0, job.log
        next(target for target in shop.config["targets"] if target["name"] == "job-stuck")["timeout_s"] = 0.5
        shop.push_config()
        shop.generate_replies()
        assert shop.capture_baseline().exit_code == 3
        # The second failed run opens the issue and sends the alerts.
        jobs = [shop.record_outputs(shop.run()) for _ in range(2)]
        assert {result["level"] for result in jobs[-1].report["probes"]} == {"error"}
        assert shop.github.issues and shop.events
        planter.assert_absent(shop.outputs)


@pytest.mark.parametrize("seed", SEEDS)
def test_action_without_excerpts_publishes_nothing_from_changed_answers(tmp_path, seed):
    planter = Planter(seed)
    with PublicShop(tmp_path, planter, build_answer_cases(planter)) as shop:
        # Six answers a side cannot reach DRIFT in a suite of this size.
        shop.config["probes"][0] |= {"samples": 10, "max_check_samples": 10}
        shop.push_config()
        shop.generate_replies()
        assert shop.capture_baseline().exit_code == 0
        shop.generate_replies()
        job = shop.record_outputs(shop.run())
        assert job.report["level"] == "drift"
        shop.record_outputs(shop.run("pull_request", pull=shop.open_pull_request()))
        assert shop.record_outputs(shop.dispatch(command="baseline")).exit_code == 0
        assert shop.github.issues and shop.events
        planter.assert_absent(shop.outputs)


@pytest.mark.parametrize("seed", SEEDS)
def test_action_without_excerpts_publishes_nothing_from_model_check_judge_or_compare(tmp_path, seed):
    planter = Planter(seed)
    word = planter.create_word
    model = {"model": "m", "verify_model": True}

    def build_reply():
        return Reply(f"It is {word()}.", logprobs=[(token := word(), {token: -0.1, word(): -3})])

    cases = {"prod": (model, build_reply), "next": (model | {"candidate": True}, build_reply)}
    with PublicShop(tmp_path, planter, cases) as shop:
        shop.config["judge"] = {"base_url": "${SHOP_URL}/next", "model": "m"}
        shop.push_config()
        shop.provider.verify = lambda _: shop.replies["prod"]
        shop.generate_replies()
        assert shop.capture_baseline().exit_code == 0
        shop.generate_replies()
        job = shop.record_outputs(shop.run())
        assert job.report["models"][0]["changed"]
        assert any("/next" in request.path for request in shop.provider.requests)
        job = shop.record_outputs(shop.dispatch(command="compare", targets="prod,next"))
        assert job.report["command"] == "compare"
        shop.record_outputs(shop.dispatch(command="status"))
        planter.assert_absent(shop.outputs)
