"""The entry points of detection: with live samples drawn in stages, or with stored samples."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from stillsane.config.schema.config import Thresholds
from stillsane.config.schema.probe import Probe
from stillsane.core.sample import Sample
from stillsane.detection.levels import LevelAssigner
from stillsane.detection.probe_run import CacheVectors, ProbeRun
from stillsane.detection.results import DetectionInput, DetectionResult
from stillsane.detection.schedule import TargetRun
from stillsane.detection.stages import AlphaAllocation, plan_stage_sizes
from stillsane.detection.table_store import TableStore
from stillsane.signals.parsing import AnswerParser
from stillsane.signals.registry import build_parse_options
from stillsane.signals.text import list_embedded_texts
from stillsane.stats.distances import Embed

# Maps input indexes and requested counts to samples. Returning fewer ends that input's sampling.
type FetchSamples = Callable[[Mapping[int, int]], Mapping[int, Sequence[Sample]]]


def detect_drift(
    inputs: Sequence[DetectionInput],
    fetch_samples: FetchSamples,
    thresholds: Thresholds,
    embed: Embed | None,
    *,
    is_same_model: bool = True,
    store: TableStore | None = None,
    cache_vectors: CacheVectors | None = None,
) -> DetectionResult:
    """Without `is_same_model`, another identity is expected and is no finding."""
    store = store or TableStore()
    runs = [
        ProbeRun(
            item,
            plan_stage_sizes(item.probe, len(item.baseline), len(inputs), thresholds),
            thresholds,
            embed,
            store,
            cache_vectors,
        )
        for item in inputs
    ]
    return _run_stages(runs, fetch_samples, thresholds, is_same_model, False)


def compare_samples(
    inputs: Sequence[DetectionInput],
    current: Sequence[Sequence[Sample]],
    thresholds: Thresholds,
    embed: Embed | None,
    *,
    is_same_model: bool = True,
    reports_exact_splits: bool = False,
) -> DetectionResult:
    store = TableStore()
    runs = [
        ProbeRun(item, (len(samples),), thresholds, embed, store)
        for item, samples in zip(inputs, current, strict=True)
    ]
    for run in runs:
        # No later run can confirm a slow one.
        run.state.was_slow = True
    return _run_stages(
        runs,
        lambda counts: {index: current[index] for index in counts},
        thresholds,
        is_same_model,
        reports_exact_splits,
    )


def list_texts_to_embed(probe: Probe, samples: Sequence[Sample]) -> list[str]:
    options = build_parse_options(probe.strategy, probe.ignore, probe.ignore_patterns)
    return list_embedded_texts(map(AnswerParser(options).parse, samples), options)


def _run_stages(
    runs: Sequence[ProbeRun],
    fetch_samples: FetchSamples,
    thresholds: Thresholds,
    is_same_model: bool,
    reports_exact_splits: bool,
) -> DetectionResult:
    alphas = AlphaAllocation(thresholds, max(len(runs), 1))
    runs_by_target: dict[str, list[ProbeRun]] = defaultdict(list)
    for run in runs:
        runs_by_target[run.subject.target.name].append(run)
    targets = [TargetRun(members, alphas, is_same_model=is_same_model) for members in runs_by_target.values()]
    while counts := {index: run.requested_count for index, run in enumerate(runs) if run.requested_count}:
        samples = fetch_samples(counts)
        for index in counts:
            runs[index].add_samples(samples.get(index, ()))
        for target in targets:
            target.plan_next_stage()
    return LevelAssigner(targets, alphas, reports_exact_splits=reports_exact_splits).assign_levels(runs)
