"""`init --from-prompt`, through the command line against a scripted model."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from stillsane.config.loader import load_project
from stillsane.render.escaping import to_printable
from tests.config.examples import KEY

SYSTEM_PROMPT = "You are the shop's assistant.\nReturns: within 30 days."
PROPOSALS = [
    {
        "id": "returns window",
        "covers": "30 days",
        "prompt": "Can I return this after 5 weeks?",
        "checks": ["x"],
    },
    {"id": "returns window", "prompt": "Where is order A-1042?"},
]
SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}}
APP = {"name": "app", "type": "http", "base_url": "${PROVIDER_URL}"}


@pytest.fixture
def generate_probes(cli, provider):
    """Return a function that runs the command, appends its output to the config, and loads the probes."""

    def generate_probes(proposals, *arguments, source=SYSTEM_PROMPT, config=None):
        provider.answer = lambda prompt: f"Here you are:\n```json\n{json.dumps({'probes': proposals})}\n```"
        cli.write_config(config or {})
        (cli.path / "source.txt").write_text(source, encoding="utf-8")
        process = cli.run("init", "--from-prompt", "source.txt", *arguments)
        assert process.returncode == 0, process.stderr
        assert to_printable(process.stdout) == process.stdout
        with (cli.path / "stillsane.yaml").open("a", encoding="utf-8") as file:
            file.write(process.stdout)
        return load_project(cli.path / "stillsane.yaml").config.probes

    return generate_probes


def test_from_prompt_model_target_gets_probes_with_system_file(generate_probes, provider):
    probes = generate_probes([*PROPOSALS, PROPOSALS[0], {"prompt": 7}, "text"])
    assert [(probe.id, probe.prompt, probe.system, probe.checks) for probe in probes] == [
        ("returns_window", PROPOSALS[0]["prompt"], SYSTEM_PROMPT, []),
        ("returns_window_2", PROPOSALS[1]["prompt"], SYSTEM_PROMPT, []),
    ]
    [request] = provider.requests
    assert json.loads(request.prompt) == {"limit": 20, "system": SYSTEM_PROMPT}


def test_from_prompt_with_judge_uses_judge_and_targets_app(cli, generate_probes, provider):
    config = {
        "targets": [cli.build_target(), APP],
        "judge": {"base_url": "${PROVIDER_URL}", "model": "judge"},
    }
    [probe] = generate_probes(PROPOSALS, "--limit", "1", source=f"Use the key {KEY}.", config=config)
    assert (probe.system, probe.targets) == (None, ["app"])
    assert provider.requests[0]["model"] == "judge" and KEY not in provider.requests[0].prompt


@pytest.mark.parametrize(
    "source",
    [
        json.dumps([{"type": "function", "function": {"name": "track", "parameters": SCHEMA}}], indent="\t"),
        yaml.safe_dump({"tools": [{"name": "track", "input_schema": SCHEMA}]}),
        json.dumps({"jsonrpc": "2.0", "result": {"tools": [{"name": "track", "inputSchema": SCHEMA}]}}),
    ],
)
def test_from_prompt_tool_list_offers_tools_in_each_probe(generate_probes, source):
    probes = generate_probes(PROPOSALS, source=source)
    assert [[(tool.name, tool.parameters) for tool in probe.tools] for probe in probes] == [
        [("track", SCHEMA)]
    ] * 2


FRAGMENTS = [
    *"\n\x1b\x85\u2028\u202e\"'#:-&*!|😀 ",
    "${HOME}",
    "{{prompt}}",
    "\n::error::",
    "##[x]",
    "\n  checks: [x]",
    "no",
]


@settings(max_examples=20)
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join), min_size=10, max_size=10))
def test_from_prompt_arbitrary_model_text_stays_text(generate_probes, texts):
    texts = list(dict.fromkeys(text.strip() or "empty" for text in texts))
    probes = generate_probes([{"id": text, "covers": text, "prompt": text} for text in texts])
    assert [(probe.prompt, probe.checks) for probe in probes] == [(text, []) for text in texts]


@pytest.mark.parametrize(
    ("config", "source", "message", "request_count"),
    [
        ({"targets": [APP]}, SYSTEM_PROMPT, "has no `judge` or model target", 0),
        ({}, " \n", "has 0 characters", 0),
        ({}, "x" * 200_001, "has 200,001 characters", 0),
        ({}, SYSTEM_PROMPT, "returned no list of probes", 1),
    ],
    ids=["no model", "empty", "oversized", "prose answer"],
)
def test_from_prompt_bad_input_prints_no_probes(cli, provider, config, source, message, request_count):
    cli.write_config(config)
    (cli.path / "source.txt").write_text(source)
    process = cli.run("init", "--from-prompt", "source.txt")
    assert (process.returncode, process.stdout, len(provider.requests)) == (3, "", request_count)
    assert message in process.stderr
