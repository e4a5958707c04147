"""Builds probes from a log: one real request for each of the largest prompt clusters."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from stillsane.config.document import MAX_FILE_BYTES
from stillsane.config.project import check_sendable
from stillsane.config.schema.probe import Probe
from stillsane.core.errors import StillsaneError
from stillsane.core.formatting import format_count
from stillsane.core.progress import Progress
from stillsane.embedding.embedder import open_embedder
from stillsane.importers.starter import (
    ConfigText,
    format_probe_yaml,
    generate_probe_id,
    iter_suggested_checks,
    sanitize_strings,
)
from stillsane.logs.clustering import Cluster, PromptKind, cluster_prompts
from stillsane.logs.reader import Log, LoggedCall
from stillsane.logs.records import NO_PATHS, RecordPaths
from stillsane.logs.replayability import ReplayBlocker, find_replay_blocker
from stillsane.logs.requests import build_prompt_key
from stillsane.redaction.secrets import Redactor

PERSONAL_DATA_WARNING = (
    "Email addresses, phone and card numbers and matches of `redact` were redacted. Other personal data, "
    "such as names, cannot be recognised: read the probes before they go into git."
)
# An email address, a payment card number, and a phone number in international or North American format.
_PERSONAL_DATA_PATTERNS = (
    r"(?<![\w.+-])[\w.+-]{1,64}+@[\w-]++(?:\.[\w-]++)+",
    r"\b[2-6]\d{3}(?:[ -]?\d){11,12}\b",
    r"(?<![\w)])\+\d(?:[ ()-]{0,2}\d){8,14}\b|(?:\(\d{3}\) ?|\b\d{3}[.-])\d{3}[.-]\d{4}\b",
)


def build_probes_from_logs(
    path: Path,
    *,
    limit: int,
    merge_distance: float,
    embedder: str,
    scrub: Callable[[str], str],
    progress: Progress | None = None,
    paths: RecordPaths = NO_PATHS,
) -> ConfigText:
    report_progress = progress or (lambda done, total: None)
    log = Log(path, paths, lambda read: report_progress(read, 2 * read))
    counts, examples, attachment_count = _count_kinds(log)
    clusters: list[Cluster] = []
    if counts:
        with open_embedder(embedder) as embed:
            kind_count = len(counts)
            clusters = cluster_prompts(
                counts, embed, merge_distance, lambda done: report_progress(kind_count + done, 2 * kind_count)
            )

    # Extra candidates replace those that are not valid probes.
    candidates = clusters[: 2 * limit + 10]
    calls = _find_calls(Log(path, paths), [examples[candidate.centre] for candidate in candidates])
    writer = _ProbeWriter(counts.total(), scrub)
    for candidate in candidates:
        if len(writer.items) < limit and (call := calls.get(examples[candidate.centre])):
            writer.add(call, candidate.request_count)

    notes = [*log.list_notes(), *writer.exclusion_notes]
    if attachment_count:
        notes.append(f"Left out {format_count(attachment_count, 'request')} with an image or a file.")
    if not writer.items:
        raise StillsaneError(
            " ".join([f"No request in {path} can be a probe.", *notes]), "Give a log of text requests."
        )
    coverage = writer.covered_count / counts.total()
    summary = (
        f"Found {format_count(len(clusters), 'kind')} of prompt in {format_count(counts.total(), 'request')},"
        f" and kept {len(writer.items):,}, covering {coverage:.0%} of the requests."
    )
    return ConfigText(
        "probes:\n" + "\n".join(writer.items.values()), [summary, *notes, PERSONAL_DATA_WARNING]
    )


def _count_kinds(log: Log) -> tuple[Counter[PromptKind], dict[PromptKind, bytes], int]:
    """Return the request count and first digest of each kind, and the count of requests with attachments."""
    counts: Counter[PromptKind] = Counter()
    examples: dict[PromptKind, bytes] = {}
    attachment_count = 0
    for call in log.iter_calls():
        request = call.request
        if request.other_parts:
            attachment_count += 1
            continue
        kind = PromptKind(request.app, build_prompt_key(request.question))
        counts[kind] += 1
        if kind not in examples:
            examples[kind] = request.digest
    return counts, examples, attachment_count


def _find_calls(log: Log, digests: Sequence[bytes]) -> dict[bytes, LoggedCall]:
    """Read the log a second time, because full requests are too large to retain during the first pass."""
    remaining, calls = set(digests), {}
    for call in log.iter_calls():
        if not call.request.other_parts and (digest := call.request.digest) in remaining:
            remaining.remove(digest)
            calls[digest] = call
        if not remaining:
            break
    return calls


class _ProbeWriter:
    def __init__(self, total: int, scrub: Callable[[str], str]) -> None:
        self._total, self._redact = total, scrub
        self._redact_personal_data = Redactor(_PERSONAL_DATA_PATTERNS).redact_text
        self._remaining_bytes = MAX_FILE_BYTES // 2
        self.items: dict[str, str] = {}
        self.exclusion_notes: list[str] = []
        self.covered_count = 0

    def add(self, call: LoggedCall, request_count: int) -> None:
        name = generate_probe_id(self._redact_personal_data(self._redact(call.request.question)), self.items)
        try:
            fields = {"id": name, **sanitize_strings(call.request.to_probe_fields(), self._redact)}
            # The system prompt and the tools are the app's own text, so they stay as they are.
            for key in fields.keys() & {"prompt", "turns"}:
                fields[key] = sanitize_strings(fields[key], self._redact_personal_data)
            check_sendable(Probe.model_validate(fields), [])
            checks = sanitize_strings(list(iter_suggested_checks(call.get_answer())), self._redact)
            comments = [f"{format_count(request_count, 'request')} ({request_count / self._total:.0%})"]
            if (
                blocker := find_replay_blocker(call, call.get_answer())
            ) and blocker is not ReplayBlocker.PREFILL:
                comments.append(f"{blocker} Complete this probe, or remove it.")
            item = format_probe_yaml(fields, comments, checks)
        except ValueError, RecursionError:
            self.exclusion_notes.append(
                f"Left out the request at {call.location}: its turns or tools are not valid."
            )
            return
        if (size := len(item.encode())) > self._remaining_bytes:
            self.exclusion_notes.append(
                f"Left out the request at {call.location}: it would make the config too large."
            )
            return
        self.items[name] = item
        self._remaining_bytes -= size
        self.covered_count += request_count
