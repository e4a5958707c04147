"""Stores every check in one SQLite file. The schema is in history.sql."""

import json
import sqlite3
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Self

from stillsane.core.errors import StillsaneError
from stillsane.core.hashing import compute_digest
from stillsane.core.report import Kind, Level, ProbeResult, Report, SerializedState, select_worst_level
from stillsane.core.sample import Sample
from stillsane.store.layout import (
    HISTORY_FILE,
    LOCK_TIMEOUT_S,
    UNWRITABLE_FIX,
    NewerFormatError,
    build_unwritable_error,
    create_state_dir,
)

FORMAT_VERSION = 1
# The name, in the `state` table, of a JSON list of `MuteChange`.
MUTES_KEY = "mutes"

_TABLES = {"runs", "series", "results", "readings", "memories", "state"}
_SERIES = "(SELECT id FROM series WHERE label = ? AND probe = ? AND target = ?)"

# A probe's id and a target's name.
type ProbeTargetKey = tuple[str, str]


class CorruptHistoryError(StillsaneError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(
            f"{path} is corrupt ({reason}).",
            "The next `stillsane check` renames it and starts a new history.",
        )


class RunMetadata(NamedTuple):
    """The mode of each value over a run's samples, for attribution. The field names are column names."""

    model_id: str | None = None
    fingerprint: str | None = None
    gateway: str | None = None
    prompt_tokens: int | None = None
    sources_digest: str | None = None

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> Self:
        return cls(
            _compute_mode(sample.model_id for sample in samples),
            _compute_mode(sample.fingerprint for sample in samples),
            _compute_mode(sample.gateway for sample in samples),
            _compute_mode(sample.prompt_tokens for sample in samples),
            _compute_mode(compute_sources_digest(sample) for sample in samples),
        )


class RecordedChange(NamedTuple):
    signal: str
    kind: Kind
    level: Level


@dataclass(frozen=True)
class ProbeRecord:
    """What history stores about one probe in one run."""

    run_id: str
    at: datetime
    commit: str | None
    level: Level
    suite_level: Level
    moved: Sequence[RecordedChange]
    settled: bool
    baseline_digest: str | None
    metadata: RunMetadata

    @property
    def alarming_signals(self) -> set[str]:
        return {change.signal for change in self.moved if change.level != "pass"}

    @classmethod
    def from_result(
        cls, report: Report, result: ProbeResult, samples: Sequence[Sample], baseline_digest: str | None
    ) -> Self:
        assert report.run_id and report.started_at
        # A model change has its own onset, and must not affect the onset of a probe's finding.
        suite_levels = (
            finding.level
            for finding in report.suite
            if finding.target == result.target
            and all(change.signal != "model_behaviour" for change in finding.moved)
        )
        return cls(
            run_id=report.run_id,
            at=report.started_at,
            commit=report.commit,
            level=result.level,
            suite_level=select_worst_level(suite_levels),
            moved=[RecordedChange(change.signal, change.kind, change.level) for change in result.moved],
            settled=result.settled,
            baseline_digest=baseline_digest,
            metadata=RunMetadata.from_samples(samples),
        )


class MuteChange(NamedTuple):
    """The first run in which a probe had another `mute_until`. Dates and times are in ISO 8601."""

    probe: str
    target: str
    at: str
    # None if the mute ended.
    until: str | None


def parse_mute_changes(json_text: str | None) -> list[MuteChange]:
    return [MuteChange(*fields) for fields in json.loads(json_text or "[]")]


class History:
    """Closes the connection after each call, so that the file can be copied between calls."""

    def __init__(self, history_dir: Path) -> None:
        self.path = history_dir / HISTORY_FILE

    @contextmanager
    def open_snapshot(self) -> Iterator[sqlite3.Connection]:
        """Open a read transaction. A missing file reads as empty, and is not created."""
        if self.path.exists():
            with self._open_transaction(self.path, "DEFERRED") as database:
                if self._has_tables(database):
                    yield database
                    return
        with self._open_transaction(":memory:", "DEFERRED") as database:
            _create_tables(database)
            yield database

    def insert_run(self, report: Report, records: Mapping[ProbeTargetKey, ProbeRecord]) -> None:
        """Insert the run in one transaction. Do nothing if `report.run_id` is already stored."""
        assert report.started_at
        label = report.label or ""
        with self._open_for_writing() as database:
            if database.execute("SELECT 1 FROM runs WHERE id = ?", [report.run_id]).fetchone():
                return
            run = _insert(
                database,
                "runs",
                id=report.run_id,
                label=label,
                started_at=report.started_at.astimezone(UTC).isoformat(timespec="seconds"),
                git_commit=report.commit,
                **report.model_dump(
                    include={"level", "exit_code", "calls", "cost_usd", "cost_known_calls", "cost_estimated"}
                ),
            )
            for result in report.probes:
                key = result.probe, result.target
                _insert(database, "series", label=label, probe=result.probe, target=result.target)
                (series,) = database.execute(f"SELECT {_SERIES}", [label, *key]).fetchone()
                _insert_result(database, series, run, result, records[key])

    def load_detector_states(
        self, label: str | None, digests: Mapping[ProbeTargetKey, str]
    ) -> dict[ProbeTargetKey, SerializedState]:
        """Return the latest state of each probe that has one for its baseline digest in `digests`."""
        query = f"SELECT memory FROM memories WHERE series = {_SERIES} AND baseline_digest = ? ORDER BY run"
        with self.open_snapshot() as database:
            return {
                key: json.loads(row["memory"])
                for key, digest in digests.items()
                for row in database.execute(query, [label or "", *key, digest])
            }

    def get_state(self, key: str) -> str | None:
        with self.open_snapshot() as database:
            row = database.execute("SELECT value FROM state WHERE key = ?", [key]).fetchone()
        return row["value"] if row else None

    def put_state(self, key: str, json_text: str) -> None:
        with self._open_for_writing() as database:
            database.execute("REPLACE INTO state VALUES (?, ?)", [key, json_text])

    def verify_integrity(self) -> None:
        """Check every page, since a query detects corruption only in the pages that it reads."""
        with self.open_snapshot() as database:
            (message,) = database.execute("PRAGMA quick_check(1)").fetchone()
        if message != "ok":
            raise CorruptHistoryError(self.path, message)

    def move_corrupt_file(self) -> Path:
        """Rename a corrupt file, and return its new path."""
        new_path = self.path.with_name(f"{HISTORY_FILE}.damaged-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}")
        return self.path.rename(new_path)

    @contextmanager
    def _open_for_writing(self) -> Iterator[sqlite3.Connection]:
        try:
            create_state_dir(self.path.parent)
        except OSError as error:
            raise build_unwritable_error(self.path.parent, error) from error
        with self._open_transaction(self.path, "IMMEDIATE") as database:
            if not self._has_tables(database):
                _create_tables(database)
            yield database

    @contextmanager
    def _open_transaction(self, path: Path | str, lock_mode: str) -> Iterator[sqlite3.Connection]:
        try:
            with (
                closing(sqlite3.connect(path, timeout=LOCK_TIMEOUT_S, isolation_level=None)) as database,
                database,
            ):
                database.row_factory = sqlite3.Row
                database.text_factory = bytes.decode
                database.execute(f"BEGIN {lock_mode}")
                yield database
        except sqlite3.OperationalError as error:
            raise StillsaneError(
                f"{self.path} could not be used: {error}.",
                UNWRITABLE_FIX,
            ) from error
        except (sqlite3.DatabaseError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise CorruptHistoryError(self.path, error) from error

    def _has_tables(self, database: sqlite3.Connection) -> bool:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise NewerFormatError(self.path, version, FORMAT_VERSION)
        tables = {row["name"] for row in database.execute("SELECT name FROM sqlite_master")}
        if tables and not (version and tables >= _TABLES):
            raise CorruptHistoryError(self.path, f"it has format {version} and the tables {sorted(tables)}")
        return bool(tables)


def iter_records(
    database: sqlite3.Connection, label: str | None, key: ProbeTargetKey
) -> Iterator[ProbeRecord]:
    """Yield one probe's runs lazily, newest first."""
    query = f"SELECT * FROM results JOIN runs ON number = run WHERE series = {_SERIES} ORDER BY run DESC"
    for row in database.execute(query, [label or "", *key]):
        yield ProbeRecord(
            run_id=row["id"],
            at=datetime.fromisoformat(row["started_at"]),
            commit=row["git_commit"],
            # Both tables have a `level` column. This is `results.level`, which is selected first.
            level=row["level"],
            suite_level=row["suite_level"],
            moved=[RecordedChange(*moved) for moved in json.loads(row["moved"])],
            settled=bool(row["settled"]),
            baseline_digest=row["baseline_digest"],
            metadata=RunMetadata(*(row[field] for field in RunMetadata._fields)),
        )


def _create_tables(database: sqlite3.Connection) -> None:
    # `executescript` would commit the open transaction.
    for statement in Path(__file__).with_suffix(".sql").read_text(encoding="utf-8").split(";\n"):
        database.execute(statement)
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _insert(database: sqlite3.Connection, table: str, **columns: object) -> int | None:
    names, placeholders = ", ".join(columns), ", ".join("?" * len(columns))
    statement = f"INSERT INTO {table} ({names}) VALUES ({placeholders}) ON CONFLICT DO NOTHING"
    return database.execute(statement, list(columns.values())).lastrowid


def _insert_result(
    database: sqlite3.Connection, series: int, run: int | None, result: ProbeResult, record: ProbeRecord
) -> None:
    row = {"series": series, "run": run}
    _insert(
        database,
        "results",
        **row,
        suite_level=record.suite_level,
        moved=json.dumps(record.moved),
        baseline_digest=record.baseline_digest,
        **record.metadata._asdict(),
        **result.model_dump(
            include={"level", "settled", "samples", "p_value", "drift_p_value", "effect", "baseline_version"}
        ),
    )
    for reading in result.readings:
        _insert(database, "readings", **row, **reading.model_dump(exclude={"band"}), **dict(reading.band))
    if result.memory:
        database.execute("DELETE FROM memories WHERE series = ?", [series])
        state = json.dumps(result.memory)
        _insert(database, "memories", **row, baseline_digest=record.baseline_digest, memory=state)


def compute_sources_digest(sample: Sample) -> str | None:
    return None if sample.sources is None else compute_digest(sorted(set(sample.sources)))


def _compute_mode[Value: Hashable](values: Iterable[Value | None]) -> Value | None:
    counts = Counter(value for value in values if value is not None)
    return counts.most_common(1)[0][0] if counts else None
