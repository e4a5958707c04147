"""`compare`: a candidate against the current target's baseline."""

import pytest

from tests.cli.support import capture_baselines, cycle_replies, get_probe_levels
from tests.fakes.provider import Reply


def test_compare_reports_behaviour_and_cost_and_writes_nothing(cli):
    cli.provider.answer = cycle_replies(Reply("OK", model="old", cost_usd=0.02))
    targets = [cli.build_target(), cli.build_target("next", model="m2")]
    capture_baselines(cli, "same", "differs", targets=["prod"], config={"targets": targets})
    state = cli.read_state_files()
    cli.provider.answer = lambda prompt: Reply("OK" if prompt == "same" else "No", model="new", cost_usd=0.01)

    report = cli.run_json("compare", "prod", "next")

    assert (report["exit_code"], get_probe_levels(report)) == (1, {"same": "pass", "differs": "drift"})
    assert [(side["model_ids"], round(side["cost_per_call_usd"], 6)) for side in report["sides"]] == [
        (["old"], 0.02),
        (["new"], 0.01),
    ]
    assert {request["model"] for request in cli.provider.requests} == {"m2"}
    assert cli.run("compare", "prod", "next", "--probe", "same").returncode == 0
    assert cli.read_state_files() == state


def test_compare_unsendable_probe_is_an_error(cli):
    app = {"name": "app", "type": "http", "base_url": "${PROVIDER_URL}", "body": {"prompt": "{{prompt}}"}}
    capture_baselines(
        cli, "a", system="Be brief.", targets=["prod"], config={"targets": [cli.build_target(), app]}
    )

    report = cli.run_json("compare", "prod", "app")

    assert (report["exit_code"], report["calls"]) == (3, 0)
    assert "{{system}}" in str(report["probes"][0]["error"])


ORIGINAL = "Thanks for asking. You can return the kettle within 30 days, if you kept the receipt."
REWORDED = "Of course, you can return the kettle within 30 days, provided that you kept the receipt."
FAILING = ORIGINAL.replace("days", "nights")


def run_comparison(cli, baseline, current, *, ids=("a", "b", "c"), **settings):
    """Probe `a` cycles through `baseline`, then `current`. The other probes get the last item of each."""

    def build_responder(replies):
        next_reply = cycle_replies(*replies)
        return lambda prompt: next_reply(prompt) if prompt == "a" else replies[-1]

    cli.provider.answer = build_responder(baseline)
    targets = [cli.build_target(), cli.build_target("next", model="m2", candidate=True)]
    capture_baselines(
        cli, *ids, **{"checks": [{"contains": "days"}], "config": {"targets": targets}, **settings}
    )
    cli.provider.answer = build_responder(current)
    return cli.run_json("compare")


@pytest.mark.parametrize(
    ("baseline", "current", "answer", "exit_code", "directions"),
    [
        ([ORIGINAL], [ORIGINAL], "safe", 0, []),
        ([ORIGINAL], [REWORDED], "safe", 2, []),
        ([FAILING] * 7 + [ORIGINAL] * 13, [FAILING] + [REWORDED] * 19, "safe", 2, ["better"]),
        ([FAILING] * 2 + [ORIGINAL] * 18, [FAILING] * 3 + [ORIGINAL] * 17, "safe", 0, ["unsure"]),
        ([FAILING] + [ORIGINAL] * 19, [FAILING] * 7 + [ORIGINAL] * 13, "review", 2, ["worse"]),
        ([ORIGINAL], [ORIGINAL.replace("30", "14"), ORIGINAL.replace("30", "14")], "review", 1, []),
        ([ORIGINAL], [FAILING, ORIGINAL], "unsafe", 1, ["worse"]),
        ([ORIGINAL], [Reply("no", status=400)], "unknown", 3, []),
    ],
)
def test_compare_answer_depends_on_checks_defects_and_facts(
    cli, baseline, current, answer, exit_code, directions
):
    report = run_comparison(cli, baseline, current)
    upgrade = report["upgrade"]

    assert (upgrade["answer"], report["exit_code"]) == (answer, exit_code)
    assert [rates["direction"] for rates in upgrade["tallies"]] == directions


def test_compare_report_starts_with_answer_and_ends_with_wording(cli):
    run_comparison(cli, [FAILING] * 7 + [ORIGINAL] * 13, [FAILING] + [REWORDED] * 19)

    text = cli.run("compare", "next").stdout

    assert text.startswith("WARN: next is better than prod")
    assert (
        text.index("7 of 20 on prod, 1 of 20 on next") < text.index("Cost and speed") < text.index("Wording")
    )


def test_compare_gain_on_one_probe_retains_loss_on_another(cli):
    def build_responder(failing_probe):
        replies = cycle_replies(FAILING, ORIGINAL)
        return lambda prompt: replies(prompt) if prompt == failing_probe else ORIGINAL

    cli.provider.answer = build_responder("a")
    targets = [cli.build_target(), cli.build_target("next", candidate=True)]
    capture_baselines(cli, "a", "b", checks=[{"contains": "days"}], config={"targets": targets})
    cli.provider.answer = build_responder("b")

    upgrade = cli.run_json("compare")["upgrade"]

    assert upgrade["answer"] != "safe"
    assert [(rates["direction"], rates["probes"]) for rates in upgrade["tallies"]] == [
        ("worse", ["b"]),
        ("better", ["a"]),
    ]


def test_compare_rewording_without_checks_needs_review(cli):
    report = run_comparison(cli, [ORIGINAL], [REWORDED], checks=[])
    assert report["upgrade"]["answer"] == "review" and "no checks" in report["upgrade"]["headline"]


def test_compare_higher_price_fails_only_with_fail_on(cli):
    report = run_comparison(cli, [Reply(ORIGINAL, cost_usd=0.01)], [Reply(ORIGINAL, cost_usd=0.05)])

    assert (report["upgrade"]["answer"], report["exit_code"]) == ("safe", 2)
    assert "; it costs more" in report["upgrade"]["headline"]
    assert cli.run("compare", "--fail-on", "drift,cost").returncode == 1


def test_compare_muted_probe_is_excluded(cli):
    report = run_comparison(cli, [ORIGINAL], [FAILING, ORIGINAL], ids=["a"], mute_until="2999-01-01")
    assert (report["exit_code"], report["upgrade"]["answer"], report["upgrade"]["tallies"]) == (
        0,
        "unknown",
        [],
    )


def test_compare_without_candidate_requires_names(cli):
    capture_baselines(cli, "a", config={"targets": [cli.build_target(), cli.build_target("next")]})
    process = cli.run("compare")
    assert process.returncode == 3 and "`candidate: true`" in process.stderr


def test_compare_reversed_targets_names_the_order(cli):
    capture_baselines(
        cli, "a", config={"targets": [cli.build_target(), cli.build_target("next", candidate=True)]}
    )
    process = cli.run("compare", "next", "prod")
    assert process.returncode == 3 and "current target first: `prod`" in process.stderr
