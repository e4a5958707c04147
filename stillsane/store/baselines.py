"""Stores baselines: one immutable directory for each version, to be committed to git."""

import hashlib
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, BaseModel, ValidationError

from stillsane.config.project import ProbeTarget, Project, is_sent_to
from stillsane.config.request import build_request_snapshot
from stillsane.core.errors import StillsaneError
from stillsane.core.hashing import compute_digest
from stillsane.core.sample import SAMPLE_JSON, Sample, serialize_sample
from stillsane.redaction.secrets import redact_request
from stillsane.store.history import ProbeTargetKey
from stillsane.store.layout import (
    BASELINES,
    SCRATCH,
    NewerFormatError,
    lock_state_dir,
    to_directory_name,
    to_json,
    write_lines,
)

FORMAT_VERSION = 2
META = "meta.json"
SAMPLES = "samples.jsonl"

_CONFLICT_MARKER = re.compile(r"\n(<{7}|={7}|>{7})")

__all__ = [
    "META",
    "SAMPLES",
    "Baseline",
    "BaselineStore",
    "Capture",
    "CorruptBaselineError",
    "open_baseline_store",
    "read_document",
]

_VERSION_DIRECTORY = re.compile(r"v([1-9][0-9]*)")


class CorruptBaselineError(StillsaneError):
    def __init__(self, path: Path, reason: str, remedy: str = "Restore it from git") -> None:
        super().__init__(f"{path} {reason}.", f"{remedy}, or recapture with `stillsane baseline`.")
        self.remedy = remedy


class BaselineMeta(BaseModel):
    format_version: int
    probe: str
    target: str
    captured_at: AwareDatetime
    samples: int
    request: dict[str, Any]
    redacted_with: list[str] | None = None
    # The digest of each version that existed at capture time. A git merge can add others.
    replaces: dict[int, str] = {}


def read_version_files(directory: Path) -> dict[str, str]:
    """Return a version's files by name, unvalidated, with line endings and any BOM normalised."""
    paths = (directory / name for name in (META, SAMPLES))
    return {path.name: path.read_text("utf-8-sig", "replace").strip() for path in paths if path.is_file()}


def validate_version_order(directory: Path, version: int, newest: BaselineMeta, newest_version: int) -> None:
    """Raise if a git merge left `version` with conflict markers, or newer than `newest_version`."""
    contents = read_version_files(directory)
    if newest.replaces.get(version) == compute_digest(contents):
        return
    for name, text in contents.items():
        if line := _find_conflict_line(text):
            reason = (
                f"holds a merge conflict marker on line {line}, so v{newest_version} may not be the latest"
            )
            raise CorruptBaselineError(
                directory / name, reason, "Keep one branch's versions of this baseline"
            )
    with suppress(ValidationError):
        if (
            newest.replaces
            and BaselineMeta.model_validate_json(contents.get(META, "")).captured_at > newest.captured_at
        ):
            reason = f"was captured after v{newest_version}, on another branch, and the two are in conflict"
            raise CorruptBaselineError(directory, reason, "Delete the one that you do not want")


def _find_conflict_line(text: str) -> int | None:
    marker = _CONFLICT_MARKER.search(f"\n{text}")
    return text.count("\n", 0, marker.start()) + 1 if marker else None


def write_version(directory: Path, meta: BaselineMeta, samples: Sequence[Sample]) -> None:
    directory.mkdir(parents=True)
    write_lines(directory / META, [to_json(meta.model_dump(mode="json", exclude_defaults=True), indent=2)])
    write_lines(
        directory / SAMPLES,
        (to_json(serialize_sample(sample)) for sample in samples),
    )


def read_meta(path: Path) -> BaselineMeta:
    return read_document(path, BaselineMeta, FORMAT_VERSION, "a baseline's description")


def read_document[Model: BaseModel](
    path: Path, model: type[Model], max_format_version: int, description: str
) -> Model:
    try:
        document = json.loads(read_text(path))
        # Checked before validation, since a newer format can have any schema.
        if (format_version := document["format_version"]) > max_format_version:
            raise NewerFormatError(path, format_version, max_format_version)
        return model.model_validate(document)
    except ValueError, KeyError, TypeError, RecursionError:
        raise CorruptBaselineError(path, f"is not {description}") from None


def parse_samples(text: str, path: Path) -> Iterator[Sample]:
    # `splitlines` would also split at U+2028, which an answer can contain.
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            try:
                yield SAMPLE_JSON.validate_json(line)
            except ValidationError:
                raise CorruptBaselineError(path, f"has a line that is not an answer: line {number}") from None


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise CorruptBaselineError(path, "is missing") from None
    except UnicodeDecodeError:
        raise CorruptBaselineError(path, "is not UTF-8 text") from None
    if line := _find_conflict_line(text):
        raise CorruptBaselineError(path, f"holds a merge conflict marker on line {line}")
    return text


@dataclass(frozen=True)
class Capture:
    """A baseline that has no version yet."""

    probe: str
    target: str
    request: dict[str, Any]
    samples: Sequence[Sample]
    captured_at: datetime


@dataclass(frozen=True)
class Baseline(Capture):
    """A stored baseline. After a rename, `probe` and `target` are the old names."""

    version: int
    # Digest of the samples. `version` is not unique, since two branches can each capture a `v2`.
    digest: str
    # Digests of the `redact` patterns applied to the samples. None in format 1.
    redacted_with: Sequence[str] | None = None


def open_baseline_store(project: Project) -> BaselineStore:
    """Return a store that also finds the baselines of renamed probes and targets."""
    config = project.config
    pairs = [
        ProbeTarget(probe, target)
        for probe in config.probes
        for target in config.targets
        if is_sent_to(probe, target)
    ]
    return BaselineStore(project.state_dir, pairs, config.redact)


class BaselineStore:
    def __init__(
        self, state_dir: Path, configured: Sequence[ProbeTarget] = (), redact: Sequence[str] | None = None
    ) -> None:
        self._state_dir, self._configured = state_dir, configured
        self._redacted_with = None if redact is None else sorted(map(compute_digest, redact))
        # Lists the directories that a `save` is adding. They are ignored until the journal is deleted.
        self._journal = state_dir / SCRATCH / "adding"

    def get_directory(self, probe_id: str, target: str, version: int) -> Path:
        return self._get_probe_directory(probe_id, target) / f"v{version}"

    def list_versions(self, probe_id: str, target: str) -> list[int]:
        """Return the version numbers in ascending order."""
        return self._resolve_key(probe_id, target)[1]

    def list_keys(self) -> list[ProbeTargetKey]:
        """Return the key of every stored baseline, for commands that run without a config."""
        return sorted(
            (meta.probe, meta.target) for meta in map(read_meta, self._list_latest_meta_paths().values())
        )

    @cached_property
    def renames(self) -> dict[ProbeTargetKey, ProbeTargetKey]:
        """Maps the key of each renamed pair to the old key under which its baseline is stored."""
        metas = self._list_latest_meta_paths()
        unmatched = [
            pair for pair in self._configured if not metas.pop(self._get_probe_directory(*pair.key), None)
        ]
        orphans = []
        for path in metas.values() if unmatched else ():
            # An unreadable baseline that the config does not use must not fail the run.
            with suppress(StillsaneError, OSError):
                orphans.append(read_meta(path))
        orphans.sort(key=lambda meta: (meta.captured_at, meta.probe, meta.target), reverse=True)
        return _match_renamed(unmatched, (((meta.probe, meta.target), meta.request) for meta in orphans))

    def load_latest(self, probe_id: str, target: str) -> Baseline | None:
        key, versions = self._resolve_key(probe_id, target)
        if not versions:
            return None
        meta, baseline = self._read_version(key, versions[-1])
        for version in versions[:-1]:
            validate_version_order(self.get_directory(*key, version), version, meta, versions[-1])
        return baseline

    def load(self, probe_id: str, target: str, version: int) -> Baseline:
        return self._read_version(self._resolve_key(probe_id, target)[0], version)[1]

    def _resolve_key(self, probe_id: str, target: str) -> tuple[ProbeTargetKey, list[int]]:
        """Return the key under which the probe's baselines are stored, and their versions."""
        key = probe_id, target
        if not (versions := self._scan_versions(self._get_probe_directory(*key))) and self._configured:
            key = self.renames.get(key, key)
            versions = self._scan_versions(self._get_probe_directory(*key))
        return key, versions

    def _list_latest_meta_paths(self) -> dict[Path, Path]:
        parents = (self._state_dir / BASELINES).glob("*/*")
        return {
            parent: parent / f"v{versions[-1]}" / META
            for parent in parents
            if (versions := self._scan_versions(parent))
        }

    def _read_version(self, key: ProbeTargetKey, version: int) -> tuple[BaselineMeta, Baseline]:
        probe_id, target = key
        directory = self.get_directory(probe_id, target, version)
        if not directory.is_dir():
            raise StillsaneError(
                f"Probe `{probe_id}` on `{target}` has no baseline v{version}.",
                f"See the versions in {directory.parent}.",
            )
        meta = read_meta(directory / META)
        text = read_text(directory / SAMPLES)
        samples = list(parse_samples(text, directory / SAMPLES))
        if len(samples) != meta.samples or not samples:
            reason = f"holds {len(samples)} answers where {META} counts {meta.samples}"
            raise CorruptBaselineError(directory / SAMPLES, reason)
        if meta.format_version == 1:
            samples = [replace(sample, from_format_1=True) for sample in samples]
        return meta, Baseline(
            *key,
            meta.request,
            samples,
            meta.captured_at,
            version,
            compute_digest(text.strip()),
            meta.redacted_with,
        )

    def save(self, captures: Sequence[Capture]) -> list[int]:
        """Save each capture as its next version, atomically as a group. Return the version numbers."""
        with lock_state_dir(self._state_dir) as scratch:
            staging = scratch / BASELINES
            self._discard_partial_save(staging)
            versions = [self._get_next_version(capture) for capture in captures]
            moves = {
                staging / str(index): self.get_directory(capture.probe, capture.target, version)
                for index, (capture, version) in enumerate(zip(captures, versions, strict=True))
            }
            try:
                for staged, capture in zip(moves, captures, strict=True):
                    write_version(staged, self._build_meta(capture), capture.samples)
                entries = (
                    f"{_hash_samples_file(old)} {new.relative_to(self._state_dir)}"
                    for old, new in moves.items()
                )
                write_lines(self._journal, entries)
                for staged, directory in moves.items():
                    directory.parent.mkdir(parents=True, exist_ok=True)
                    staged.rename(directory)
                self._journal.unlink()
            finally:
                self._discard_partial_save(staging)
        return versions

    def _get_next_version(self, capture: Capture) -> int:
        latest = max(self.list_versions(capture.probe, capture.target), default=0)
        return next(
            version
            for version in count(latest + 1)
            if not self.get_directory(capture.probe, capture.target, version).exists()
        )

    def _build_meta(self, capture: Capture) -> BaselineMeta:
        parent = self._get_probe_directory(capture.probe, capture.target)
        return BaselineMeta(
            format_version=FORMAT_VERSION,
            probe=capture.probe,
            target=capture.target,
            captured_at=capture.captured_at.replace(microsecond=0),
            samples=len(capture.samples),
            request=capture.request,
            redacted_with=self._redacted_with,
            replaces={
                version: compute_digest(read_version_files(parent / f"v{version}"))
                for version in self._scan_versions(parent)
            },
        )

    def _discard_partial_save(self, staging: Path) -> None:
        """Remove the files of a `save` that failed or was killed."""
        shutil.rmtree(staging, ignore_errors=True)
        for directory in self._read_journal():
            # Renamed first, so that a kill during the removal leaves no partial version.
            shutil.rmtree(directory.rename(staging))
        self._journal.unlink(missing_ok=True)
        self._uncommitted = set()

    @cached_property
    def _uncommitted(self) -> set[Path]:
        return self._read_journal()

    def _read_journal(self) -> set[Path]:
        try:
            entries = [line.partition(" ") for line in self._journal.read_text(encoding="utf-8").splitlines()]
        except FileNotFoundError, NotADirectoryError:
            return set()
        # Compare hashes, because a later `git pull` may have added another version with the same number.
        return {
            self._state_dir / name
            for file_hash, _, name in entries
            if _hash_samples_file(self._state_dir / name) == file_hash
        }

    def _get_probe_directory(self, probe_id: str, target: str) -> Path:
        return self._state_dir / BASELINES / to_directory_name(target) / to_directory_name(probe_id)

    def _scan_versions(self, parent: Path) -> list[int]:
        return sorted(
            int(match[1])
            for directory in (parent.iterdir() if parent.is_dir() else ())
            if (match := _VERSION_DIRECTORY.fullmatch(directory.name))
            and directory not in self._uncommitted
            # Switching branches can leave a directory with only `.DS_Store`.
            and ((directory / META).exists() or (directory / SAMPLES).exists())
        )


def _hash_samples_file(directory: Path) -> str | None:
    path = directory / SAMPLES
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _match_renamed(
    pairs: Iterable[ProbeTarget], orphans: Iterable[tuple[ProbeTargetKey, Mapping[str, Any]]]
) -> dict[ProbeTargetKey, ProbeTargetKey]:
    """Map the key of each of `pairs` to that of an orphan with an identical request, if there is one.

    `pairs` have no baseline. `orphans` are the keys and requests of the baselines that are not in the
    config, newest first. Each is matched at most once.
    """
    by_request = defaultdict(list)
    for key, request in orphans:
        by_request[_serialize_request(request)].append(key)
    if not by_request:
        return {}
    candidates = {pair.key: by_request[_serialize_request(build_request_snapshot(pair))] for pair in pairs}
    renamed: dict[ProbeTargetKey, ProbeTargetKey] = {}
    # Among identical requests, prefer an orphan with the same probe id or target name.
    for min_shared_names in (1, 0):
        for new, old_keys in candidates.items():
            matches = (old for old in old_keys if (old[0] == new[0]) + (old[1] == new[1]) >= min_shared_names)
            if new not in renamed and (old := next(matches, None)):
                renamed[new] = old
                old_keys.remove(old)
    return renamed


def _serialize_request(request: Mapping[str, Any]) -> str:
    return json.dumps(redact_request(request), sort_keys=True)
