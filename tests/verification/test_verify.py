"""The model check, through the command line."""

import json
import re
from dataclasses import replace

import pytest

from stillsane.commands.check import CheckOptions, run_check
from stillsane.config.loader import load_project
from stillsane.config.secrets import Secrets
from stillsane.core.findings import remove_excerpts
from stillsane.verification.capabilities import TRIAL_PROMPTS
from tests.cli.support import cycle_replies, get_probe_levels
from tests.fakes.provider import Reply
from tests.verification.models import Model, build_model_mixture

QUANTISED = {"shift": 0.08}
OPAQUE = {"rejects": ("logprobs", "seed", "temperature")}


def build_answers(lead_in, verb):
    topics = ["apples", "boats", "clocks", "doors", "eggs", "fields", "gates", "hills", "inks", "jars"]
    return [
        f"We count the {first} and add the {second}. {lead_in} {verb} the answer."
        for first, second in zip(topics, reversed(topics), strict=True)
    ]


def get_detail(report):
    [finding] = report["suite"] or report["probes"]
    return finding["moved"][0]["detail"]


def test_check_unchanged_model_takes_eight_calls_and_keeps_probe_requests(site):
    captured = site.capture_baseline("a", temperature=0.5)
    report = site.check()

    assert "verified by logprobs and seeded answers, for 8 calls and about 440 tokens" in str(
        captured["notes"]
    )
    assert (report["level"], report["models"][0]["calls"], report["models"][0]["tokens"]) == ("pass", 8, 440)
    assert report["calls"] == len(site.provider.requests) + len(site.provider.verifications)
    sent = {"model": "m", "messages": [{"role": "user", "content": "a"}], "temperature": 0.5}
    assert all(request == sent for request in site.provider.requests)


def test_check_changed_model_warns_and_samples_probes_fully(site):
    site.capture_baseline("a", "b")
    quiet = site.check(day=2)
    site.check(day=3, model=Model(**QUANTISED))
    report = site.check(day=4)

    assert (report["exit_code"], get_probe_levels(report)) == (2, {"a": "pass", "b": "pass"})
    assert min(result["samples"] for result in report["probes"]) > 2 * quiet["probes"][0]["samples"]
    origin = report["suite"][0]["origin"]
    assert (origin["last_clean"][:10], origin["since"][:10]) == ("2030-03-02", "2030-03-03")
    assert (origin["cause"], origin["side"]) == ("provider", "endpoint")
    text = " ".join(site.cli.run("check").stdout.split())
    assert "the model behind prod changed, and your probes answer as before" in text
    assert "baseline --model-only" in text


@pytest.mark.parametrize("type_", ["openai_compatible", "openai_responses", "gemini", "anthropic"])
def test_check_each_api_type_uses_its_supported_evidence(site, type_):
    site.capture_baseline(type=type_, stream=True, extra_body={"tool_choice": "required"})
    assert not any("tool_choice" in request for request in site.provider.verifications)
    evidence = site.check()["models"][0]["evidence"]

    assert ("logprobs" in evidence) == (type_ != "anthropic")
    assert ("seeded answers" in evidence) == (type_ in ("openai_compatible", "gemini"))
    assert site.check(model=Model(shift=0.5))["level"] == "warn"


def test_check_changed_default_temperature_is_named_despite_near_ties(site):
    model, near_ties = Model(), set(TRIAL_PROMPTS[:2])

    def build_reply(request):
        reply = model(request)
        if "seed" in request and request.prompt in near_ties:
            near_ties.remove(request.prompt)
            reply.text += " and more"
        return reply

    site.capture_baseline("a", model=build_reply)
    assert "such as the temperature" in get_detail(site.check(model=Model(temperature=0.9)))


def test_check_partial_rollout_warns_without_daily_variation_note(site):
    site.capture_baseline(concurrency=1)
    rollout = build_model_mixture([(Model(), 9), (Model(**QUANTISED), 1)])
    week = [site.check(day=day, model=rollout) for day in range(2, 9)]

    assert sum(report["level"] == "warn" for report in week) >= 3
    assert [note for report in week for note in report["notes"]] == []
    assert site.check(day=9, model=Model(**QUANTISED))["level"] == "warn"


def test_check_changed_model_corroborates_wording_change(site):
    site.provider.answer = cycle_replies(*build_answers("So", "we get"))
    site.capture_baseline("a")
    site.provider.answer = cycle_replies(*build_answers("Therefore", "this gives"))

    unchanged, changed = (site.check(model=model) for model in (Model(), Model(**QUANTISED)))

    assert (get_probe_levels(unchanged), get_probe_levels(changed)) == ({"a": "warn"}, {"a": "drift"})


@pytest.mark.parametrize("probes", [["a"], []])
def test_report_without_excerpts_keeps_evidence_and_omits_model_output(site, probes):
    def add_private_text(model):
        return lambda request: replace(reply := model(request), text=f"PRIVATE {reply.text}")

    site.capture_baseline(*probes, model=add_private_text(Model()))
    project = load_project(site.cli.path / "stillsane.yaml")

    def run_without_excerpts(model):
        site.provider.verify = model
        report = run_check(project, Secrets(project.config, site.cli.env), CheckOptions())
        return remove_excerpts(report).model_dump_json()

    changed = run_without_excerpts(add_private_text(Model(**QUANTISED)))
    refused = run_without_excerpts(lambda request: Reply("PRIVATE", status=400))

    assert ("token probabilities moved" in changed, "400" in refused) == (True, True)
    assert "PRIVATE" not in changed + refused


@pytest.mark.parametrize(
    "model",
    [
        Model(rejects=("seed",)),
        Model(rejects=("logprobs",)),
        build_model_mixture([(Model(), 1), (Model(**QUANTISED), 1)]),
        build_model_mixture([(Model(), 3), (Model(gives_logprobs=False, honours_seed=False), 1)]),
    ],
    ids=["no seed", "no logprobs", "two hosts", "a host that ignores the settings"],
)
def test_check_partly_supported_options_pass_until_model_changes(site, model):
    site.capture_baseline(model=model, concurrency=1)
    assert [site.check(day=day)["level"] for day in (2, 3)] == ["pass"] * 2
    assert site.check(model=Model(shift=1, weights="new"))["level"] == "warn"


def test_baseline_rate_limit_is_not_treated_as_rejection(site):
    model = Model()
    captured = site.capture_baseline(
        "a", model=lambda sent: Reply(status=429) if "logprobs" in sent else model(sent)
    )
    assert (site.list_references(), "rate limited" in str(captured["notes"])) == ([], True)


def test_check_date_in_chat_template_passes(site):
    site.capture_baseline(model=Model(knows_date=True))
    assert site.check(day=2, model=Model(shift=0.05, knows_date=True))["level"] == "pass"
    assert site.check(day=3, model=Model(shift=0.8, knows_date=True))["level"] == "warn"


def test_init_model_only_config_fails_on_changed_model(site):
    site.cli.run("init", "--model-only")
    config = site.cli.path / "stillsane.yaml"
    text, replaced = re.subn(r"(?m)(?<=base_url: ).*", site.provider.url, config.read_text())
    assert replaced
    config.write_text(text)
    site.cli.env["PROVIDER_API_KEY"] = "a-key"

    reports = [site.run("baseline"), site.check(), site.check(model=Model(**QUANTISED))]

    assert [report["exit_code"] for report in reports] == [0, 0, 1]


def test_model_only_config_has_history_status_and_timeline(site):
    site.configure()
    assert "--model-only" in site.check()["probes"][0]["error"]["fix"]
    site.capture_baseline()
    assert site.cli.run("check").stdout.startswith("PASS: the model behind prod is unchanged")
    site.check(day=3, model=Model(**QUANTISED))
    site.check(day=4, model=lambda request: Reply("down", status=500))

    assert not site.run("status", day=4)["healthy"]
    [lane] = site.run("timeline")["lanes"]
    assert [spell["level"] for spell in lane["spells"]] == ["error", "pass", "warn", "error"]
    assert [(mark["at"][:10], mark["detail"]) for mark in lane["marks"]] == [
        ("2030-03-03", "the model changed")
    ]


def test_timeline_model_change_and_recovery_are_marked(site):
    site.capture_baseline("a")
    for day, model in enumerate([Model(), Model(**QUANTISED), Model(**QUANTISED), Model()], start=2):
        site.check(day=day, model=model)

    [lane] = [lane for lane in site.run("timeline")["lanes"] if lane.get("probe") == "(model)"]
    assert [mark["at"][8:10] for mark in lane["marks"]] == ["03", "05"]
    assert [(spell["level"], spell["runs"]) for spell in lane["spells"]] == [
        ("pass", 1),
        ("warn", 2),
        ("pass", 1),
    ]
    site.cli.run("timeline", "--svg", "timeline.svg")
    assert "the model changed" in (site.cli.path / "timeline.svg").read_text()


def test_limits_count_model_check_calls_and_prioritise_probes(site):
    site.configure("a")
    captured = site.run("baseline", "--max-calls", 20)
    assert (captured["exit_code"], captured["calls"], site.list_references()) == (0, 20, [])

    site.capture_baseline("a", model=Model(reply={"cost_usd": 0.001}))
    assert site.check()["cost_usd"] == pytest.approx(0.008)
    needed = len(site.provider.requests)
    report = site.check("--max-calls", needed)
    assert (report["level"], report["calls"]) == ("pass", needed)
    assert "Raise --max-calls" in report["notes"][0]

    site.configure(concurrency=1)
    report = site.check("--max-cost", 0.003)
    assert (report["exit_code"], "--max-cost" in str(report["probes"][0]["error"])) == (3, True)
    assert len(site.provider.verifications) < 8


def test_baseline_model_only_adds_reference_without_probe_calls(site):
    site.capture_baseline("a", verify_model=False)
    answers = site.cli.read_state_files("baselines")
    site.configure("a")
    assert "--model-only" in site.check()["notes"][0]

    site.run("baseline", "--model-only")

    assert (site.provider.requests, site.list_references()) == ([], ["v1.json"])
    assert answers.items() < site.cli.read_state_files("baselines").items()
    assert site.check(model=Model(**QUANTISED))["level"] == "warn"


def test_baseline_single_probe_keeps_reference(site):
    site.capture_baseline("a", "b")
    site.run("baseline", "--probe", "a", model=Model(**QUANTISED))
    assert site.check()["level"] == "warn"
    site.run("baseline", "--extend")
    assert [site.check(model=model)["level"] for model in (Model(), Model(**QUANTISED))] == ["pass"] * 2


def test_check_edited_target_reports_stale_reference(site):
    site.capture_baseline()
    site.configure(temperature=1.2)
    report = site.check()
    assert (report["exit_code"], site.provider.verifications) == (3, [])
    assert "`temperature` changed" in report["probes"][0]["error"]["problem"]


def test_check_renamed_target_keeps_reference(site):
    site.capture_baseline("a")
    site.configure("a", name="live")
    assert site.check(model=Model(**QUANTISED))["suite"][0]["target"] == "live"


def test_check_unprobed_model_target_is_skipped(site):
    spare = site.cli.build_target("spare", api_key_env="UNSET")
    spare.pop("verify_model", None)
    probe = {"id": "a", "prompt": "a", "targets": ["prod"]}
    site.cli.write_config({"targets": [site.cli.build_target(), spare], "probes": [probe]})
    assert [site.run(command)["level"] for command in ("baseline", "check")] == ["pass"] * 2


def test_baseline_cached_responses_write_no_reference(site):
    site.provider.answer = lambda prompt: Reply("OK", reply_id="chatcmpl-1")
    captured = site.capture_baseline(
        "a", model=lambda request: Model(reply={"reply_id": request.prompt})(request)
    )
    assert site.list_references() == []
    assert "come from a cache" in str(captured["notes"])
    assert "20 of 20 replies have the same completion id" in str(captured["probes"][0]["notes"])


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda text: text[:200], "is not a model's reference"),
        (lambda text: f"<<<<<<< HEAD\n{text}", "conflict"),
        (lambda text: json.dumps(json.loads(text) | {"format_version": 99}), "format 99"),
    ],
)
def test_check_damaged_reference_fails_before_any_call(site, damage, expected):
    site.capture_baseline("a")
    [path] = site.cli.state.glob("baselines/prod/_model/*")
    assert "rain" not in path.read_text().replace("about rain", "")
    path.write_text(damage(path.read_text()))

    report = site.check()

    assert (report["exit_code"], site.provider.requests) == (3, [])
    assert expected in report["error"]["problem"]


def build_constant_model(**fields):
    return lambda request: Reply("The same for every prompt.", **{"prompt_tokens": 35, **fields})


@pytest.mark.parametrize(
    "model",
    [
        Model(reply={"prompt_tokens": 7000}),
        Model(**OPAQUE, reply={"prompt_tokens": 700}),
        build_constant_model(),
    ],
    ids=["long hidden prompt", "long hidden prompt without logprobs", "constant answer"],
)
def test_check_unverifiable_endpoint_makes_no_calls(site, model):
    captured = site.capture_baseline("a", model=model)
    report = site.check()

    assert "cannot be verified" in str(captured["notes"])
    assert "cannot be verified" in str(site.run("probes")["notes"])
    assert (report["level"], report["notes"], site.provider.verifications) == ("pass", [], [])


@pytest.mark.parametrize(
    "settings",
    [
        OPAQUE,
        {"gives_logprobs": False, "honours_seed": False, "honours_temperature": False},
        {"gives_logprobs": False, "knows_date": True},
    ],
    ids=["rejected", "ignored", "date in the template"],
)
def test_check_without_repeatable_output_compares_short_answers(site, settings):
    captured = site.capture_baseline(model=Model(**settings), concurrency=1)
    unchanged = site.check(day=2)
    changed = site.check(day=3, model=Model(**settings, shift=3))

    assert "verified by the distribution of short answers, for 8 calls" in str(captured["notes"])
    assert captured["calls"] <= site.run("probes")["models"][0]["calls"]["baseline"]
    assert (unchanged["level"], changed["level"]) == ("pass", "warn")
    assert "prefers other answers" in get_detail(changed)


def build_reasoning_model(model, disabling_fields, *, rejects_logprobs=True):
    """Use 100 tokens for reasoning, unless the request has `disabling_fields`."""

    def build_reply(request):
        settings = {**request, **request.get("generationConfig", {})}
        if disabling_fields and disabling_fields.items() <= settings.items():
            return model(request)
        if rejects_logprobs and {"top_logprobs", "responseLogprobs"} & settings.keys():
            return Reply("logprobs are not supported with reasoning", status=400)
        limits = {**settings, **request.get("inferenceConfig", {})}
        limit = next(value for key, value in limits.items() if key.startswith("max"))
        reply = replace(model(request), completion_tokens=min(limit, 105), reasoning_tokens=min(limit, 100))
        return reply if limit > 100 else replace(reply, text="", finish_reason="length")

    return build_reply


@pytest.mark.parametrize(
    ("api_type", "fields", "expected"),
    [
        ("openai_compatible", {"reasoning_effort": "none"}, "logprobs"),
        ("openai_compatible", {"chat_template_kwargs": {"enable_thinking": False}}, "logprobs"),
        ("openai_responses", {"reasoning": {"effort": "none"}}, "logprobs"),
        ("gemini", {"thinkingConfig": {"thinkingLevel": "MINIMAL"}}, "logprobs"),
        ("anthropic", {"thinking": {"type": "disabled"}}, "answers at temperature 0"),
        ("openai_compatible", None, "the distribution of short answers"),
    ],
)
def test_check_reasoning_model_uses_least_reasoning(site, api_type, fields, expected):
    site.capture_baseline("a", model=build_reasoning_model(Model(), fields), type=api_type, concurrency=1)
    unchanged = site.check(day=2)
    assert not any((fields or {}).keys() & request.keys() for request in site.provider.requests)
    changed = site.check(day=3, model=build_reasoning_model(Model(shift=3), fields))

    assert (unchanged["level"], unchanged["models"][0]["evidence"][0]) == ("pass", expected)
    assert changed["models"][0]["changed"]


def test_check_empty_answer_to_date_question_tolerates_daily_shift(site):
    def build_model(**settings):
        return build_reasoning_model(Model(**settings), None, rejects_logprobs=False)

    site.capture_baseline(model=build_model())
    reports = [site.check(day=day, model=build_model(daily=(day, 0.05))) for day in (2, 3)]

    assert [(report["level"], report["models"][0]["evidence"]) for report in reports] == [
        ("pass", ["logprobs"])
    ] * 2
    assert site.check(day=4, model=build_model(shift=0.8))["level"] == "warn"


@pytest.mark.parametrize("probes", [["a"], []])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"rejects": ("logprobs",)}, "Unsupported parameter: logprobs"),
        ({"gives_logprobs": False}, "no longer returns logprobs"),
    ],
)
def test_check_lost_logprobs_warn_until_accepted(site, probes, settings, expected):
    site.capture_baseline(*probes)
    reports = [site.check(day=day, model=Model(**settings)) for day in (2, 3)]
    site.run("baseline", "--model-only")

    assert [report["exit_code"] for report in reports] == [2, 2]
    assert expected in get_detail(reports[-1])
    assert site.check(day=4)["level"] == "pass"


def test_check_every_request_rejected_is_note_with_probes_and_error_without(site):
    site.capture_baseline("a")
    report = site.check(model=Model(rejects=("messages",)))
    assert (report["level"], "was not verified" in report["notes"][0]) == ("pass", True)

    site.configure()
    assert site.check()["exit_code"] == 3


def test_baseline_rejected_requests_quote_the_server_only_in_quoted_notes(site):
    captured = site.capture_baseline("a", model=Model(rejects=("messages",)))
    assert "Unsupported parameter" not in str(captured["notes"])
    assert "Unsupported parameter: messages" in str(captured["probes"][0]["quoted_notes"])


@pytest.mark.parametrize("gives_logprobs", [True, False])
def test_check_new_model_on_each_date_always_warns(site, gives_logprobs):
    site.capture_baseline(model=Model(gives_logprobs=gives_logprobs))
    models = [Model(shift=0.8, weights=name, gives_logprobs=gives_logprobs) for name in "abcd"]
    reports = [site.check(day=day, model=model) for day, model in enumerate(models, start=2)]

    assert [report["level"] for report in reports] == ["warn"] * 4
    assert ["--extend" in str(report["notes"]) for report in reports] == [False, False, True, True]


def test_baseline_extended_on_two_dates_approves_daily_variation(site):
    site.capture_baseline(model=Model(daily=(1, 0.05)))
    for day in (2, 3):
        site.run("baseline", "--model-only", "--extend", day=day, model=Model(daily=(day, 0.05)))

    assert [site.check(day=day, model=Model(daily=(day, 0.05)))["level"] for day in (4, 5)] == ["pass"] * 2
    assert site.check(day=6, model=Model(shift=0.8))["level"] == "warn"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model": "m-2"}, "the reported model changed from m-1 to m-2"),
        ({"prompt_tokens": 90}, "from 35 to 90 tokens"),
        ({"reasoning_tokens": 0}, "reasoning stopped"),
        ({"fingerprint": "fp_2"}, "the fingerprint changed from fp_1 to fp_2"),
    ],
)
def test_check_without_probes_compares_reported_fields(site, fields, expected):
    baseline_fields = {"model": "m-1", "completion_tokens": 20, "reasoning_tokens": 12, "fingerprint": "fp_1"}
    site.capture_baseline(model=build_constant_model(**baseline_fields))
    assert "would go unseen" in site.check()["probes"][0]["notes"][0]

    assert expected in get_detail(site.check(model=build_constant_model(**baseline_fields | fields)))


@pytest.mark.parametrize(
    ("verifies_answers", "escalate", "fingerprints", "expected"),
    [
        (True, False, "bcd", ["pass", "pass", "pass"]),
        (False, False, "bbb", ["warn", "warn", "warn"]),
        (False, False, "bab", ["warn", "pass", "pass"]),
        (True, True, "bbc", ["drift", "drift", "pass"]),
    ],
)
def test_check_rotating_fingerprint_is_no_finding(site, verifies_answers, escalate, fingerprints, expected):
    def build_model(value):
        return (
            Model(reply={"fingerprint": value})
            if verifies_answers
            else build_constant_model(fingerprint=value)
        )

    site.capture_baseline(model=build_model("a"), escalate_fingerprint=escalate)
    reports = [
        site.check(day=day, model=build_model(value)) for day, value in enumerate(fingerprints, start=2)
    ]
    assert [report["level"] for report in reports] == expected


@pytest.mark.parametrize(("probes", "verify_model"), [(["a"], False), ([], True)])
@pytest.mark.parametrize("fingerprint", [None, "fp_1"])
def test_baseline_escalate_fingerprint_without_fingerprint_is_noted(site, probes, verify_model, fingerprint):
    site.provider.answer = lambda prompt: Reply("OK", fingerprint=fingerprint)
    model = Model(reply={"fingerprint": fingerprint})
    captured = site.capture_baseline(
        *probes, model=model, verify_model=verify_model, escalate_fingerprint=True
    )
    assert ("`escalate_fingerprint` has no effect on prod" in str(captured["notes"])) == (not fingerprint)
