"""Keeps the samples of an unfinished `baseline` outside git, so that the next run can resume it."""

from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pydantic import BaseModel, ValidationError

from stillsane.config.project import ProbeTarget, Project
from stillsane.config.request import build_request_snapshot
from stillsane.config.secrets import Secrets
from stillsane.core.hashing import compute_digest
from stillsane.core.sample import Sample, serialize_sample
from stillsane.redaction.patterns import VARIABLE
from stillsane.store.layout import SCRATCH, lock_state_dir, to_json, write_lines

# The format's version is in the name, so that no release rewrites a file that it cannot read.
PARTIAL_BASELINES = Path(SCRATCH, "partial-baselines-1.jsonl")
# Counted from a probe's newest sample.
MAX_AGE = timedelta(days=7)


class _Record(BaseModel):
    key: str
    sample: Sample


class PartialBaselineStore:
    """An append-only journal with one sample on each line, so that a killed process loses one at most."""

    def __init__(self, project: Project, secrets: Secrets, pairs: Iterable[ProbeTarget]) -> None:
        self.appended_count = 0
        self._state_dir = project.state_dir
        self._path = project.state_dir / PARTIAL_BASELINES
        self._keys = {pair.key: _compute_key(pair, project, secrets) for pair in pairs}
        self._samples_by_key = self._read_samples()

    def get_samples(self, pair: ProbeTarget) -> list[Sample]:
        """Return what was stored for `pair` when the journal was last read."""
        return self._samples_by_key.get(self._keys[pair.key], [])

    def append_sample(self, pair: ProbeTarget, sample: Sample) -> None:
        """`sample` must be redacted. A write error is ignored, since the run may still complete."""
        if key := self._keys.get(pair.key):
            line = f"{_format_record(key, sample)}\n".encode(errors="backslashreplace")
            with suppress(OSError), self._path.open("ab") as file:
                file.write(line)
                self.appended_count += 1

    def discard_samples(self, pairs: Iterable[ProbeTarget]) -> None:
        """Rewrite the journal without the samples of `pairs`, expired samples and corrupt lines."""
        with lock_state_dir(self._state_dir):
            self._samples_by_key = self._read_samples({self._keys[pair.key] for pair in pairs})
            if not self._samples_by_key:
                self._path.unlink(missing_ok=True)
                return
            temporary_path = self._path.with_suffix(".tmp")
            temporary_path.unlink(missing_ok=True)
            lines = (_format_record(key, s) for key, samples in self._samples_by_key.items() for s in samples)
            write_lines(temporary_path, lines)
            temporary_path.replace(self._path)

    def _read_samples(self, excluded_keys: Container[str] = ()) -> dict[str, list[Sample]]:
        samples_by_key = defaultdict(list)
        with suppress(FileNotFoundError, NotADirectoryError), self._path.open("rb") as file:
            for line in file:
                with suppress(ValidationError):
                    record = _Record.model_validate_json(line)
                    if record.key not in excluded_keys:
                        samples_by_key[record.key].append(record.sample)
        min_timestamp = (datetime.now(UTC) - MAX_AGE).timestamp()
        return {
            key: samples
            for key, samples in samples_by_key.items()
            if any(sample.at and sample.at.timestamp() > min_timestamp for sample in samples)
        }


def _format_record(key: str, sample: Sample) -> str:
    return to_json({"key": key, "sample": serialize_sample(sample)})


def _compute_key(pair: ProbeTarget, project: Project, secrets: Secrets) -> str:
    """Hash everything that determines a stored sample: the request, its destination and its redaction."""
    request = build_request_snapshot(pair)
    # The snapshot leaves `${VAR}` unexpanded, but staging's answers must not complete production's baseline.
    route = to_json([request.get(name) for name in ("base_url", "path", "region", "model")])
    variable_values = [secrets.get_optional(match[1]) for match in VARIABLE.finditer(route)]
    redaction = [sorted(project.config.redact), pair.target.store_raw]
    return compute_digest([pair.key, request, variable_values, redaction])
