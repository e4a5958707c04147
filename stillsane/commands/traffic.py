"""Two windows of logged traffic, compared offline."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from math import sqrt
from pathlib import Path

from stillsane.commands.costs import build_cost_column, prepare_logged_sample
from stillsane.config.schema.config import Thresholds
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ModelTarget
from stillsane.core.errors import StillsaneError
from stillsane.core.formatting import format_count
from stillsane.core.policy import PolicyContext, finish_report
from stillsane.core.process import release_free_memory
from stillsane.core.progress import Progress
from stillsane.core.report import Answer, ProbeResult, Report, select_worst_level
from stillsane.core.sample import Sample
from stillsane.detection.engine import compare_samples, list_texts_to_embed
from stillsane.detection.results import DetectionInput
from stillsane.embedding.embedder import Embedder
from stillsane.logs.reader import Log, LoggedCall
from stillsane.logs.records import NO_PATHS, RecordPaths
from stillsane.logs.replayability import (
    SAME_TEMPLATE_DISTANCE,
    SIMILAR_DISTANCE,
    CallSample,
    CallSummary,
    pair_calls,
    sample_calls,
)
from stillsane.logs.requests import build_prompt_key
from stillsane.render.findings import Results, build_results, to_answer
from stillsane.stats.distances import Embed

MIN_ANSWERS = 10
# More calls are drawn than are compared, to find enough that the windows share.
OVERSAMPLING_FACTOR = 4
# The pairs represent all traffic if this fraction of the smaller window is paired.
MIN_PAIRED_FRACTION = 0.8
USAGE_SIGNALS = ["cost", "latency"]
# The standard error of a median, as a multiple of that of a mean.
MEDIAN_ERROR = 1.25


@dataclass(frozen=True)
class TrafficOptions:
    before: Path
    after: Path
    limit: int
    thresholds: Thresholds
    redact: Callable[[str], str] = str
    fail_on: Collection[str] = ()
    fail_on_warn: bool = False
    paths: RecordPaths = NO_PATHS


@dataclass(frozen=True)
class _Selection:
    """The calls whose answers are compared."""

    before: Sequence[CallSummary]
    after: Sequence[CallSummary]
    is_paired: bool


def run_traffic(options: TrafficOptions, embedder: Embedder, progress: Progress | None = None) -> Report:
    def on_read(count: int) -> None:
        if progress:
            progress(count, count + options.limit)

    logs = [Log(path, options.paths, on_read) for path in (options.before, options.after)]
    before, after = (_sample_window(log, options) for log in logs)
    unpaired = _Selection(before.drawn[: options.limit], after.drawn[: options.limit], is_paired=False)
    mix_changed = _has_prompt_drift(unpaired, options.thresholds)
    selection = _select_pairs(before.drawn, after.drawn, options, mix_changed=mix_changed) or unpaired

    baseline, current = (
        [prepare_logged_sample(call.answer, options.redact) for call in side]
        for side in (selection.before, selection.after)
    )
    probe = Probe(id="traffic", ignore=USAGE_SIGNALS)
    if embedder.for_detection:
        # The model and the tests each need over 100 MB, so the model is unloaded first.
        release_free_memory()
        embedder.prefetch(list_texts_to_embed(probe, baseline + current))
        embedder.unload_model()
        release_free_memory()
    verdicts = _compare_windows(probe, baseline, current, options.thresholds, embedder.for_detection)
    result = _merge_usage_findings(verdicts.probes[0], baseline, current, options.thresholds)
    result = result.model_copy(
        update={
            "target": f"{options.before.name} to {options.after.name}",
            "before": _find_paired_answer(result, baseline, current)
            if selection.is_paired
            else result.before,
        }
    )
    return finish_report(
        [result],
        context=PolicyContext(has_other_prompts=mix_changed and not selection.is_paired),
        command="traffic",
        fail_on=options.fail_on,
        fail_on_warn=options.fail_on_warn,
        sides=[build_cost_column("before", [baseline]), build_cost_column("after", [current])],
        notes=[
            *([_describe_prompt_mix(selection, result)] if mix_changed else []),
            *_describe_system_prompts(selection),
            f"Compared {len(baseline):,} of {before.total:,} answers before "
            f"with {len(current):,} of {after.total:,} "
            f"after{', paired by prompt' * selection.is_paired}.",
            *(note for log in logs for note in log.list_notes()),
            *verdicts.notes,
        ],
    )


def _sample_window(log: Log, options: TrafficOptions) -> CallSample[CallSummary]:
    def summarize_call(call: LoggedCall, answer: Sample) -> CallSummary:
        request = call.request
        return CallSummary(
            request.digest, build_prompt_key(request.system), build_prompt_key(request.question), answer
        )

    window = sample_calls(log.iter_answered_calls(), options.limit * OVERSAMPLING_FACTOR, summarize_call)
    if window.total < MIN_ANSWERS:
        raise StillsaneError(
            " ".join([f"{log.path} holds only {format_count(window.total, 'answer')}.", *log.list_notes()]),
            f"Give a log with at least {MIN_ANSWERS}.",
        )
    return window


def _select_pairs(
    before: Sequence[CallSummary], after: Sequence[CallSummary], options: TrafficOptions, *, mix_changed: bool
) -> _Selection | None:
    """None where the windows can be compared whole, or must be because they share too little."""

    def build_selection(pairs: list[tuple[CallSummary, CallSummary]]) -> _Selection | None:
        if len(pairs) < MIN_ANSWERS:
            return None
        baseline, current = zip(*pairs[: options.limit], strict=True)
        return _Selection(baseline, current, is_paired=True)

    same = pair_calls(before, after, SAME_TEMPLATE_DISTANCE)
    if len(same) >= MIN_PAIRED_FRACTION * min(len(before), len(after)):
        return build_selection(same)
    if not mix_changed:
        return None
    similar = build_selection(pair_calls(before, after, SIMILAR_DISTANCE))
    return (
        similar if similar and not _has_prompt_drift(similar, options.thresholds) else build_selection(same)
    )


def _has_prompt_drift(selection: _Selection, thresholds: Thresholds) -> bool:
    """Apply the test for changed answers to the prompts."""
    baseline, current = (
        [Sample(text=call.prompt_key) for call in side] for side in (selection.before, selection.after)
    )
    return (
        _compare_windows(Probe(id="prompts"), baseline, current, thresholds, None).probes[0].level != "pass"
    )


def _compare_windows(
    probe: Probe, before: list[Sample], after: list[Sample], thresholds: Thresholds, embed: Embed | None
) -> Results:
    subject = DetectionInput(
        probe, ModelTarget.model_construct(name="The log"), before, has_many_prompts=True
    )
    return build_results(compare_samples([subject], [after], thresholds, embed))


def _merge_usage_findings(
    result: ProbeResult, baseline: Sequence[Sample], current: Sequence[Sample], thresholds: Thresholds
) -> ProbeResult:
    """Test cost and latency against the band of the median. That of single calls would hide a doubling."""
    scale = MEDIAN_ERROR * sqrt(1 / len(baseline) + 1 / len(current))
    narrowed = thresholds.model_copy(
        update={"warn_k": thresholds.warn_k * scale, "drift_k": thresholds.drift_k * scale}
    )
    before, after = (
        [
            Sample(
                text="same",
                cost_usd=sample.cost_usd,
                cost_estimated=sample.cost_estimated,
                latency_s=sample.latency_s,
            )
            for sample in side
        ]
        for side in (baseline, current)
    )
    [usage] = _compare_windows(Probe(id="spend"), before, after, narrowed, None).probes
    changes = [change.model_copy(update={"z": change.z and change.z / scale}) for change in usage.moved]
    readings = [
        item.model_copy(update={"z": item.z / scale})
        for item in usage.readings
        if item.signal in USAGE_SIGNALS
    ]
    level = select_worst_level([result.level, usage.level])
    return result.model_copy(
        update={"moved": result.moved + changes, "readings": result.readings + readings, "level": level}
    )


def _find_paired_answer(
    result: ProbeResult, baseline: Sequence[Sample], current: Sequence[Sample]
) -> Answer | None:
    """Return the earlier answer to the prompt that `result.now` answers."""
    example = result.now and result.now.model_copy(update={"marked": None})
    partners = (
        to_answer(first)
        for first, second in zip(baseline, current, strict=True)
        if to_answer(second) == example
    )
    return next((answer for answer in partners if answer != example), result.before)


def _describe_prompt_mix(selection: _Selection, result: ProbeResult) -> str:
    if not selection.is_paired:
        return (
            "The mix of prompts changed, and the windows share too few to compare like with like, so other "
            "answers are no proof of drift. `stillsane replay` puts the old prompts to today's model."
        )
    if result.level == "pass":
        return "The mix of prompts changed, and not the answers: like prompts are answered as they were."
    return "The mix of prompts changed too. It does not explain this: only like prompts were compared."


def _describe_system_prompts(selection: _Selection) -> list[str]:
    known = {call.system_key for call in selection.before}
    was_steady = len(known) <= len(selection.before) / 2
    edited = sum(call.system_key not in known for call in selection.after)
    if not was_steady or edited <= len(selection.after) / 2:
        return []
    return [f"The system prompt is new in {edited:,} of the {len(selection.after):,} later requests."]
