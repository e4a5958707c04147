"""Prometheus's text format, for node_exporter's textfile collector or a Pushgateway. Holds no model text."""

from collections.abc import Iterator, Mapping

from stillsane.core.findings import exclude_muted, list_findings
from stillsane.core.report import SEVERITY, Level, Report, select_worst_level

_LEVELS = "0 pass, 1 warn, 2 could not measure, 3 drift"
METRIC_HELP = {
    "run_level": f"The run's verdict: {_LEVELS}",
    "run_exit_code": "The run's exit code",
    "run_timestamp_seconds": "When the run started",
    "run_calls": "Requests sent",
    "run_cost_usd": "Their cost in US dollars, where known",
    "target_level": "The worst verdict on a target, muted probes aside",
    "probe_level": "The verdict on a probe, muted or not",
    "probe_muted": "1 while the probe is muted",
    "probe_samples": "Answers received",
    "probe_effect_ratio": "The estimated share of answers that changed",
    "signal_value": "A signal's median in this run, such as latency in seconds",
    "signal_baseline": "Its median in the baseline",
}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def render(report: Report) -> str:
    lines: dict[str, list[str]] = {name: [] for name in METRIC_HELP}
    for name, labels, value in _iter_series(report):
        if value is not None:
            all_labels = {**labels, "label": report.label} if report.label else labels
            pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in all_labels.items())
            lines[name].append(f"stillsane_{name}{pairs and f'{{{pairs}}}'} {value + 0}\n")
    return "".join(
        f"# HELP stillsane_{name} {METRIC_HELP[name]}.\n# TYPE stillsane_{name} gauge\n{''.join(series)}"
        for name, series in lines.items()
        if series
    )


def _iter_series(report: Report) -> Iterator[tuple[str, Mapping[str, str], float | None]]:
    yield "run_level", {}, SEVERITY[report.level]
    yield "run_exit_code", {}, report.exit_code
    yield "run_timestamp_seconds", {}, round(report.started_at.timestamp()) if report.started_at else None
    yield "run_calls", {}, report.calls
    yield "run_cost_usd", {}, report.cost_usd

    levels: dict[str, list[Level]] = {finding.target: [] for finding in list_findings(report)}
    for finding in list_findings(exclude_muted(report)):
        levels[finding.target].append(finding.level)
    for target, target_levels in levels.items():
        yield "target_level", {"target": target}, SEVERITY[select_worst_level(target_levels)]

    for result in report.probes:
        labels = {"probe": result.probe, "target": result.target}
        yield "probe_level", labels, SEVERITY[result.level]
        yield "probe_muted", labels, result.muted_until is not None
        yield "probe_samples", labels, result.samples
        yield "probe_effect_ratio", labels, result.effect
        for measurement in result.readings:
            yield "signal_value", labels | {"signal": measurement.signal}, measurement.observed
            yield "signal_baseline", labels | {"signal": measurement.signal}, measurement.baseline
