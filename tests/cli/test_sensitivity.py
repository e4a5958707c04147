"""`bands` and `calibrate`."""

import pytest

from tests.cli.support import build_probe_configs, capture_baselines, cycle_replies, reply_to_probe
from tests.fakes.provider import Reply


def test_bands_sends_nothing_and_reports_gain_from_doubled_samples(cli):
    capture_baselines(cli, "a")

    (result,) = cli.run_json("bands", "--strict")["probes"]

    assert cli.provider.requests == []
    assert result["bands"]["length_chars"]["floored"]
    assert result["reach_if_doubled"]["smallest_change"] < result["reach"]["smallest_change"] < 1
    assert "`baseline_samples: 40`" in cli.run("bands").stdout


@pytest.mark.parametrize(("count_below_minimum", "is_drift"), [(0, True), (2, False)])
def test_check_detects_min_effect_from_bands_but_not_a_smaller_one(cli, count_below_minimum, is_drift):
    capture_baselines(cli, "a", check_samples=20)
    min_effect = cli.run_json("bands")["probes"][0]["reach"]
    changed_count = round(min_effect["smallest_change"] * min_effect["last_look"]) - count_below_minimum
    cli.provider.answer = cycle_replies(*["No"] * changed_count, *["OK"] * (20 - changed_count))

    assert (cli.run_json("check")["level"] == "drift") == is_drift


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        ({"max_check_samples": 2}, "cannot reach DRIFT"),
        ({"checks": [{"max_length": 1}]}, "The baseline itself breaks"),
        ({"checks": ["valid_json"]}, "Every baseline answer fails"),
        ({"prompt": "Something else"}, "stale"),
    ],
)
def test_bands_with_probe_problem_fails_only_with_strict(cli, edit, problem):
    capture_baselines(cli, "a", samples=5)
    cli.write_config({"probes": build_probe_configs("a", samples=5, **edit)})

    assert problem in cli.run_json("bands")["probes"][0]["problems"][0]["problem"]
    assert [cli.run("bands", *flags).returncode for flags in ([], ["--strict"])] == [0, 2]


def test_calibrate_only_transient_alarms_exceed_the_budget(cli):
    def run_checks(*replies):
        for reply in replies:
            cli.provider.answer = reply_to_probe("flaky", reply)
            cli.run("check")
        calibration = cli.run_json("calibrate")
        return calibration, (
            calibration["runs"],
            calibration["alarms"],
            cli.run("calibrate", "--strict").returncode,
        )

    capture_baselines(cli, "steady", "flaky")
    assert cli.run("calibrate").returncode == 3
    assert run_checks("OK", "OK")[1] == (2, 0, 0)

    # The first alarm persists for two runs, and the second is accepted by a recapture.
    run_checks("No", "No", "OK", "No")
    cli.run("baseline")
    assert run_checks("No")[1] == (7, 2, 0)

    calibration, counts = run_checks("Yes", "No", "Maybe", "No")

    assert (counts, calibration["transient_alarms"]) == ((11, 4, 2), 2)
    assert [(result["probe"], result["headroom"] < 1) for result in calibration["probes"]] == [
        ("flaky", True),
        ("steady", False),
    ]


def test_calibrate_flags_noisy_and_costly_probes_but_not_lasting_drift(cli):
    changed_probes = set()
    cli.provider.answer = lambda prompt: Reply(
        "No" if prompt in changed_probes else "OK", cost_usd=0.1 if prompt == "expensive" else 0.001
    )
    capture_baselines(cli, "quiet", "other", "third", "expensive", "flaky", "useful", samples=10)
    for run in range(10):
        changed_probes = {"flaky"} if run in (1, 5) else {"useful"} if run >= 8 else set()
        cli.run("check")

    results_by_probe = {result["probe"]: result for result in cli.run_json("calibrate")["probes"]}

    assert {name: result["verdict"] for name, result in results_by_probe.items() if "verdict" in result} == {
        "flaky": "noisy",
        "expensive": "costly",
    }
    assert [
        (results_by_probe[name]["blips"], results_by_probe[name]["lasting_drifts"])
        for name in ("flaky", "useful")
    ] == [
        (2, 0),
        (0, 1),
    ]
    assert results_by_probe["expensive"]["cost_per_run_usd"] == pytest.approx(
        0.1 * results_by_probe["expensive"]["calls_per_run"]
    )
    assert "2 in 10 runs" in cli.run("calibrate").stdout


def test_bands_more_samples_without_a_gain_are_not_suggested(cli):
    cli.write_config({"probes": [{"id": "p", "prompt": "Hi"}]})
    cli.provider.answer = lambda prompt: "Sale items cannot be returned. Other items have 30 days."
    assert cli.run("baseline").returncode == 0
    output = cli.run("bands").stdout
    assert ("Catches" in output, "With more" in output) == (True, False)
