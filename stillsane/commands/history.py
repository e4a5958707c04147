"""`history`: past runs, their signals and their answers. Each page is both the JSON and the text view."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path

from pydantic import BaseModel, Field

from stillsane.core.errors import StillsaneError
from stillsane.core.formatting import format_count, format_list, format_timestamp
from stillsane.core.names import suggest_name
from stillsane.core.report import SCHEMA_VERSION, SEVERITY, Level, Measurement
from stillsane.core.sample import Sample
from stillsane.render import sentences
from stillsane.render.document import Bands, Document, Fact, Section, Table
from stillsane.store.queries import (
    HistoryView,
    ProbeSeries,
    Run,
    build_no_runs_error,
    filter_keys,
    open_history,
)
from stillsane.store.recorder import RunStore, StoredRun

_RUN_ALIASES = ("last", "previous")


class HistoryPage(BaseModel):
    schema_version: int = SCHEMA_VERSION
    label: str | None

    @abstractmethod
    def describe(self) -> Document: ...

    def _build_document(self, title: str, sections: Sequence[Section], *next_steps: str) -> Document:
        label = f" with the label {self.label}" if self.label else ""
        return Document(None, title + label, sections, next_steps=next_steps)


class ProbeOutcome(BaseModel):
    probe: str
    target: str
    level: Level
    moved: list[str]
    baseline_version: int | None
    model_id: str | None
    fingerprint: str | None


class RunRow(Run):
    # The selected probes or, without a selection, those that did not pass.
    probes: list[ProbeOutcome]


class RunList(HistoryPage):
    runs: list[RunRow]
    has_answers: bool = Field(default=True, exclude=True)

    def describe(self) -> Document:
        if not self.runs:
            return self._build_document("No runs yet", [], "Run `stillsane check`.")
        rows = [
            [
                run.run_id,
                format_timestamp(run.started_at),
                run.level.upper(),
                (run.commit or "")[:7],
                sentences.format_usage(run),
                format_list(list(dict.fromkeys(outcome.probe for outcome in run.probes)), limit=2),
            ]
            for run in self.runs
        ]
        table = Table(["run", "started", "level", "commit", "spent", "not passing"], rows)
        step = (
            "Read a run's answers with `stillsane history --run ID`. Compare two with `stillsane diff A B`."
        )
        return self._build_document(
            f"The last {format_count(len(rows), 'run')}",
            [Section(None, "", [table])],
            *([step] if self.has_answers else []),
        )


class ProbeRuns(HistoryPage):
    runs: list[RunRow]

    def describe(self) -> Document:
        rows: dict[str, list[list[str]]] = {}
        for run in self.runs:
            for outcome in run.probes:
                version = f"v{outcome.baseline_version}" if outcome.baseline_version else ""
                identity = " ".join(filter(None, (outcome.model_id, outcome.fingerprint)))
                rows.setdefault(f"{outcome.probe} on {outcome.target}", []).append(
                    [
                        run.run_id,
                        outcome.level.upper(),
                        version,
                        identity,
                        format_list(outcome.moved, limit=3),
                    ]
                )
        header = ["run", "level", "baseline", "answered by", "moved"]
        sections = [Section(None, title, [Table(header, probe_rows)]) for title, probe_rows in rows.items()]
        return self._build_document(f"The last {format_count(len(self.runs), 'run')}", sections)


class RecordedSignal(BaseModel):
    probe: str
    target: str
    signal: str
    runs: int


class SignalList(HistoryPage):
    signals: list[RecordedSignal]

    def describe(self) -> Document:
        rows = [[item.probe, item.target, item.signal, f"{item.runs:,}"] for item in self.signals]
        return self._build_document(
            "Signals recorded in runs",
            [Section(None, "", [Table(["probe", "target", "signal", "runs"], rows)])],
            "Follow one with `stillsane history --probe ID --signal NAME`.",
        )


class SignalPoint(Measurement):
    run_id: str
    started_at: datetime


class SignalSeries(BaseModel):
    probe: str
    target: str
    points: list[SignalPoint]


class SignalHistory(HistoryPage):
    signal: str
    series: list[SignalSeries]

    def describe(self) -> Document:
        sections = []
        for series in self.series:
            bands = Bands(series.points).table
            rows = [[point.run_id, *row[1:]] for point, row in zip(series.points, bands.rows, strict=True)]
            table = Table(["run", "observed", *bands.header[2:]], rows)
            sections.append(Section(None, f"{series.probe} on {series.target}", [table]))
        return self._build_document(f"{self.signal} in recent runs", sections)


class ProbeAnswers(BaseModel):
    probe: str
    target: str
    level: Level
    error: str | None
    samples: list[Sample]


class RunAnswers(HistoryPage):
    run_id: str
    level: Level
    probes: list[ProbeAnswers]

    def describe(self) -> Document:
        sections = [
            Section(probe.level, f"{probe.probe} on {probe.target}", list(_describe_answers(probe)))
            for probe in self.probes
        ]
        return self._build_document(f"The answers of run {self.run_id}", sections)


def _describe_answers(probe: ProbeAnswers) -> Iterator[Fact]:
    if probe.error:
        yield Fact("Problem", probe.error)
    counts = Counter(
        (sample.text, sample.tool_calls, sample.sources, sample.finish) for sample in probe.samples
    )
    for (text, tool_calls, sources, finish), count in counts.most_common():
        yield Fact(f"{count} of {len(probe.samples)}", text or "(no text)")
        for call in tool_calls:
            yield Fact("  calls", f"{call.name}({call.arguments})")
        if sources is not None:
            yield Fact("  sources", ", ".join(sources) or "(none)")
        if finish != "complete":
            yield Fact("  ended", finish)


@dataclass(frozen=True)
class Selection:
    """The stored data that an offline command reads."""

    history_dir: Path
    label: str | None = None
    probes: Sequence[str] = ()
    targets: Sequence[str] = ()
    # Set if the baselines are not in `history_dir`.
    baselines_dir: Path | None = None
    # False for a config that only verifies its models.
    has_probes: bool = True

    @property
    def state_dir(self) -> Path:
        return self.baselines_dir or self.history_dir

    def build_no_answers_error(self, problem: str, fix: str) -> StillsaneError:
        if self.has_probes:
            return StillsaneError(problem, fix)
        return StillsaneError(
            "This config has no probes, so there are no answers to show.",
            "See its runs with `stillsane history`, or add a probe under `probes`.",
        )


def list_runs(selection: Selection, limit: int) -> RunList | ProbeRuns:
    is_filtered = bool(selection.probes or selection.targets)
    outcomes = defaultdict(list)
    with open_history(selection.history_dir, selection.label) as history:
        runs = history.list_runs(-1 if is_filtered else limit)
        if not runs and not selection.label and not history.list_other_labels():
            return RunList(label=None, runs=[])
        for series in _select_series(history, selection):
            for result in history.list_results(series, since=runs[0].number, limit=limit):
                if is_filtered or result.level != "pass":
                    fields = series._asdict() | result._asdict() | {"moved": result.moved_signals}
                    outcomes[result.run].append(ProbeOutcome(**fields))
    rows = [
        RunRow(**dict(run), probes=outcomes[run.number])
        for run in runs
        if not is_filtered or run.number in outcomes
    ]
    if is_filtered:
        return ProbeRuns(label=selection.label, runs=rows[-limit:])
    return RunList(label=selection.label, runs=rows[-limit:], has_answers=selection.has_probes)


def list_signals(selection: Selection) -> SignalList:
    with open_history(selection.history_dir, selection.label) as history:
        signals = [
            RecordedSignal(probe=series.probe, target=series.target, signal=signal, runs=runs)
            for series in _select_series(history, selection)
            for signal, runs in history.count_readings(series).items()
        ]
    return SignalList(label=selection.label, signals=signals)


def read_signal_history(selection: Selection, signal: str, limit: int) -> SignalHistory:
    signal_series = []
    with open_history(selection.history_dir, selection.label) as history:
        runs = {run.number: run for run in history.list_runs()}
        for series in _select_series(history, selection):
            if points := [
                SignalPoint(**dict(reading), run_id=runs[number].run_id, started_at=runs[number].started_at)
                for number, reading in history.list_readings(series, signal, limit).items()
            ]:
                signal_series.append(SignalSeries(probe=series.probe, target=series.target, points=points))
    if not signal_series:
        recorded = sorted({item.signal for item in list_signals(selection).signals})
        fix = suggest_name(signal, recorded) if recorded else "No run has measured these probes yet."
        raise StillsaneError(f"History has no readings of `{signal}`.", fix)
    return SignalHistory(label=selection.label, signal=signal, series=signal_series)


def read_answers(selection: Selection, name: str) -> RunAnswers:
    stored = find_run(selection, name)
    results = {(result.probe, result.target): result for result in stored.report.probes}
    keys = filter_keys(list(results), selection.probes, selection.targets, source="That run")
    probes = [
        ProbeAnswers(
            probe=result.probe,
            target=result.target,
            level=result.level,
            error=result.error.problem if result.error else None,
            samples=list(stored.samples.get(key, ())),
        )
        for key, result in results.items()
        if key in keys
    ]
    probes.sort(key=lambda probe: SEVERITY[probe.level], reverse=True)
    report = stored.report
    return RunAnswers(label=report.label, run_id=report.run_id or name, level=report.level, probes=probes)


def find_run(selection: Selection, name: str) -> StoredRun:
    """`name` is a run id, or `last` or `previous` among the stored runs with the selected label."""
    store = RunStore(selection.history_dir)
    if name not in _RUN_ALIASES:
        return store.load(name)
    # An `--against-stale` run is not in history, and may have sent other prompts.
    newest_first = (run for run in map(store.load, reversed(store.list_ids())) if not run.report.indicative)
    labelled = (run for run in newest_first if run.report.label == (selection.label or None))
    if run := next(islice(labelled, _RUN_ALIASES.index(name), None), None):
        return run
    label_clause = f"with the label `{selection.label}`" if selection.label else "without a label"
    raise selection.build_no_answers_error(
        f"{selection.history_dir} has no answers of a {name} run {label_clause}.",
        "Run `stillsane check`, or choose a `--label`. Answers are never in the Actions cache.",
    )


def _select_series(history: HistoryView, selection: Selection) -> list[ProbeSeries]:
    if not history.list_runs(1):
        raise build_no_runs_error(history)
    return history.list_series(selection.probes, selection.targets)
