"""Identifies each configured probe by its request, so that its findings survive a rename."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime
from functools import cached_property

from stillsane.config.project import ProbeTarget, Project, is_sent_to
from stillsane.config.request import build_request_snapshot
from stillsane.core.hashing import compute_digest
from stillsane.core.report import MODEL_PROBE
from stillsane.store.history import ProbeTargetKey

# Short, because an issue's hidden marker can hold thousands.
IDENTITY_LENGTH = 8


class ProbeIdentityMap(Mapping[ProbeTargetKey, str]):
    """Maps each configured probe and target to a digest of its request."""

    def __init__(self, project: Project) -> None:
        self._pairs: dict[ProbeTargetKey, ProbeTarget | None] = {}
        for target in project.config.targets:
            pairs = [
                ProbeTarget(probe, target) for probe in project.config.probes if is_sent_to(probe, target)
            ]
            self._pairs |= {pair.key: pair for pair in pairs}
            if not pairs:
                self._pairs[MODEL_PROBE, target.name] = None

    def __iter__(self) -> Iterator[ProbeTargetKey]:
        return iter(self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, key: ProbeTargetKey) -> str:
        return self._identities[key]

    def get_mute_end(self, key: ProbeTargetKey) -> date | None:
        return pair.probe.get_mute_end(datetime.now(UTC).date()) if (pair := self._pairs[key]) else None

    @cached_property
    def _identities(self) -> dict[ProbeTargetKey, str]:
        keys_by_request = defaultdict(list)
        for key, pair in self._pairs.items():
            keys_by_request[compute_digest(build_request_snapshot(pair) if pair else key)].append(key)
        # The index and count prevent the removal of one of two identical probes from looking like a rename.
        return {
            key: compute_digest((request_digest, index, len(keys)))[:IDENTITY_LENGTH]
            for request_digest, keys in keys_by_request.items()
            for index, key in enumerate(keys)
        }
