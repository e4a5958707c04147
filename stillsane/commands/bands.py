"""`bands`: what each probe expects, and what it can and cannot detect. Calls no endpoint and needs no key."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from pydantic import BaseModel

from stillsane.config.project import Project
from stillsane.config.secrets import Secrets
from stillsane.core.formatting import format_count, format_list
from stillsane.core.report import SCHEMA_VERSION, Band, Expectation, Problem
from stillsane.detection.engine import list_texts_to_embed
from stillsane.detection.sensitivity import MinDetectableEffect, assess_sensitivity
from stillsane.embedding.embedder import open_embedder
from stillsane.render.document import Block, Document, Fact, Section, Table
from stillsane.render.expectations import (
    MAX_LINES_PER_PROBE,
    MAX_PROBES,
    format_expectations,
    select_expectations,
)
from stillsane.render.sentences import format_band
from stillsane.stats.distances import Embed
from stillsane.store.baseline_lookup import BaselineLookup, look_up_baselines
from stillsane.verification.plan import describe_references

_MAX_DETAILED_PROBES = 3
_MAX_GROUPS = 4


class ProbeBands(BaseModel):
    probe: str
    target: str
    stale: bool
    baseline_version: int | None = None
    bands: dict[str, Band] = {}
    reach: MinDetectableEffect | None = None
    reach_if_doubled: MinDetectableEffect | None = None
    expectations: list[Expectation] = []
    problems: list[Problem] = []
    blind_spots: list[str] = []


class SuiteBands(BaseModel):
    schema_version: int = SCHEMA_VERSION
    level: Literal["pass", "warn"]
    probes: list[ProbeBands]
    # On the calls that verify each model.
    notes: list[str] = []


def read_bands(
    project: Project, secrets: Secrets, probes: Sequence[str], targets: Sequence[str]
) -> SuiteBands:
    lookups = look_up_baselines(project, secrets, project.select_pairs(probes, targets))
    with open_embedder(project.config.embedder) as embedder:
        for lookup in lookups:
            if lookup.baseline and embedder.for_detection:
                embedder.prefetch(list_texts_to_embed(lookup.pair.probe, lookup.baseline.samples), keep=True)
        # Alpha is allocated over the whole suite, whichever probes are selected.
        suite_size = len(project.select_pairs())
        results = [
            _build_probe_bands(project, lookup, suite_size, embedder.for_detection) for lookup in lookups
        ]
    level: Literal["pass", "warn"] = "warn" if any(result.problems for result in results) else "pass"
    return SuiteBands(level=level, probes=results, notes=describe_references(project, targets))


def describe_bands(suite: SuiteBands, *, verbose: bool) -> Document:
    """Unless `verbose`, probes are grouped by what they have in common, so that any suite fits a screen."""
    faulty = [result for result in suite.probes if result.problems]
    total = format_count(len(suite.probes), "probe")
    title = f"{len(faulty):,} of {total} will miss or misreport" if faulty else f"{total} can reach DRIFT"
    notes = ["A smaller change can still be caught over several runs or across probes."]
    if verbose or len(suite.probes) <= _MAX_DETAILED_PROBES:
        sections = [
            Section(
                "warn" if result.problems else None,
                f"{result.probe} on {result.target}",
                list(_describe_probe(result, verbose)),
            )
            for result in sorted(suite.probes, key=lambda result: not result.problems)
        ]
        notes.append("A band is where the baseline's answers fall. With (floor), they showed no spread.")
    else:
        sections = [section for section in _summarize_probes(suite.probes) if section.blocks]
        notes.append("`--probe ID` or `-v` shows each probe's expectations and bands.")
    fixes = list(dict.fromkeys(problem.fix for result in faulty for problem in result.problems))
    return Document(
        "warn" if faulty else None,
        title if suite.probes else "There are no probes, so only the model is watched",
        sections,
        notes=[*suite.notes, *(notes if suite.probes else ())],
        next_steps=fixes if verbose else fixes[:_MAX_GROUPS],
    )


def _build_probe_bands(
    project: Project, lookup: BaselineLookup, suite_size: int, embed: Embed | None
) -> ProbeBands:
    probe, target = lookup.pair.key
    result = ProbeBands(probe=probe, target=target, stale=bool(lookup.edits))
    result.problems += [lookup.error] if lookup.error else []
    if baseline := lookup.baseline:
        sensitivity = assess_sensitivity(
            lookup.pair.probe, baseline.samples, suite_size, project.config.thresholds, embed
        )
        result.baseline_version = baseline.version
        result.bands = {reading.signal: reading.band for reading in sensitivity.readings}
        result.reach, result.reach_if_doubled = sensitivity.min_effect, sensitivity.min_effect_if_doubled
        result.problems += sensitivity.problems
        result.blind_spots = sensitivity.coverage_gaps
        result.expectations = select_expectations(sensitivity.expectations)
    return result


def _summarize_probes(results: Sequence[ProbeBands]) -> Iterator[Section]:
    has_one_target = len({result.target for result in results}) == 1

    def format_name(result: ProbeBands) -> str:
        return result.probe if has_one_target else f"{result.probe} on {result.target}"

    def group_facts(list_facts: Callable[[ProbeBands], Iterable[str]]) -> list[Block]:
        names_by_fact = defaultdict(list)
        # The least sensitive come first, since the list is truncated.
        for result in sorted(results, key=lambda item: -((item.reach and item.reach.smallest_change) or 0)):
            for fact in list_facts(result):
                names_by_fact[fact].append(format_name(result))
        facts = [
            Fact(f"All {len(results):,}", fact)
            if len(names) == len(results)
            else Fact(format_count(len(names), "probe"), f"{fact} ({format_list(names, limit=2)})")
            for fact, names in names_by_fact.items()
        ]
        return _truncate_facts(facts, _MAX_GROUPS)

    def describe_min_effect(result: ProbeBands) -> Iterator[str]:
        if result.reach and result.reach.smallest_change:
            doubled = result.reach_if_doubled and result.reach_if_doubled.smallest_change
            suffix = f", or {doubled:.0%} with twice the samples" if doubled else ""
            yield f"something new in {result.reach.smallest_change:.0%} of answers{suffix}"

    expectations = [
        Fact(format_name(result), format_expectations(result.expectations, 1)[0])
        for result in results
        if result.baseline_version
    ]
    yield Section("warn", "Problems", group_facts(lambda result: (item.problem for item in result.problems)))
    yield Section(None, "Expects", _truncate_facts(expectations, MAX_PROBES))
    yield Section(None, "One run catches", group_facts(describe_min_effect))
    yield Section(None, "Cannot see", group_facts(lambda result: result.blind_spots))


def _truncate_facts(facts: Sequence[Fact], limit: int) -> list[Block]:
    return [*facts[:limit], *[Fact("", f"and {len(facts) - limit:,} more")] * (len(facts) > limit)]


def _describe_probe(result: ProbeBands, verbose: bool) -> Iterator[Block]:
    yield from (Fact("Problem", problem.problem) for problem in result.problems)
    if result.baseline_version:
        lines = format_expectations(result.expectations, None if verbose else MAX_LINES_PER_PROBE)
        yield Fact("Expects", "\n".join(lines))
    if (effect := result.reach) and effect.smallest_change:
        sizes = f"{effect.baseline_samples} baseline answers, up to {effect.last_look} new"
        yield Fact("Catches", f"something new in {effect.smallest_change:.0%} of answers or more ({sizes})")
    doubled = result.reach_if_doubled
    if doubled and doubled.smallest_change and doubled.smallest_change != (effect and effect.smallest_change):
        settings = (
            f"`baseline_samples: {doubled.baseline_samples}` and `max_check_samples: {doubled.last_look}`"
        )
        yield Fact("With more", f"{doubled.smallest_change:.0%}, with {settings}")
    yield from (Fact("Cannot see", gap) for gap in result.blind_spots)
    rows = [[signal, format_band(band)] for signal, band in result.bands.items()]
    if rows:
        yield Table(["signal", "band"], rows) if verbose else Fact("Bands", "; ".join(map(" ".join, rows)))
