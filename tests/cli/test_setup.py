"""init, probes and schema, and config errors, through the command line."""

import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from stillsane.importers.starter import STARTER_PATH
from tests.config.examples import KEY, build_config
from tests.fakes.provider import Reply

WORKFLOW = ".github/workflows/stillsane.yml"
KEY_ENVIRONMENT = {"PROVIDER_API_KEY": KEY}


def configure_fake_provider(workspace):
    path = workspace.path / "stillsane.yaml"
    text = path.read_text().replace("https://api.openai.com/v1", workspace.provider.url)
    path.write_text(f"{text}\nembedder: hashing\n")


def read_files(workspace):
    return {path: path.read_bytes() for path in workspace.path.rglob("*") if path.is_file()}


def test_init_starter_config_leads_to_passing_check(workspace, provider):
    provider.answer = lambda prompt: '{"total": 1240.5, "due_date": "2026-07-01"}'
    assert workspace.run("init", "--github").returncode == 0
    assert "history.sqlite" in (workspace.state / ".gitignore").read_text()
    assert (workspace.path / WORKFLOW).read_text() == STARTER_PATH.with_name("workflow.yml").read_text()

    configure_fake_provider(workspace)
    assert workspace.run("baseline", env=KEY_ENVIRONMENT).returncode == 0
    report = workspace.run_json("check", env=KEY_ENVIRONMENT)
    assert report["level"] == "pass"

    schemas = json.loads(workspace.run("schema").stdout)
    Draft202012Validator(schemas["report"]).validate(report)
    Draft202012Validator(schemas["config"]).validate(
        yaml.safe_load((workspace.path / "stillsane.yaml").read_text())
    )
    assert json.loads(workspace.run("schema", "config").stdout) == schemas["config"]


def test_init_pack_with_compliant_model_passes_checks(workspace, provider):
    answers = {
        "Extract": '{"name": "Dana Okafor", "quantity": 3, "express": true}',
        "paperclip": "- Hold paper\n- Reset a router\n- Mark a page",
        "A-1042": Reply(tool_calls=[("look_up_order", {"order_id": "A-1042"})]),
    }
    provider.answer = lambda prompt: next(
        (reply for keyword, reply in answers.items() if keyword in prompt), "account"
    )
    workspace.run("init", "--pack")
    configure_fake_provider(workspace)
    report = workspace.run_json("baseline", env=KEY_ENVIRONMENT)
    assert [probe["level"] for probe in report["probes"]] == ["pass"] * 5


@pytest.mark.parametrize("existing", ["stillsane.yaml", WORKFLOW])
def test_init_without_force_keeps_existing_file(cli, existing):
    path = cli.path / existing
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")

    rejected = cli.run("init", "--github", "--pack")
    assert (rejected.returncode, read_files(cli)) == (3, {path: b"mine"})
    assert "--force" in rejected.stderr
    assert cli.run("init", "--github", "--pack", "--force").returncode == 0
    assert path.read_text() != "mine"


def test_init_github_with_existing_baseline_does_not_ask_for_another(cli):
    cli.write_config({"probes": [{"id": "p", "prompt": "Hi"}]})
    assert "with `baseline`" in cli.run("init", "--github").stdout
    assert cli.run("baseline").returncode == 0
    assert "Push the workflow, the config and the baselines" in cli.run("init", "--github", "--force").stdout


def test_init_github_with_existing_config_uses_its_paths_and_variables(workspace):
    workspace.run_git("init")
    directory = workspace.path / "my app"
    directory.mkdir()
    text = build_config("api_key_env: MY_KEY", "system_file: ../system.txt", "alerts: {webhook: '${HOOK}'}")
    (directory / "canary.yaml").write_text(text)
    (workspace.path / "system.txt").write_text("Be brief.")

    assert workspace.run("init", "--github", "-c", "canary.yaml", cwd=directory).returncode == 0
    assert (directory / "canary.yaml").read_text() == text
    workflow = yaml.load((workspace.path / WORKFLOW).read_text(), yaml.BaseLoader)
    step = workflow["jobs"]["canary"]["steps"][-1]
    assert workflow["on"]["pull_request"]["paths"] == [
        "my app/canary.yaml",
        "system.txt",
        "my app/.stillsane/**",
    ]
    assert step["with"]["config"] == "my app/canary.yaml"
    assert step["env"] == {"HOOK": "${{ secrets.HOOK }}", "MY_KEY": "${{ secrets.MY_KEY }}"}


def test_init_from_logs_with_redact_pattern_writes_redacted_probes(workspace):
    prompts = ["Please reset the password of dana@example.com"] * 3 + ["What are your opening hours?"]
    (workspace.path / "log.jsonl").write_text(
        "".join(json.dumps({"prompt": text}) + "\n" for text in prompts)
    )
    from_logs = ("init", "--from-logs", "log.jsonl")

    process = workspace.run(*from_logs, "--embedder", "hashing", "--redact", r"\S+@\S+")
    assert "personal data" in process.stderr
    document = yaml.safe_load((workspace.path / "stillsane.yaml").read_text())
    assert [probe["prompt"] for probe in document["probes"]] == [
        "Please reset the password of [redacted]",
        "What are your opening hours?",
    ]
    assert len(workspace.run_json("probes", env=KEY_ENVIRONMENT)["probes"]) == 2

    # The config now supplies the pattern and the embedder.
    before = read_files(workspace)
    stdout = workspace.run(*from_logs, "--probes-only", "--limit", "1").stdout
    assert yaml.safe_load(stdout) == {"probes": document["probes"][:1]}
    assert read_files(workspace) == before


def test_probes_command_sends_nothing_and_predicts_call_counts(cli, provider):
    probes = [{"id": "a", "prompt": "Hello", "samples": 30, "max_check_samples": 12}]
    targets = [cli.build_target(model="gpt-4o"), cli.build_target("local", model="my-own")]
    cli.write_config({"probes": probes, "targets": targets, "alerts": {"webhook": "${HOOK}"}})

    plan = cli.run_json("probes")
    priced, unpriced = plan["probes"]
    assert (provider.requests, cli.state.exists()) == ([], False)
    assert priced["cost_source"] == "assumed" and "cost_per_call_usd" not in unpriced
    assert plan["totals"]["baseline"]["cost_usd"] == pytest.approx(30 * priced["cost_per_call_usd"])
    assert plan["totals"]["baseline"]["cost_known_calls"] == 30
    assert 4 <= plan["totals"]["typical"]["calls"] < plan["totals"]["worst"]["calls"]
    assert "HOOK is not set" in plan["notes"][0]

    provider.answer = lambda prompt: "Hello there"
    captured = cli.run_json("baseline")
    assert captured["calls"] == plan["totals"]["baseline"]["calls"]
    provider.answer = lambda prompt: "Something else entirely"
    assert cli.run_json("check")["calls"] == plan["totals"]["worst"]["calls"]

    cli.write_config({"probes": [{"id": "a", "prompt": "Goodbye"}]})
    assert "v1, stale" in cli.run("probes").stdout


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("check", build_config(probe="system: a: b"), "line 9: Invalid YAML"),
        ("baseline", build_config("model: large"), "line 5: `model` is already set"),
        (
            "baseline",
            build_config("timeout: 5"),
            "line 5: Unknown key `timeout`.\nFix: Did you mean `timeout_s`?",
        ),
        ("probes", build_config(probe="checks: [valid_jsn]"), "line 9: Unknown check `valid_jsn`"),
        ("check", build_config("verify_model: false").split("probes:")[0], "line 1: There are no probes"),
        ("baseline", build_config("api_key_env: MY_KEY"), "line 5: The variable MY_KEY is not set"),
        (
            "baseline",
            build_config("api_key_env: ACTIONS_RUNTIME_TOKEN"),
            "line 5: `api_key_env`: ACTIONS_RUNTIME",
        ),
        ("baseline", build_config(f"api_key_env: {KEY}"), "line 5: `api_key_env`: Expected the name"),
    ],
    ids=lambda value: value[:40],
)
def test_cli_invalid_config_exits_3_before_any_call(cli, provider, command, text, message):
    (cli.path / "stillsane.yaml").write_text(text.replace("http://127.0.0.1:9/v1", provider.url))
    process = cli.run(command, env={"ACTIONS_RUNTIME_TOKEN": KEY})
    assert (process.returncode, provider.requests) == (3, [])
    assert f"stillsane.yaml, {message}" in process.stderr
    assert "Fix: " in process.stderr and KEY not in process.stdout + process.stderr


def test_baseline_config_with_bom_and_anchors_sends_values_and_stores_no_secret(workspace, provider):
    text = f"""\
x-local: &local
  base_url: {provider.url}
  headers: {{X-Api-Key: {KEY}}}
targets:
  - <<: *local
    name: prod
    model: 1.10
    api_key_env: MY_KEY
    extra_body: {{day: 2026-07-01}}
probes:
  - {{id: 404, prompt: Is it there, samples: 3, checks: [contains: no]}}
embedder: hashing
"""
    path = workspace.path / "stillsane.yaml"
    path.write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    env = {"MY_KEY": "from-the-environment\n"}
    provider.answer = lambda prompt: f"no, {KEY} and from-the-environment"
    assert workspace.run("baseline", env=env).returncode == 0
    request = provider.requests[0]
    assert (request.body["model"], request.body["day"]) == ("1.10", "2026-07-01")
    assert (request.headers["authorization"], request.headers["x-api-key"]) == (
        "Bearer from-the-environment",
        KEY,
    )

    path.write_text(text)
    [result] = workspace.run_json("check", env=env)["probes"]
    assert (result["probe"], result["level"]) == ("404", "pass")
    stored = b"".join(content for file, content in read_files(workspace).items() if file != path)
    assert KEY.encode() not in stored and b"from-the-environment" not in stored


def test_init_unknown_embedder_writes_no_config(cli):
    process = cli.run("init", "--embedder", "hash")
    assert process.returncode == 3 and "`hashing`" in process.stderr
    assert not (cli.path / "stillsane.yaml").exists()
