"""The rules for levels, `fail-on` and exit codes."""

from datetime import date

import pytest

from stillsane.core.policy import finish_report, parse_fail_on, select_exit_code
from stillsane.core.report import Edit, ProbeResult, SignalChange, SuiteFinding


def build_result(level, kind=None, **fields):
    moved = [SignalChange(signal="s", kind=kind, level=level, detail="")] if kind else []
    return ProbeResult(
        **{"probe": "p", "target": "t", "level": level, "moved": moved, "baseline_version": 1} | fields
    )


@pytest.mark.parametrize(
    ("findings", "fail_on", "plain", "against_stale", "diff"),
    [
        ([("pass", "cost")], "cost", 0, 0, 0),
        ([("warn", "latency")], "", 2, 2, 0),
        ([("warn", "latency")], "latency", 1, 1, 1),
        ([("drift", "content")], "", 1, 2, 0),
        ([("drift", "content")], "warn", 1, 1, 1),
        ([("drift", "content")], "Tools, contract", 2, 2, 0),
        ([("drift", "content")], "none", 0, 0, 0),
        ([("error",)], "", 3, 2, 0),
        ([("error",)], "none", 3, 0, 0),
        ([("error",)], "error", 3, 1, 1),
        ([("error",), ("warn", "content")], "", 3, 2, 0),
        ([("error",), ("drift", "content")], "", 1, 2, 0),
        ([("error",), ("drift", "content")], "tools", 3, 2, 0),
    ],
)
def test_exit_code_follows_level_and_fail_on(findings, fail_on, plain, against_stale, diff):
    def exit_code(**fields):
        results = [build_result(*arguments) for arguments in findings]
        return finish_report(results, fail_on=parse_fail_on([fail_on]), **fields).exit_code

    assert (exit_code(), exit_code(indicative=True), exit_code(command="diff")) == (
        plain,
        against_stale,
        diff,
    )


def test_suite_finding_sets_report_level():
    report = finish_report(
        [build_result("pass")], [SuiteFinding(target="t", level="drift", moved=[], probes=["p"])]
    )

    assert (report.level, report.exit_code) == ("drift", 1)


def test_action_step_exempts_edited_probes_unless_stale():
    edited = build_result("drift", "content", edits=[Edit(field="prompt", before="a", now="b")])
    new = build_result("error", probe="new", baseline_version=None)
    pooled = SuiteFinding(target="t", level="drift", moved=[], probes=["p"])
    own_doing = finish_report([edited, new], [pooled], indicative=True)
    unedited = finish_report([build_result("drift", "content")], indicative=True)

    assert not select_exit_code(own_doing, ["drift", "error", "content"], is_action_step=True)
    assert select_exit_code(own_doing, ["stale"], is_action_step=True)
    assert select_exit_code(unedited, ["drift"], is_action_step=True)
    assert not select_exit_code(unedited, ["stale"], is_action_step=True)


@pytest.mark.parametrize("level", ["warn", "drift", "error"])
def test_muted_probe_does_not_set_level(level):
    muted = build_result(level, "content", muted_until=date(2030, 1, 1))
    pooled = SuiteFinding(target="t", level="drift", moved=[], probes=["p"])
    report = finish_report([muted, build_result("pass", probe="other")], [pooled], fail_on_warn=True)

    assert (report.level, report.exit_code, report.probes[0].level) == ("pass", 0, level)
    assert not select_exit_code(report, ["warn", "error", "content"], is_action_step=True)
