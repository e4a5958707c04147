"""Each scenario has a clean check and then one change. The report must name its side, or `unknown`."""

import re
from dataclasses import dataclass, field

import pytest

from tests.cli.support import capture_baselines, cycle_replies
from tests.fakes.provider import Reply
from tests.verification.models import Model

BASELINE_FIELDS = {"text": "Within 30 days", "model": "m-2030-01-01", "prompt_tokens": 120}
APP_BASELINE_FIELDS = BASELINE_FIELDS | {
    "sources": ["policy.md"],
    "calls": [{"name": "look_up", "arguments": {}}],
}
WRONG = {"text": "Within 14 days"}
SNAPSHOT, OTHER_MODEL = {"model": "m-2030-03-03"}, {"model": "m-mini"}
FAILED_CALL = {"name": "look_up", "arguments": {}, "error": "db down"}
APP = {
    "type": "http",
    "body": {"prompt": "{{prompt}}"},
    "response_path": "text",
    "model_path": "model",
    "prompt_tokens_path": "prompt_tokens",
    "sources_path": "sources",
    "tool_calls_path": "calls",
}


@dataclass
class Scenario:
    # `model` is a model API. `app` is an app alone, and `both` has the app's model as a target too.
    topology: str
    side: str
    expected_text: str
    reply: dict = field(default_factory=dict)
    commit: bool = False
    model_changes: bool = False
    # The model supports no logprobs, seed or temperature.
    opaque: bool = False
    # As a gateway in front of the app reports it.
    deployment: str = "east"
    control_model: str = "maker/m"
    edit: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)


SCENARIOS = {
    "a model API answers differently": Scenario("model", "endpoint", "request is identical", WRONG),
    "the same, on the day of a commit": Scenario(
        "model", "endpoint", "request is identical", WRONG, commit=True
    ),
    "a gateway drops the system prompt": Scenario(
        "model", "endpoint", "from 120 to 20 tokens", WRONG | {"prompt_tokens": 20}, commit=True
    ),
    "an alias moves to another model": Scenario("model", "endpoint", "to m-mini", OTHER_MODEL),
    "the weights are quantised": Scenario("model", "endpoint", "request is identical", model_changes=True),
    "the prompt is edited": Scenario(
        "model", "config", "`system` changed", WRONG, edit={"system": "Be strict."}
    ),
    "a rule is added that the answers always broke": Scenario(
        "model", "config", "baseline's own answers", edit={"checks": [{"never_calls_tool": "look_up"}]}
    ),
    "a variable leads to another host": Scenario(
        "model", "config", "another host", WRONG, env={"HOST": "localhost"}
    ),
    "a commit lengthens the app's prompt": Scenario(
        "app", "code", "from 120 to 400 tokens", WRONG | {"prompt_tokens": 400}, commit=True
    ),
    "a commit changes the app's answers": Scenario("both", "code", "is unchanged", WRONG, commit=True),
    "a commit chooses another model": Scenario("both", "code", "is unchanged", OTHER_MODEL, commit=True),
    "a setting chooses another model": Scenario("both", "app", "to m-mini", OTHER_MODEL),
    "the index loses a document": Scenario("app", "data", "sources changed", WRONG | {"sources": ["old.md"]}),
    "a tool fails on the day of a commit": Scenario(
        "app", "data", "a tool that the agent called failed", WRONG | {"calls": [FAILED_CALL]}, commit=True
    ),
    "a setting of the app is changed without a commit": Scenario("both", "app", "no commit landed", WRONG),
    "the alias that the app calls moves": Scenario("app", "endpoint", "to m-2030-03-03", SNAPSHOT),
    "the app's calls reach another deployment": Scenario(
        "both", "endpoint", "route changed", deployment="west"
    ),
    "the app's model changes in silence, on the day of a commit": Scenario(
        "both", "endpoint", "changed at the same time", WRONG, commit=True, model_changes=True
    ),
}
# Each is indistinguishable from a cause on another side.
UNDECIDABLE = {
    "the app's model changes in silence, and nothing else is watched": Scenario(
        "app", "unknown", "add the model API", WRONG
    ),
    "the same, on the day of a commit to the app": Scenario(
        "app", "unknown", "deploy the last clean commit", WRONG, commit=True
    ),
    "a setting chooses another model, and nothing else is watched": Scenario(
        "app", "unknown", "a setting of the app", OTHER_MODEL
    ),
    "the app's model changes in silence, and only its sibling is watched": Scenario(
        "both", "unknown", "add the model API", WRONG, control_model="m-mini"
    ),
    "the app's model changes in silence, and offers nothing to verify": Scenario(
        "both", "unknown", "add the model API", WRONG, model_changes=True, opaque=True
    ),
    "another model is reported on the day of a commit": Scenario(
        "app", "unknown", "deploy the last clean commit", SNAPSHOT, commit=True
    ),
    "the model and the sources change together": Scenario(
        "both", "unknown", "restore the data", {"sources": ["old.md"]}, model_changes=True
    ),
}


@pytest.mark.parametrize("name", SCENARIOS | UNDECIDABLE)
def test_attribute_cause_for_each_scenario_names_the_side(site, name):
    scenario, cli = (SCENARIOS | UNDECIDABLE)[name], site.cli
    cli.env["HOST"] = "127.0.0.1"
    base_url = f"http://${{HOST}}:{cli.provider.server_port}/v1"
    model = cli.build_target("model", base_url=base_url, model=scenario.control_model, verify_model=True)
    targets = {
        "model": [model],
        "app": [cli.build_target("app", **APP)],
        "both": [cli.build_target("app", **APP), model],
    }

    def configure_day(reply, edit, deployment, *, commit):
        probe = {"id": "a", "prompt": "a", "targets": [targets[scenario.topology][0]["name"]], **edit}
        cli.write_config({"targets": targets[scenario.topology], "probes": [probe]})
        model_reply = (
            Reply(**BASELINE_FIELDS | reply, tool_calls=[("look_up", {})])
            if scenario.topology == "model"
            else None
        )
        app_reply = Reply(body=APP_BASELINE_FIELDS | reply, headers={"x-litellm-model-id": deployment})
        site.provider.answer = lambda prompt: model_reply or app_reply
        if commit:
            cli.run_git("commit", "--allow-empty", "-m", "work")

    cli.run_git("init")
    configure_day({}, {}, "east", commit=True)
    offers = dict.fromkeys(("gives_logprobs", "honours_seed", "honours_temperature"), not scenario.opaque)
    site.run("baseline", model=Model(**offers, reply={"model": BASELINE_FIELDS["model"]}))
    assert site.check(day=2)["level"] == "pass"
    configure_day(scenario.reply, scenario.edit, scenario.deployment, commit=scenario.commit)
    options = ["--against-stale"] if "system" in scenario.edit else []

    site.provider.verify.shift = 0.1 * scenario.model_changes
    report = site.check(*options, day=3, env=scenario.env)

    origin = next(
        finding["origin"] for finding in (*report["probes"], *report["suite"]) if finding.get("origin")
    )
    assert origin["side"] == scenario.side
    assert scenario.expected_text in " ".join([*origin["evidence"], origin.get("would_settle", "")])


def build_routed_reply(host):
    message = {"role": "assistant", "content": "OK"}
    return Reply(body={"model": "m", "provider": host, "choices": [{"message": message}]})


def build_agent_reply(text, **call):
    return Reply(
        body=APP_BASELINE_FIELDS | {"text": text, "calls": [{"name": "look_up", "arguments": {}, **call}]}
    )


@pytest.mark.parametrize(
    ("target", "before", "now", "expected_text", "unexpected_text"),
    [
        (
            {},
            [build_routed_reply("HostA"), build_routed_reply("HostB")],
            [build_routed_reply("HostC"), build_routed_reply("HostA"), build_routed_reply("HostB")],
            r"HostC \(\d+%\) is new.*The provider or gateway",
            r"from provider.HostB to provider.HostA",
        ),
        (
            {},
            [Reply("OK", completion_tokens=601, reasoning_tokens=600)],
            [Reply("OK", completion_tokens=1, reasoning_tokens=0)],
            r"reasoning stopped.*The provider or gateway",
            r"shorter",
        ),
        (
            {"type": "gemini"},
            [Reply("OK")],
            [Reply(body={"candidates": [{"finishReason": "UNEXPECTED_TOOL_CALL"}]})],
            r"UNEXPECTED_TOOL_CALL.*The provider or gateway",
            r"Cause unknown",
        ),
        (
            APP | {"model_path": None},
            [build_agent_reply("Within 30 days")],
            [build_agent_reply("I cannot tell", error="db down")],
            r"look_up.*db down.*Your app's data or tools",
            r"cannot be ruled out",
        ),
    ],
    ids=["a third host joins", "reasoning is switched off", "Gemini aborts", "a tool fails"],
)
def test_report_for_each_change_states_its_cause(cli, target, before, now, expected_text, unexpected_text):
    cli.provider.answer = cycle_replies(*before)
    capture_baselines(cli, "a", "b", "c", config={"targets": [cli.build_target(**target)]})
    cli.provider.answer = cycle_replies(*now)

    text = " ".join(cli.run("check").stdout.split())

    assert re.search(expected_text, text), text
    assert not re.search(unexpected_text, text), text


def build_rag_reply(text, source):
    return Reply(body=APP_BASELINE_FIELDS | {"text": text, "sources": [source]})


@pytest.mark.parametrize("baseline_sources", [["policy.md"], ["policy.md", "faq.md"]], ids=["one", "two"])
def test_attribute_cause_with_a_fifth_of_retrievals_wrong_names_the_data(cli, baseline_sources):
    texts = ["You can return it within 30 days.", "Returns are accepted for 30 days."] * 2
    correct = list(map(build_rag_reply, texts, baseline_sources * 4, strict=False))
    cli.provider.answer = cycle_replies(*correct)
    capture_baselines(cli, *"abcdef", config={"targets": [cli.build_target(**APP)]})
    wrong = build_rag_reply("Shipping to Canada takes 9 business days by ground.", "shipping.md")
    cli.provider.answer = cycle_replies(wrong, *correct)

    report = cli.run_json("check")

    origins = [finding["origin"] for finding in (*report["probes"], *report["suite"]) if "origin" in finding]
    assert {origin["side"] for origin in origins} == {"data"}
    assert any("other sources than any in the baseline" in origin["evidence"][0] for origin in origins)


def test_attribute_cause_with_all_answers_changed_and_few_new_sources_is_unknown(cli):
    cli.provider.answer = cycle_replies(build_rag_reply("Within 30 days", "policy.md"))
    capture_baselines(cli, "a", config={"targets": [cli.build_target(**APP)]})
    assert cli.run_json("check")["level"] == "pass"
    sources = ["policy.md"] * 9 + ["faq.md"]
    cli.provider.answer = cycle_replies(*(build_rag_reply("Within 14 days", source) for source in sources))

    [result] = cli.run_json("check")["probes"]

    assert (result["level"], result["origin"]["side"]) == ("drift", "unknown")
