"""Reads and writes a check's history and stored runs. A storage error becomes a note, and fails nothing.

A stored run holds a report and its samples. They contain model text, so git and the cache omit them.
"""

import json
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from stillsane.core.errors import StillsaneError, to_stillsane_error
from stillsane.core.names import suggest_name
from stillsane.core.report import SCHEMA_VERSION, Origin, ProbeResult, Report, SerializedState
from stillsane.core.sample import SAMPLE_JSON, Sample, serialize_sample
from stillsane.store.baseline_lookup import BaselineLookup
from stillsane.store.history import (
    MUTES_KEY,
    CorruptHistoryError,
    History,
    MuteChange,
    ProbeRecord,
    ProbeTargetKey,
    iter_records,
    parse_mute_changes,
)
from stillsane.store.layout import (
    RUNS,
    NewerFormatError,
    build_unwritable_error,
    lock_state_dir,
    to_json,
    write_lines,
)

MAX_STORED_RUNS = 50
REPORT = "report.json"
SAMPLES = "samples.jsonl"
# Orders the runs, because the timestamp in a run id can be wrong.
SEQUENCE_NUMBER = "number"

_RUN_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{6}")

# By probe id and target name.
type SamplesByKey = Mapping[tuple[str, str], Sequence[Sample]]

RECENT_LEVEL_COUNT = 14

# Returns one probe's records, newest first, starting with the current run.
type SeriesReader = Callable[[ProbeTargetKey], Iterable[ProbeRecord]]
# Returns one item for each of `list_findings(report)`.
type OriginFinder = Callable[[SeriesReader], Sequence[Origin | None]]


@dataclass(frozen=True)
class StoredRun:
    report: Report
    samples: SamplesByKey


def generate_run_id(started_at: datetime) -> str:
    """Ids sort by time, to the millisecond."""
    return f"{started_at:%Y%m%d-%H%M%S}-{started_at.microsecond // 1000:03x}{secrets.randbits(12):03x}"


class RunStore:
    def __init__(self, history_dir: Path) -> None:
        self._history_dir = history_dir
        self._root = history_dir / RUNS

    def list_ids(self) -> list[str]:
        """Return the run ids in the order of saving."""
        names = (path.name for path in self._root.glob("*") if _RUN_ID.fullmatch(path.name))
        return sorted(names, key=lambda run_id: (self._read_sequence_number(run_id), run_id))

    def save(self, report: Report, samples: SamplesByKey) -> None:
        assert report.run_id
        lines = (
            to_json({"probe": probe, "target": target, **serialize_sample(sample)})
            for (probe, target), probe_samples in samples.items()
            for sample in probe_samples
        )
        try:
            self._write_run(report.run_id, report.model_dump_json(), lines)
        except OSError as error:
            raise build_unwritable_error(self._history_dir, error) from error

    def _write_run(self, new_id: str, report_json: str, lines: Iterable[str]) -> None:
        with lock_state_dir(self._history_dir) as scratch:
            run_ids = self.list_ids()
            # Runs are added and removed by renames through `staging`, so that no reader sees a partial run.
            staging = scratch / RUNS
            shutil.rmtree(staging, ignore_errors=True)
            try:
                (staging / "new").mkdir(parents=True)
                write_lines(staging / "new" / REPORT, [report_json])
                write_lines(staging / "new" / SAMPLES, lines)
                write_lines(
                    staging / "new" / SEQUENCE_NUMBER,
                    [str(self._read_sequence_number(run_ids[-1]) + 1 if run_ids else 1)],
                )
                self._root.mkdir(exist_ok=True)
                (staging / "new").rename(self._root / new_id)
                for run_id in run_ids[: 1 - MAX_STORED_RUNS]:
                    (self._root / run_id).rename(staging / run_id)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _read_sequence_number(self, run_id: str) -> int:
        """Return 0 for a run that was saved without a sequence number."""
        try:
            return int((self._root / run_id / SEQUENCE_NUMBER).read_bytes())
        except OSError, ValueError:
            return 0

    def load(self, run_id: str) -> StoredRun:
        if run_id not in (run_ids := self.list_ids()):
            raise StillsaneError(
                f"{self._root} has no run `{run_id}`. Only the last {MAX_STORED_RUNS} runs are stored.",
                suggest_name(run_id, reversed(run_ids)) if run_ids else "Run `stillsane check` first.",
            )
        directory = self._root / run_id
        samples: dict[tuple[str, str], list[Sample]] = defaultdict(list)
        try:
            report = json.loads((directory / REPORT).read_text(encoding="utf-8-sig"))
            if report["schema_version"] > SCHEMA_VERSION:
                raise NewerFormatError(directory / REPORT, report["schema_version"], SCHEMA_VERSION)
            with (directory / SAMPLES).open(encoding="utf-8-sig") as lines:
                for fields in map(json.loads, lines):
                    samples[fields["probe"], fields["target"]].append(SAMPLE_JSON.validate_python(fields))
            return StoredRun(Report.model_validate(report), dict(samples))
        except FileNotFoundError, ValueError, KeyError, TypeError:
            raise StillsaneError(f"The run in {directory} is corrupt.", "Delete that directory.") from None


class Recorder:
    def __init__(self, history_dir: Path, label: str | None, *, records: bool) -> None:
        """If `records` is False, history is read but not written."""
        self._history, self._runs = History(history_dir), RunStore(history_dir)
        self._label, self._is_recording = label, records
        self._notes: list[str] = []

    def load_detector_states(
        self, lookups: Sequence[BaselineLookup]
    ) -> dict[ProbeTargetKey, SerializedState]:
        """Return the last saved state of each probe whose baseline and request are unchanged."""
        self._try_access(self._history.verify_integrity)
        unedited = [(lookup, lookup.baseline) for lookup in lookups if lookup.baseline and not lookup.edits]
        digests = {key: baseline.digest for lookup, baseline in unedited for key in lookup.stored_keys}
        states = self._try_access(lambda: self._history.load_detector_states(self._label, digests)) or {}
        return {
            lookup.pair.key: states[key]
            for lookup, _ in unedited
            for key in reversed(lookup.stored_keys)
            if key in states
        }

    def load_state(self, name: str) -> str | None:
        """Return the JSON that `save_state` last stored under `name` for this label."""
        return self._try_access(lambda: self._history.get_state(f"{name}:{self._label or ''}"))

    def save_state(self, name: str, json_text: str) -> None:
        if self._is_recording:
            self._try_access(lambda: self._history.put_state(f"{name}:{self._label or ''}", json_text))

    def save_run(
        self,
        report: Report,
        lookups: Sequence[BaselineLookup],
        samples: SamplesByKey,
        find_origins: OriginFinder,
    ) -> None:
        """Set the origins and recent levels in `report`, then store it with its samples."""
        records = {
            lookup.pair.key: ProbeRecord.from_result(
                report,
                result,
                samples.get(lookup.pair.key, ()),
                lookup.baseline.digest if lookup.baseline else None,
            )
            for lookup, result in zip(lookups, report.probes, strict=True)
        }
        self._try_access(lambda: self._annotate_report(report, lookups, records, find_origins))
        if self._is_recording:
            self._try_access(lambda: self._history.insert_run(report, records))
            self._try_access(lambda: self._save_mute_changes(report))
        report.notes += self._notes
        try:
            if samples:
                self._runs.save(report, samples)
                report.answers_kept = True
        except Exception as error:
            report.notes.append(f"This run's answers were not stored. {to_stillsane_error(error)}")

    def save_failed_run(self, report: Report, keys: Sequence[ProbeTargetKey] = ()) -> None:
        """Record an error for each of `keys`, so that `status` can distinguish failing from never run."""
        if self._is_recording:
            results = {key: ProbeResult(probe=key[0], target=key[1], level="error") for key in keys}
            failed = report.model_copy(update={"probes": list(results.values())})
            records = {key: ProbeRecord.from_result(failed, results[key], (), None) for key in results}
            self._try_access(lambda: self._history.insert_run(failed, records))

    def _save_mute_changes(self, report: Report) -> None:
        assert report.started_at
        timestamp = report.started_at.astimezone(UTC).isoformat(timespec="seconds")
        changes = parse_mute_changes(self.load_state(MUTES_KEY))
        mute_ends = {(change.probe, change.target): change.until for change in changes}
        new_changes = []
        for result in report.probes:
            until = result.muted_until.isoformat() if result.muted_until else None
            if until != mute_ends.get((result.probe, result.target)):
                new_changes.append(MuteChange(result.probe, result.target, timestamp, until))
        if new_changes:
            self.save_state(MUTES_KEY, json.dumps(changes + new_changes))

    def _annotate_report(
        self,
        report: Report,
        lookups: Sequence[BaselineLookup],
        current_records: Mapping[ProbeTargetKey, ProbeRecord],
        find_origins: OriginFinder,
    ) -> None:
        stored_keys = {lookup.pair.key: lookup.stored_keys for lookup in lookups}
        with self._history.open_snapshot() as database:

            def read_series(key: ProbeTargetKey) -> Iterator[ProbeRecord]:
                yield current_records[key]
                for stored_key in stored_keys[key]:
                    yield from iter_records(database, self._label, stored_key)

            origins = iter(find_origins(read_series))
            probes = []
            for result in report.probes:
                recent = islice(read_series((result.probe, result.target)), RECENT_LEVEL_COUNT)
                levels = [record.level for record in recent][::-1]
                probes.append(result.model_copy(update={"recent_levels": levels, "origin": next(origins)}))
            report.suite = [finding.model_copy(update={"origin": next(origins)}) for finding in report.suite]
            report.probes = probes

    def _try_access[Result](self, operation: Callable[[], Result]) -> Result | None:
        """Run `operation`, retrying once on a new file if history is corrupt. Return None on failure."""
        try:
            try:
                return operation()
            except CorruptHistoryError:
                path = self._history.move_corrupt_file()
                self._notes.append(
                    f"The history was corrupt, so it starts afresh. It was set aside as {path}."
                )
                return operation()
        except Exception as error:
            note = f"This run went without history. {to_stillsane_error(error)}"
            if note not in self._notes:
                self._notes.append(note)
            return None
