"""Selects logged calls: a bounded uniform sample, pairs by prompt, and the calls that can be replayed."""

import hashlib
import heapq
import mmap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from stillsane.config.document import ConfigValueError
from stillsane.config.project import check_sendable
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ModelTarget, Target
from stillsane.core.json_values import to_text
from stillsane.core.sample import Sample
from stillsane.embedding.hashing import compute_hashed_vectors
from stillsane.logs.reader import Log, LoggedCall
from stillsane.logs.records import as_dict, get_first
from stillsane.logs.spans import LOSSY, TRUNCATED
from stillsane.redaction.secrets import Redactor

# Size of the hash table that counts repeated requests. A collision does not bias the sample.
_TABLE_SIZE = 1 << 24
# Lexical distances: identical except for numbers, ids and dates; and mostly the same words.
SAME_TEMPLATE_DISTANCE = 1e-4
SIMILAR_DISTANCE = 0.5

_SERVER_STATE_KEYS = ("previous_response_id", "previous_interaction_id", "cachedContent", "cached_content")
_TRUNCATION_MARKERS = ("litellm_truncated", "@@@langfuseMedia:")
FEWER_TOKENS_REASON = (
    "The request is incomplete: the same model counted fewer prompt tokens than the log has. Either the log "
    "omits tools or history, or a gateway or proxy drops them."
)
CREDENTIAL_REASON = "The request contains a credential, which must not be sent to another endpoint."
# Exceeds the token cost of a message's `name` or a split system prompt, and is below that of one tool.
MIN_MISSING_TOKENS = 12


@dataclass(frozen=True)
class CallSample[T]:
    # In random order, so that every prefix is also a uniform sample.
    drawn: list[T]
    total: int


def sample_calls[T](
    calls: Iterable[tuple[LoggedCall, Sample]], size: int, extract: Callable[[LoggedCall, Sample], T]
) -> CallSample[T]:
    """Sample by a hash of each request and its occurrence index, so two logs select the same requests.

    `extract` maps a selected call to the item that is stored.
    """
    heap: list[tuple[int, T]] = []
    total = 0
    # An anonymous mmap allocates only the pages that are written.
    with mmap.mmap(-1, 4 * _TABLE_SIZE) as table, memoryview(table).cast("I") as occurrences:
        for call, answer in calls:
            total += 1
            digest = call.request.digest
            index = int.from_bytes(digest) % _TABLE_SIZE
            occurrences[index] += 1
            priority = int.from_bytes(
                hashlib.blake2b(digest + occurrences[index].to_bytes(8), digest_size=16).digest()
            )
            if len(heap) < size:
                heapq.heappush(heap, (priority, extract(call, answer)))
            elif priority > heap[0][0]:
                heapq.heapreplace(heap, (priority, extract(call, answer)))
    return CallSample([item for _, item in sorted(heap, reverse=True)], total)


@dataclass(frozen=True)
class CallSummary:
    """An answer, with only the request fields that pairing needs."""

    digest: bytes
    system_key: str
    prompt_key: str
    answer: Sample


def pair_calls(
    before: Sequence[CallSummary], after: Sequence[CallSummary], max_distance: float
) -> list[tuple[CallSummary, CallSummary]]:
    """Pair each call at most once, in the order of `after`: identical requests first, then the nearest."""
    indexes_by_digest = defaultdict(list)
    for index in reversed(range(len(before))):
        indexes_by_digest[before[index].digest].append(index)
    partners = {
        index: indexes_by_digest[call.digest].pop()
        for index, call in enumerate(after)
        if indexes_by_digest[call.digest]
    }

    unpaired_before = sorted(index for indexes in indexes_by_digest.values() for index in indexes)
    unpaired_after = [index for index in range(len(after)) if index not in partners]
    if unpaired_before and unpaired_after:
        lexical_vectors = compute_hashed_vectors([before[index].prompt_key for index in unpaired_before])
        distances = (
            1
            - compute_hashed_vectors([after[index].prompt_key for index in unpaired_after])
            @ lexical_vectors.T
        )
        for row in np.argsort(distances.min(axis=1), kind="stable"):
            column = int(distances[row].argmin())
            if distances[row, column] <= max_distance:
                partners[unpaired_after[row]] = unpaired_before[column]
                distances[:, column] = np.inf
    return [(before[partners[index]], after[index]) for index in sorted(partners)]


class ReplayBlocker(StrEnum):
    ATTACHMENT = "An image or a file cannot be replayed."
    PREFILL = "A request that ends with an assistant prefill cannot be replayed."
    PROVIDER_TOOLS = "A tool that is not a function, such as one that the provider runs, cannot be replayed."
    HISTORY = "The request is incomplete: its history or prompt is kept on the provider's server."
    CONTENT = "The request is incomplete: part of its messages was not logged."
    SCHEMA = "The request is incomplete: it asked for JSON, and the format was not logged."
    TOOLS = "The request is incomplete: the tools that it offered were not logged."


# An app supplies its own tools and schema. These block a replay only to a model API.
MODEL_API_BLOCKERS = (ReplayBlocker.PROVIDER_TOOLS, ReplayBlocker.SCHEMA, ReplayBlocker.TOOLS)


def find_replay_blocker(call: LoggedCall, answer: Sample | None) -> ReplayBlocker | None:
    request, calls = call.request, answer.tool_calls if answer else ()
    kinds = request.other_parts
    if _uses_server_state(call):
        return ReplayBlocker.HISTORY
    if any(not _is_tool_part(kind) for kind in kinds):
        return ReplayBlocker.ATTACHMENT
    if (
        request.trailing_message
        and answer
        and request.trailing_message.text != answer.text
        and not call.is_transcript
    ):
        return ReplayBlocker.PREFILL
    if _is_content_missing(call):
        return ReplayBlocker.CONTENT
    if kinds or request.has_provider_tools or any(tool_call.server_side for tool_call in calls):
        return ReplayBlocker.PROVIDER_TOOLS
    if _has_missing_tools(call, answer):
        return ReplayBlocker.TOOLS
    return ReplayBlocker.SCHEMA if _is_format_missing(call) else None


def _is_tool_part(kind: str) -> bool:
    return "tool" in kind or "_call" in kind or kind.startswith("mcp_")


def _uses_server_state(call: LoggedCall) -> bool:
    settings = call.request.settings
    # A Responses API response echoes the server-side references of its request.
    response = as_dict(get_first(call.record, "response", "output"))
    holders = [settings, response] if response.get("object") == "response" else [settings]
    is_stored = any(holder.get("conversation") or "id" in as_dict(holder.get("prompt")) for holder in holders)
    return (
        any(get_first(holder, *_SERVER_STATE_KEYS) for holder in holders)
        or (is_stored and "input" in settings)
        or "item_reference" in call.request.other_parts
        or call.request.turns[0]["role"] == "tool"
    )


def _is_format_missing(call: LoggedCall) -> bool:
    # LangChain adds `parsed` to an answer that had a format, which Langfuse's handler does not record.
    extras = as_dict(as_dict(call.record.get("output")).get("additional_kwargs"))
    return call.request.is_schema_missing or ("parsed" in extras and not call.request.response_format)


def _is_content_missing(call: LoggedCall) -> bool:
    turns = call.request.turns
    texts = [call.request.system, *(turn["content"] for turn in turns)]
    return (
        TRUNCATED in call.record
        # OpenTelemetry's instrumentation for OpenAI drops every part of a message that has an image.
        or any(turn["role"] == "user" and not turn["content"] for turn in turns)
        or any(marker in text for text in texts for marker in _TRUNCATION_MARKERS)
    )


def _has_missing_tools(call: LoggedCall, answer: Sample | None) -> bool:
    """Return True if the call uses a tool that has no logged definition. Many logs omit them."""
    request = call.request
    calls = (
        [(tool_call.name, tool_call.arguments != "{}") for tool_call in answer.tool_calls] if answer else []
    )
    calls += [
        (tool_call["name"], "arguments" in tool_call)
        for turn in request.turns
        for tool_call in turn.get("tool_calls", ())
    ]
    if not request.tools:
        return bool(calls) or request.settings.get("tool_choice") not in (None, "", "none", "auto")
    schemaless_names = [tool["name"] for tool in request.tools if "parameters" not in tool]
    return any(has_arguments and name in schemaless_names for name, has_arguments in calls)


@dataclass(frozen=True)
class Replayable:
    probe: Probe
    answer: Sample
    has_finish_reason: bool
    is_lossy: bool

    def has_fewer_tokens(self, fresh: Sample, target: Target) -> bool:
        """Tracers silently omit parts of a request, but log the full request's prompt token count."""
        logged = self.answer
        is_same_model = logged.model_id is not None and logged.model_id in (fresh.model_id, target.model)
        if not (self.is_lossy and is_same_model and logged.prompt_tokens and fresh.prompt_tokens):
            return False
        return logged.prompt_tokens - fresh.prompt_tokens >= MIN_MISSING_TOKENS

    def may_have_forced_call(self, fresh_samples: Sequence[Sample], requests: Sequence[Replayable]) -> bool:
        """Return True if an unlogged `tool_choice` would explain why `fresh_samples` lack the tool call.

        The log does not record that a call was forced, but all similar `requests` then have a tool call too.
        """
        if not (self.is_lossy and self.probe.tools and self.answer.tool_calls) or self.probe.tool_choice:
            return False
        logged_calls = [
            request.answer.tool_calls
            for request in requests
            # An agent often forces only the first step, and not those after a tool result.
            if request.probe.tools == self.probe.tools
            and bool(request.probe.prompt) == bool(self.probe.prompt)
        ]
        fresh_names = {call.name for sample in fresh_samples for call in sample.tool_calls}
        return all(logged_calls) and fresh_names.isdisjoint(
            call.name for calls in logged_calls for call in calls
        )

    def normalize_finish(self, fresh: Sample) -> Sample:
        """Clear the finish reason of `fresh` if the log has none to compare it with."""
        if self.has_finish_reason:
            return fresh
        return replace(fresh, finish="complete", finish_reason=None)


def sample_replayable(
    log: Log, target: Target, size: int, redactor: Redactor
) -> tuple[CallSample[Replayable], Counter[str]]:
    """Sample distinct replayable requests, with FILE:LINE as probe id. Also count exclusions by reason."""
    excluded_counts: Counter[str] = Counter()

    def iter_sendable_calls() -> Iterator[tuple[LoggedCall, Sample]]:
        seen = set()
        for call, answer in log.iter_answered_calls():
            reason = _find_exclusion_reason(call, answer, target, redactor)
            if (key := hash((call.request.digest, reason))) in seen:
                continue
            seen.add(key)
            if reason:
                excluded_counts[reason] += 1
            else:
                yield call, answer

    def build_replayable(call: LoggedCall, answer: Sample) -> Replayable:
        return Replayable(
            call.request.as_probe(call.location), answer, call.has_finish_reason, LOSSY in call.record
        )

    return sample_calls(iter_sendable_calls(), size, build_replayable), excluded_counts


def _find_exclusion_reason(
    call: LoggedCall, answer: Sample, target: Target, redactor: Redactor
) -> str | None:
    blocker = find_replay_blocker(call, answer)
    if blocker and (isinstance(target, ModelTarget) or blocker not in MODEL_API_BLOCKERS):
        return blocker
    try:
        check_sendable(call.request.as_probe("logged"), [target])
    except ConfigValueError as error:
        return error.problem
    except ValueError, RecursionError:
        return "Its turns or tools are not valid."
    # A redacted request would get another answer, so it is excluded instead.
    texts = [call.request.system]
    for turn in call.request.turns:
        texts += [turn["content"], to_text(turn.get("tool_calls"))]
    has_credential = any(redactor.redact_text(text, patterns=()) != text for text in texts)
    return CREDENTIAL_REASON if has_credential else None
