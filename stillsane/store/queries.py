"""Read-only queries on history. Each covers the runs of one label."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from stillsane.core.errors import StillsaneError
from stillsane.core.formatting import format_list
from stillsane.core.names import match_names, suggest_name
from stillsane.core.report import Band, Level, Measurement
from stillsane.store.history import History, ProbeTargetKey


class Run(BaseModel):
    number: int = Field(exclude=True)
    run_id: str
    started_at: datetime
    level: Level
    commit: str | None
    calls: int
    cost_usd: float | None
    cost_known_calls: int
    cost_estimated: bool


class ProbeSeries(NamedTuple):
    id: int
    probe: str
    target: str

    @property
    def key(self) -> ProbeTargetKey:
        return self.probe, self.target


class Result(NamedTuple):
    """One probe in one run. A tuple for speed, since a timeline reads every result."""

    run: int
    level: Level
    suite_level: Level
    baseline_version: int | None
    baseline_digest: str | None
    model_id: str | None
    fingerprint: str | None
    gateway: str | None
    moved: str

    @property
    def moved_signals(self) -> list[str]:
        return list(dict.fromkeys(signal for signal, _, level in json.loads(self.moved) if level != "pass"))


@contextmanager
def open_history(history_dir: Path, label: str | None) -> Iterator[HistoryView]:
    with History(history_dir).open_snapshot() as database:
        yield HistoryView(database, label or "")


@dataclass(frozen=True)
class HistoryView:
    database: sqlite3.Connection
    label: str

    def list_other_labels(self) -> list[str]:
        query = "SELECT DISTINCT label FROM runs WHERE label NOT IN ('', ?) ORDER BY label"
        return [label for (label,) in self.database.execute(query, [self.label])]

    def load_state(self, name: str) -> str | None:
        """Return the JSON that `Recorder.save_state` stored under `name`."""
        row = self.database.execute(
            "SELECT value FROM state WHERE key = ?", [f"{name}:{self.label}"]
        ).fetchone()
        return row["value"] if row else None

    def list_runs(
        self, limit: int = -1, *, level: Level | None = None, since: datetime | None = None
    ) -> list[Run]:
        """Return the latest `limit` runs, oldest first. A negative `limit` means all."""
        query = """SELECT *, id AS run_id, git_commit AS "commit" FROM runs
            WHERE label = ? AND level = coalesce(?, level) AND started_at >= ? ORDER BY number DESC LIMIT ?"""
        start = since.astimezone(UTC).isoformat(timespec="seconds") if since else ""
        return [Run(**row) for row in self.database.execute(query, [self.label, level, start, limit])][::-1]

    def count_runs(self) -> int:
        return int(
            self.database.execute("SELECT count(*) FROM runs WHERE label = ?", [self.label]).fetchone()[0]
        )

    def get_start_time(self, run: int) -> datetime:
        (text,) = self.database.execute("SELECT started_at FROM runs WHERE number = ?", [run]).fetchone()
        return datetime.fromisoformat(text)

    def list_series(self, probes: Sequence[str] = (), targets: Sequence[str] = ()) -> list[ProbeSeries]:
        """Empty `probes` or `targets` select all."""
        query = "SELECT id, probe, target FROM series WHERE label = ? ORDER BY probe, target"
        recorded = [ProbeSeries(*row) for row in self.database.execute(query, [self.label])]
        selected = filter_keys([series.key for series in recorded], probes, targets, source="History")
        return [series for series in recorded if series.key in selected]

    def list_results(self, series: ProbeSeries, *, since: int = 0, limit: int = -1) -> list[Result]:
        """Return the latest `limit` results from run number `since` on, oldest first."""
        columns = ", ".join(Result._fields)
        query = f"SELECT {columns} FROM results WHERE series = ? AND run >= ? ORDER BY run DESC LIMIT ?"
        return [*map(Result._make, self.database.execute(query, [series.id, since, limit]))][::-1]

    def count_readings(self, series: ProbeSeries) -> dict[str, int]:
        """Return the number of runs with a reading of each signal."""
        query = "SELECT signal, count(*) FROM readings WHERE series = ? GROUP BY signal ORDER BY signal"
        return dict(self.database.execute(query, [series.id]).fetchall())

    def list_readings(self, series: ProbeSeries, signal: str, limit: int) -> dict[int, Measurement]:
        """Return the latest `limit` readings by run number, oldest first."""
        query = "SELECT * FROM readings WHERE series = ? AND signal = ? ORDER BY run DESC LIMIT ?"
        rows: list[Any] = self.database.execute(query, [series.id, signal, limit]).fetchall()
        return {row["run"]: Measurement(**row, band=Band(**row)) for row in reversed(rows)}

    def get_min_headroom(self, series: ProbeSeries, since: int) -> float | None:
        query = "SELECT min(p_value / drift_p_value) FROM results WHERE series = ? AND run >= ?"
        headroom: float | None = self.database.execute(query, [series.id, since]).fetchone()[0]
        return headroom

    def list_band_stats(self, series: ProbeSeries, since: int) -> list[Any]:
        query = """SELECT signal, count(*) AS runs, sum(observed NOT BETWEEN low AND high) AS outside_band,
            max(abs(z)) AS largest_z FROM readings WHERE series = ? AND run >= ? GROUP BY signal"""
        return self.database.execute(query, [series.id, since]).fetchall()


def filter_keys(
    keys: Sequence[ProbeTargetKey], probes: Sequence[str], targets: Sequence[str], *, source: str
) -> set[ProbeTargetKey]:
    """Apply `--probe` and `--target` patterns to stored `keys`. `source` names them in an error."""
    selected = set(keys)
    for index, (noun, patterns) in enumerate((("probe", probes), ("target", targets))):
        known_names = {key[index] for key in keys}
        matches = {pattern: match_names(pattern, known_names) for pattern in patterns}
        if unmatched := [pattern for pattern, names in matches.items() if not names]:
            fix = suggest_name(unmatched[0], sorted(known_names))
            raise StillsaneError(f"{source} has no {noun} `{unmatched[0]}`.", fix)
        selected_names = {name for names in matches.values() for name in names} or known_names
        selected = {key for key in selected if key[index] in selected_names}
    if keys and not selected:
        raise StillsaneError(
            f"{source} has no probe `{format_list(probes)}` on the target `{format_list(targets)}`.",
            "Leave out `--target`.",
        )
    return selected


def build_no_runs_error(view: HistoryView) -> StillsaneError:
    labels = view.list_other_labels()
    if view.label:
        fix = (
            suggest_name(view.label, labels)
            if labels
            else "Leave out `--label`, or give it to `stillsane check`."
        )
        return StillsaneError(f"History has no run with the label `{view.label}`.", fix)
    if labels:
        return StillsaneError(
            "Every run in history has a label.", f"Add `--label`. {suggest_name('', labels)}"
        )
    return StillsaneError("History has no run yet.", "Run `stillsane check` first.")


class ProbeUsage(NamedTuple):
    calls_per_run: float
    # Estimated from each run's median cost per call. None if no run has a cost.
    cost_per_run_usd: float | None


def get_probe_usage(history: HistoryView, series: ProbeSeries, since: int) -> ProbeUsage:
    query = """SELECT coalesce(avg(samples), 0), avg(samples * observed) FROM results
        LEFT JOIN readings ON (readings.series, readings.run, signal) = (results.series, results.run, 'cost')
        WHERE results.series = ? AND results.run >= ? AND level != 'error'"""
    return ProbeUsage(*history.database.execute(query, [series.id, since]).fetchone())
