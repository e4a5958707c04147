"""`init --from-curl`, through the command line against a server on loopback."""

import base64
import json
import shlex
import shutil
import socket
import subprocess
from urllib.parse import unquote_plus

import pytest
import yaml

from tests.fakes.provider import Reply

SECRET = "hunter2-0123456789"
QUESTION = "When do you open?"
CHAT_ID = "7b0c6a52-3d1e-4f7a-9c55-0e2d8b1a4f63"
MESSAGES = [{"role": "user", "content": QUESTION}]


def build_data_option(**body):
    return f"--data-raw {shlex.quote(json.dumps(body))}"


BODY = build_data_option(question=QUESTION)


@pytest.fixture
def run_init(cli, provider):
    """Return a function that imports `curl ORIGIN{command}`. The process gets a `config` attribute."""
    provider.answer = lambda prompt: Reply(body={"request_id": "r-1", "answer": "At nine, daily."})

    def run_init(command, *arguments, env=None, exit_code=0):
        (cli.path / "request.txt").write_text(f"curl {provider.origin}{command}", encoding="utf-8")
        process = cli.run("init", "--from-curl", "request.txt", *arguments, env=env)
        assert process.returncode == exit_code, process.stderr
        config_path = cli.path / "stillsane.yaml"
        text = config_path.read_text(encoding="utf-8") if config_path.exists() else ""
        assert "hunter2" not in text + process.stdout + process.stderr
        process.config = yaml.safe_load(text)
        return process

    return run_init


def test_init_browser_command_writes_target_and_shows_answer(run_init, provider):
    message = {"id": "hN3kq0ZrT8vWx1Ab", "role": "user", "parts": [{"type": "text", "text": QUESTION}]}
    process = run_init(
        f"/api/chat -H 'accept: */*' -H 'Authorization: Bearer {SECRET}' -H 'sec-ch-ua-mobile: ?0' "
        f"-H 'user-agent: Mozilla/5.0' -H 'origin: https://a.example' -H 'x-team: north' -b 'sid={SECRET}' "
        f"-H 'x-request-id: 1' {build_data_option(id=CHAT_ID, tenant_id=CHAT_ID, messages=[message])}"
    )
    template = {"id": "{{uuid}}", "role": "user", "parts": [{"type": "text", "text": "{{prompt}}"}]}
    assert process.config == {
        "targets": [
            {
                "name": "app",
                "type": "http",
                "base_url": provider.origin,
                "path": "/api/chat",
                "headers": {
                    "authorization": "Bearer ${APP_TOKEN}",
                    "x-team": "north",
                    "cookie": "${APP_COOKIE}",
                    "x-request-id": "{{uuid}}",
                },
                "body": {"id": "{{uuid}}", "tenant_id": CHAT_ID, "messages": [template]},
                "response_path": "answer",
            }
        ],
        "probes": [{"id": "when_do_you_open", "prompt": QUESTION}],
    }
    [request] = provider.requests
    assert request["id"] != CHAT_ID and request.headers["authorization"] == f"Bearer {SECRET}"
    assert "Answer:     At nine, daily." in process.stdout
    assert "export APP_TOKEN=...   # the `authorization` header, after `Bearer`" in process.stdout
    assert "stillsane baseline" in process.stdout


@pytest.mark.parametrize(
    "command",
    [
        f"/ask -H 'X-API-Key: hunter2' {BODY}",
        f"/ask -H 'X-Gate: hunter2Zx81Kq93Lm47' {BODY}",
        f"/ask --oauth2-bearer hunter2 {BODY}",
        f"/ask?lang=en&apiKey=hunter2%2F1 {BODY}",
        f"/hooks/hunter2a8f3k9d0s7g6h5j4l {BODY}",
        f"/ask {build_data_option(question=QUESTION, user={'pass': 'hunter2'})}",
        f"/ask {build_data_option(question=QUESTION, auth={'value': 'hunter2'})}",
        f"/ask {build_data_option(question=QUESTION, state=json.dumps({'password': 'hunter2'}))}",
        f"/ask -H 'X-Key: {SECRET}' {build_data_option(question=QUESTION, ref=f'copy of {SECRET}')}",
        "/ask -d q=Open+today -d password=hunter2",
        "/ask -F 'q=Open today' -F token=hunter2",
        f"/v1/chat/completions {build_data_option(model='m', messages=MESSAGES, api_key='hunter2')}",
        f"/v1/chat/completions -b {SECRET}=1 {build_data_option(messages=MESSAGES, ref=f'{SECRET}=1')}",
    ],
)
def test_init_credential_anywhere_is_sent_but_not_written(run_init, provider, command):
    def build_echo(prompt):
        request = provider.requests[-1]
        headers = [value for value in request.headers.values() if "hunter2" in value]
        return Reply(body={"answer": f"You sent {request.path} {headers} {request.content.decode()}"})

    provider.answer = build_echo
    process = run_init(command)
    [request] = provider.requests
    assert "hunter2" in f"{request.path}{request.headers}{request.content}"
    assert "export APP_" in process.stdout


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("bash")), reason="needs curl and bash")
@pytest.mark.parametrize(
    "command",
    [
        f"/a%20b?v=1 -XPUT -u 'ada:p@ss w' -b a=1 -H 'X-Team: north' {BODY.replace('data-raw', 'json')}",
        "/ask -G --data-urlencode 'q=Is 1+1 = 2 & café?' -d n=1 --oauth2-bearer abc",
        "/ask -d n=1+2 --data-urlencode 'message=50% & more'",
    ],
)
def test_init_sends_same_request_as_curl(cli, run_init, provider, command):
    run_init(command)
    subprocess.run(
        ["bash", "-c", f"curl {provider.origin}{command}"], env=cli.env, capture_output=True, check=True
    )
    actual, expected = (
        (
            request.method,
            unquote_plus(request.path),
            request.body or unquote_plus(request.content.decode()),
            [request.headers.get(name) for name in ("authorization", "cookie", "x-team", "content-type")],
        )
        for request in provider.requests
    )
    assert actual == expected


def test_init_login_option_sends_basic_header(run_init, provider):
    process = run_init(f"/ask -u 'ada:hunter2@/x' {BODY}")
    expected = base64.b64encode(b"ada:hunter2@/x").decode()
    assert provider.requests[0].headers["authorization"] == f"Basic {expected}"
    assert "://${APP_USER}:${APP_PASSWORD}@" in process.config["targets"][0]["base_url"]
    assert "percent-encoded" in process.stdout


@pytest.mark.parametrize(
    ("header", "variable"),
    [
        ('"Authorization: Bearer $MY_KEY"', "MY_KEY"),
        ("'Authorization: Bearer $MY_KEY'", "MY_KEY"),
        ("'Authorization: Bearer {api_key}'", "APP_TOKEN"),
        ('"Authorization: Bearer $(touch executed)"', "COMMAND_OUTPUT_1"),
    ],
)
def test_init_credential_without_value_requires_variable(cli, run_init, provider, header, variable):
    process = run_init(f"/ask -H {header} {BODY}", exit_code=3)
    assert f"export {variable}=" in process.stderr and provider.requests == []
    run_init(f"/ask -H {header} {BODY}", env={variable: SECRET})
    assert provider.requests[0].headers["authorization"] == f"Bearer {SECRET}"
    assert not (cli.path / "executed").exists()


def test_init_template_syntax_in_text_is_sent_literally(run_init, provider):
    body = {
        "question": "Is ${PRIVATE} {{uuid}}?",
        "style": "Use {{prompt}}...",
        "a": "${PRIVATE}",
        "b": "Fill\n{{x}}",
    }
    run_init(f"/ask {build_data_option(**body)}", env={"PRIVATE": SECRET})
    assert provider.requests[0].body == body


def test_init_prompt_keeps_short_values_and_loses_credentials(run_init):
    body = build_data_option(question=f"Is plan 1 tied to {SECRET}?", token=SECRET, pin=1)
    process = run_init(f"/ask {body}")
    assert process.config["probes"][0]["prompt"] == "Is plan 1 tied to [redacted]?"
    assert "`probe.prompt` was redacted" in process.stderr


def test_init_message_history_becomes_turns(run_init, provider):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]
    system = {"role": "system", "content": "Be brief."}
    process = run_init(f"/ask {build_data_option(messages=[system, *turns, *MESSAGES])}")
    assert process.config["targets"][0]["body"]["messages"][:2] == [system, "{{turns}}"]
    assert process.config["probes"][0]["turns"] == turns
    assert provider.requests[0]["messages"] == [system, *turns, *MESSAGES]


@pytest.mark.parametrize(
    "body",
    [
        {"title": "A new chat", "input": "hi"},
        {"query": "hi", "inputs": {"tone": "short and friendly"}, "user": "hi"},
        {"question": "hi", "history": [{"role": "user", "content": "An earlier question"}]},
        {"systemPrompt": "You are terse.", "userPrompt": "hi"},
        {"query": "mutation Ask($q: String!) { ask(q: $q) }", "variables": {"q": "hi"}},
        {"data": ["hi", None, 0.5]},
    ],
)
def test_init_single_likely_field_becomes_prompt(run_init, body):
    config = run_init(f"/ask {build_data_option(**body)}").config
    assert config["probes"][0]["prompt"] == "hi"
    assert json.dumps(config["targets"][0]["body"]).count("{{prompt}}") == 1


def test_init_ambiguous_prompt_lists_candidates_until_named(run_init, provider):
    command = f"/ask {build_data_option(a='Translate: good morning', b='Be formal', token=SECRET)}"
    process = run_init(command, exit_code=3)
    assert "body.a: Translate: good morning\n  body.b: Be formal" in process.stderr
    assert "is not in the request" in run_init(command, "--prompt", "absent", exit_code=3).stderr
    assert provider.requests == []
    config = run_init(command, "--prompt", "good morning").config
    assert config["targets"][0]["body"]["a"] == "Translate: {{prompt}}"


def test_init_ambiguous_answer_lists_candidates(run_init, provider):
    provider.answer = lambda prompt: Reply(body={"first": "At nine.\x1b[2J", "second": "At ten."})
    process = run_init(f"/ask {BODY}")
    assert "  first: At nine.\\x1b[2J" in process.stderr and "  second: At ten." in process.stderr
    assert "\x1b" not in process.stdout


@pytest.mark.parametrize(
    ("path", "header", "body", "expected_type"),
    [
        (
            "/v1/chat/completions",
            "authorization: Bearer",
            {"model": "m", "messages": MESSAGES, "max_tokens": 9, "seed": 1},
            "openai_compatible",
        ),
        (
            "/openai/deployments/d/chat/completions?api-version=1",
            "api-key:",
            {"messages": MESSAGES, "temperature": 0},
            "openai_compatible",
        ),
        (
            "/v1/responses",
            "authorization: Bearer",
            {"model": "m", "instructions": "Be brief.", "input": [{"type": "message", **MESSAGES[0]}]},
            "openai_responses",
        ),
        (
            "/v1/messages",
            "x-api-key:",
            {
                "model": "m",
                "max_tokens": 9,
                "system": "Be brief.",
                "stream": True,
                "messages": [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}],
            },
            "anthropic",
        ),
        (
            "/v1beta/models/m:generateContent",
            "x-goog-api-key:",
            {
                "contents": [{"role": "user", "parts": [{"text": QUESTION}]}],
                "generationConfig": {"temperature": 0, "topK": 3},
            },
            "gemini",
        ),
        (
            "/model/m%3A0/converse",
            "authorization: Bearer",
            {
                "messages": [{"role": "user", "content": [{"text": QUESTION}]}],
                "inferenceConfig": {"maxTokens": 9},
            },
            "bedrock",
        ),
    ],
)
def test_init_model_api_writes_model_target_with_same_request(
    run_init, provider, path, header, body, expected_type
):
    provider.answer = lambda prompt: "At nine."
    process = run_init(f"{path} -H '{header} {SECRET}' {build_data_option(**body)}")
    [target], [request] = process.config["targets"], provider.requests
    assert (target["type"], target["api_key_env"]) == (expected_type, "PROVIDER_API_KEY")
    assert request.path == path and body.items() <= request.items()
    assert request.headers[header.partition(":")[0]].endswith(SECRET)
    assert "Answer:     At nine." in process.stdout


def test_init_gemini_key_parameter_moves_to_header(run_init, provider):
    provider.answer = lambda prompt: "At nine."
    body = build_data_option(contents=[{"parts": [{"text": QUESTION}]}])
    process = run_init(f"/v1beta/models/m:streamGenerateContent?alt=sse&key={SECRET} {body}")
    assert process.config["targets"][0]["base_url"] == f"{provider.origin}/v1beta"
    assert provider.requests[0].headers["x-goog-api-key"] == SECRET


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply(status=401, body={"detail": f"Bad key {SECRET}"}), "Check the command's credentials"),
        (Reply(body="<!doctype html><h1>Sign in</h1>", headers={"content-type": "text/html"}), "HTML page"),
        (Reply(status=404, body={"detail": "No such conversation"}), "A new id was sent in `body.chat_id`"),
        (Reply(status=500, body="crashed"), "HTTP 500"),
        (Reply(body=" "), "empty"),
        (Reply(body={"answer": "", "id": "r-1"}), "empty"),
    ],
)
def test_init_failed_request_keeps_existing_config(cli, run_init, provider, reply, message):
    provider.answer = lambda prompt: reply
    (cli.path / "stillsane.yaml").write_text("mine")
    command = f"/ask -H 'X-Key: {SECRET}' {build_data_option(question=QUESTION, chat_id='c')}"
    process = run_init(command, "--force", "--github", exit_code=3)
    assert message in process.stderr and process.config == "mine" and len(provider.requests) == 1
    assert sorted(path.name for path in cli.path.iterdir()) == ["request.txt", "stillsane.yaml"]


def test_init_gradio_page_request_names_api_command(run_init):
    assert "Use via API" in run_init(f"/gradio_api/queue/join? {BODY}", exit_code=3).stderr


def test_init_oversized_command_is_refused(run_init, provider):
    process = run_init(f"/ask {build_data_option(question='word ' * 50_000)}", exit_code=3)
    assert "limit of 200 kB" in process.stderr and (process.config, provider.requests) == (None, [])


def test_init_unreachable_server_writes_nothing(cli):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        port = unlistening.getsockname()[1]
        (cli.path / "request.txt").write_text(f"curl http://ada:{SECRET}@127.0.0.1:{port} {BODY}")
        process = cli.run("init", "--from-curl", "request.txt")
    assert (
        process.returncode == 3 and "Nothing was written" in process.stderr and SECRET not in process.stderr
    )


def test_init_origin_check_keeps_origin_header(run_init, provider):
    def check_origin(prompt):
        has_origin = "origin" in provider.requests[-1].headers
        return Reply(body={"answer": "At nine."}) if has_origin else Reply(status=403, body="Forbidden")

    provider.answer = check_origin
    process = run_init(f"/ask -H 'Origin: https://a.example' {BODY}")
    assert process.config["targets"][0]["headers"] == {"origin": "https://a.example"}
    assert "sent again" in process.stderr


def test_init_named_file_is_announced(cli, run_init, provider):
    (cli.path / "body.json").write_text(json.dumps({"question": QUESTION}))
    assert "Reading body.json" in run_init("/ask -d @body.json").stderr
    assert provider.requests[0]["question"] == QUESTION


def test_init_probes_only_from_stdin_sends_nothing(workspace, provider, tmp_path):
    (path := tmp_path / "request.txt").write_bytes(f"\ufeffcurl {provider.origin} \\\r\n {BODY}\r\n".encode())
    with path.open() as stdin:
        process = workspace.run("init", "--from-curl", "-", "--probes-only", stdin=stdin)
    assert yaml.safe_load(process.stdout)["probes"][0]["prompt"] == QUESTION
    assert (provider.requests, list(workspace.path.iterdir())) == ([], [])
