"""Reports as detection would build them."""

from datetime import UTC, datetime

from stillsane.core.formatting import format_sentence
from stillsane.core.report import (
    Answer,
    Band,
    Measurement,
    Origin,
    ProbeResult,
    Report,
    SignalChange,
    select_worst_level,
)

INVOICE = '{"total": 1240.5, "due_date": "2026-07-01"}'
MONDAY = datetime(2026, 6, 1, 6, 17, tzinfo=UTC)
TUESDAY = datetime(2026, 6, 2, 6, 17, tzinfo=UTC)
BAND = Band(low=39, high=47, floored=True)


def build_change(
    signal="format", detail="the JSON is now wrapped in prose", kind="content", level="drift", **fields
):
    sentence, _, evidence = detail.partition(": ")
    summary = {"summary": sentence}
    if evidence:
        summary |= {"headline": format_sentence(sentence), "evidence": format_sentence(evidence)}
    return SignalChange(signal=signal, kind=kind, level=level, detail=detail, **summary | fields)


def build_result(probe="extract_invoice", level="pass", target="prod", **fields):
    sizes = {"samples": 8, "baseline_samples": 20, "baseline_version": 1}
    return ProbeResult(probe=probe, target=target, level=level, **sizes | fields)


def build_drifted_result(probe="extract_invoice", **fields):
    origin_fields = {
        "moved": [
            build_change(),
            build_change(
                "length_chars",
                "The answers are twice as long: typically 43 characters before, 96 now",
                observed=96,
                baseline=43,
                band=BAND,
                z=39.8,
            ),
        ],
        "readings": [Measurement(signal="length_chars", observed=96, baseline=43, band=BAND, z=39.8)],
        "before": Answer(text=INVOICE),
        "now": Answer(text=f"Sure! Here it is: {INVOICE} Anything else?"),
        "origin": Origin(
            since=TUESDAY,
            since_run_id="run-2",
            last_clean=MONDAY,
            cause="provider",
            evidence=["the fingerprint changed from fp_a to fp_b"],
        ),
        "recent_levels": ["pass", "pass", "error", "warn", "drift"],
    }
    return build_result(probe, **{"level": "drift"} | origin_fields | fields)


def build_report(*probes, **fields):
    level = select_worst_level(probe.level for probe in probes)
    return Report(
        probes=list(probes), **{"level": level, "exit_code": 0, "run_id": "run-2", "calls": 12} | fields
    )
