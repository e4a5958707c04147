"""The incident state machine, on constructed reports."""

from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillsane.alerts.incidents import (
    IncidentState,
    apply_report,
    get_pending_event,
    list_open_keys,
    mark_delivered,
)
from stillsane.alerts.messages import format_conclusion
from stillsane.config.schema.config import Alerts
from stillsane.core.report import ProbeResult, Problem, Report, SuiteFinding, select_worst_level

KEYS = {(probe, "prod"): f"request {probe}" for probe in "abc"}
OUTCOMES = {
    "drift": {"level": "drift"},
    "warn": {"level": "warn"},
    "quiet": {"level": "pass"},
    "settled": {"level": "pass", "settled": True},
    "error": {"level": "error"},
    "muted drift": {"level": "drift", "muted_until": date(2030, 1, 1)},
    "muted settled": {"level": "pass", "settled": True, "muted_until": date(2030, 1, 1)},
    "muted error": {"level": "error", "muted_until": date(2030, 1, 1)},
    "v2": {"level": "pass", "baseline_version": 2},
    "v2 drift": {"level": "drift", "baseline_version": 2},
}


class IncidentSimulator:
    """Runs once a day, with one recipient, whose alerts are not delivered if `delivery_fails`."""

    def __init__(self, **policy):
        self.policy = Alerts().model_copy(update=policy)
        self.state = IncidentState()
        self.now = datetime(2026, 3, 1, tzinfo=UTC)
        self.pending = []

    def run(
        self,
        pooled="",
        stopped=False,
        delivery_fails=False,
        configured=KEYS,
        hours=24,
        unrecorded="",
        **outcomes,
    ):
        probes = [
            ProbeResult(probe=probe, target="prod", **{"baseline_version": 1} | OUTCOMES[outcome])
            for probe, outcome in outcomes.items()
        ]
        report = Report(
            level=select_worst_level(probe.level for probe in probes),
            exit_code=0,
            probes=probes,
            suite=[SuiteFinding(target="prod", level="drift", moved=[], probes=list(pooled))]
            if pooled
            else [],
            error=Problem(problem="No key.", fix="Set it.") if stopped else None,
        )
        self.now += timedelta(hours=hours)
        self.state = apply_report(
            self.state, report, configured, self.policy, self.now, unrecorded=unrecorded
        )
        self.pending = []
        for kind, incident in self.state.incidents.items():
            if event := get_pending_event("webhook", kind, incident, report, self.policy, self.now):
                self.pending.append(event)
                if not delivery_fails:
                    mark_delivered(incident, "webhook", event, self.now)
        return " ".join(event.name for event in self.pending)

    def run_sequence(self, *outcomes):
        return [self.run(a=outcome) for outcome in outcomes]

    @property
    def open_probes(self):
        return "".join(probe for probe, _ in list_open_keys(self.state.incidents["drift"], KEYS))


@pytest.mark.parametrize(
    "days",
    [
        ["drift", "v2"],
        ["drift", "settled", "settled"],
        ["drift", "drift", "quiet", "quiet", "quiet", "settled", "settled"],
        ["drift", "settled", "quiet", "settled", "drift", "settled", "settled"],
        ["drift", "settled", "error", "settled"],
    ],
)
def test_drift_finding_while_open_alerts_once_and_ends_on_recapture_or_two_settled_runs(days):
    assert IncidentSimulator().run_sequence(*days) == [
        "drift.detected",
        *[""] * (len(days) - 2),
        "drift.resolved",
    ]


def test_drift_against_new_baseline_continues_the_incident():
    simulator = IncidentSimulator()
    simulator.run(a="drift")
    opened_at = simulator.state.incidents["drift"].opened_at
    assert simulator.run(a="v2 drift") == "drift.detected"
    assert simulator.state.incidents["drift"].opened_at == opened_at


def test_partial_run_changes_only_measured_findings():
    simulator = IncidentSimulator()
    simulator.run(a="drift", b="drift")
    assert [simulator.run(a="settled") for _ in range(3)] == ["", "", ""]
    assert simulator.open_probes == "b"


def test_finding_with_removed_probe_ends_but_survives_a_broken_config():
    simulator = IncidentSimulator()
    simulator.run(a="drift")
    assert simulator.run(stopped=True, configured=None) == ""
    assert simulator.run(b="quiet", configured={("b", "prod"): "request b"}) == "drift.unwatched"
    assert format_conclusion("drift", simulator.state.incidents["drift"]).startswith("No longer watched")


def test_finding_with_renamed_probe_stays_open():
    simulator = IncidentSimulator()
    simulator.run(a="drift")
    event_names = [
        simulator.run(configured={(name, "prod"): "request a"}, **{name: "drift"}) for name in "bc"
    ]
    assert (event_names, simulator.open_probes) == (["", ""], "c")
    assert simulator.run(configured={("d", "prod"): "request a"}, d="v2") == "drift.resolved"
    assert simulator.state.incidents["drift"].resolutions == {"recaptured": 1}


def test_finding_while_muted_is_silent_and_alerts_after_the_mute():
    simulator = IncidentSimulator(realert_every=3_600)
    assert simulator.run_sequence("muted drift", "muted error", "muted error", "drift") == [
        "",
        "",
        "",
        "drift.detected",
    ]
    assert simulator.run_sequence("muted drift", *["muted settled"] * 3) == [""] * 4
    assert (simulator.open_probes, simulator.run(a="drift")) == ("a", "drift.detected")
    assert simulator.run_sequence("muted drift", "settled", "settled") == ["", "", "drift.resolved"]


def test_suite_finding_on_muted_probes_raises_no_alert():
    assert IncidentSimulator().run(pooled="ab", a="muted settled", b="muted settled", c="quiet") == ""


def test_warning_without_fail_on_warn_raises_no_alert():
    assert IncidentSimulator().run(a="warn") == ""
    assert IncidentSimulator(fail_on_warn=True).run(a="warn") == "drift.detected"


def test_suite_finding_when_repeated_alerts_once_and_blocks_recovery():
    simulator = IncidentSimulator()
    settled = dict.fromkeys("abc", "settled")
    assert simulator.run(pooled="ab", **settled) == "drift.detected"
    assert [simulator.run(pooled="c", **settled) for _ in range(3)] == ["", "", ""]
    assert simulator.open_probes == "ab"
    assert [simulator.run(**settled) for _ in range(2)] == ["", "drift.resolved"]


def test_suite_finding_with_another_finding_open_alerts():
    simulator = IncidentSimulator()
    simulator.run(a="drift")
    assert simulator.run(pooled="bc", a="drift", b="quiet", c="quiet") == "drift.detected"


def test_reminders_at_max_alerts_stop_until_a_new_finding():
    simulator = IncidentSimulator(realert_every=2 * 86_400, max_alerts=3)
    event_names = simulator.run_sequence(*["drift"] * 8)
    assert event_names == ["drift.detected", "", "drift.reminder", "", "drift.reminder", "", "", ""]
    assert simulator.run(a="drift", b="drift") == "drift.detected"


def test_daily_reminder_when_run_starts_early_is_sent():
    simulator = IncidentSimulator(realert_every=86_400)
    simulator.run(a="drift")
    assert simulator.run(a="drift", hours=23.6) == "drift.reminder"


def test_undelivered_alert_stays_pending_with_the_same_id():
    simulator = IncidentSimulator()
    simulator.run(a="drift", delivery_fails=True)
    missed = simulator.pending
    simulator.run(a="drift")
    assert simulator.pending == missed != []
    assert simulator.run(a="v2", delivery_fails=True) == simulator.run(a="v2") == "drift.resolved"
    assert simulator.run(a="v2") == ""


def test_outage_after_one_error_does_not_start():
    event_names = IncidentSimulator().run_sequence("error", "quiet", "error", "error", "error", "quiet")
    assert event_names == ["", "", "", "blind.detected", "", "blind.resolved"]


@pytest.mark.parametrize(
    ("unrecorded", "days", "start_day", "end_day"),
    [
        ("", "x.x.x.x.x.x....", 4, 14),
        ("", "x...x...x...x...x....", 8, 20),
        ("", "x....x....x....x", None, None),
        ("x", "xx.", 0, 2),
        ("x.x.", "x.x....", 0, 6),
        ("....", "x.", None, None),
        ("?", "xxxxx.", 0, 5),
        ("?", "x.x.x....", 0, 8),
    ],
)
def test_outage_for_each_failure_pattern_starts_and_ends_once(unrecorded, days, start_day, end_day):
    simulator, event_names = IncidentSimulator(), {}
    for day, outcome in enumerate(days):
        event_names[
            simulator.run(a="error" if outcome == "x" else "quiet", unrecorded="" if day else unrecorded)
        ] = day
    assert (event_names.get("blind.detected"), event_names.get("blind.resolved")) == (start_day, end_day)


def test_reminder_after_future_timestamp_is_sent():
    simulator = IncidentSimulator(realert_every=86_400)
    simulator.run(a="drift", hours=10_000)
    assert simulator.run(a="drift", hours=-9_000) == "drift.reminder"


def test_outage_with_runs_that_cannot_start_is_detected():
    simulator = IncidentSimulator()
    event_names = [simulator.run(stopped=True), simulator.run(a="error"), simulator.run(a="drift")]
    assert event_names == ["", "blind.detected", "drift.detected blind.resolved"]


@given(
    st.lists(
        st.tuples(st.dictionaries(st.sampled_from("abc"), st.sampled_from(list(OUTCOMES))), st.booleans()),
        max_size=25,
    )
)
def test_alerts_for_any_run_sequence_are_unique_and_detected_before_resolved(days):
    simulator, ids, announced_kinds = IncidentSimulator(realert_every=86_400), [], set()
    for outcomes, delivery_fails in days:
        simulator.run(delivery_fails=delivery_fails, **outcomes)
        assert {probe for probe, outcome in outcomes.items() if outcome in ("drift", "v2 drift")} <= set(
            simulator.open_probes
        )
        for event in [] if delivery_fails else simulator.pending:
            ids.append(event.id)
            assert event.event_type == "detected" or event.kind in announced_kinds
            (announced_kinds.remove if event.is_resolution else announced_kinds.add)(event.kind)
    assert len(ids) == len(set(ids))
