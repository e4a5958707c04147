"""Reports an app's `*_path` settings that match nothing in any of its responses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from stillsane.config.project import ProbeTarget, has_tool_checks
from stillsane.core.report import Problem
from stillsane.core.sample import Sample

type ProbeSamples = tuple[ProbeTarget, Sequence[Sample]]

_TOOL_CALLS_KEY = "tool_calls_path"


@dataclass(frozen=True)
class Validation:
    # Set if the samples must not become a baseline.
    error: Problem | None = None
    notes: list[str] = field(default_factory=list)
    # Notes that contain text or keys from a response.
    quoted_notes: list[str] = field(default_factory=list)


def find_unseen_tool_calls(
    current: Sequence[ProbeSamples], baselines: Sequence[Sequence[Sample]]
) -> dict[tuple[str, str], Validation]:
    """Return an error or a note for each probe with tool checks whose `tool_calls_path` matched nothing."""
    unmatched_paths = {name: find_unmatched_paths(group) for name, group in group_by_target(current).items()}
    validations = {}
    for (pair, samples), baseline in zip(current, baselines, strict=True):
        shape = unmatched_paths[pair.target.name].get(_TOOL_CALLS_KEY)
        if samples and shape and has_tool_checks(pair.probe):
            problem = f"Its checks on tools saw nothing: {_format_unmatched_path(pair, _TOOL_CALLS_KEY)}"
            # Some apps omit the field when they call no tool, which their baseline shows.
            if any(sample.from_format_1 or _TOOL_CALLS_KEY in sample.unfound_paths for sample in baseline):
                validations[pair.key] = Validation(notes=[problem])
            else:
                fix = "Correct the path, or make the app return its tool calls."
                validations[pair.key] = Validation(Problem(problem=problem, fix=fix, quote=shape))
    return validations


def group_by_target(captures: Sequence[ProbeSamples]) -> dict[str, list[ProbeSamples]]:
    by_target = defaultdict(list)
    for pair, samples in captures:
        by_target[pair.target.name].append((pair, samples))
    return by_target


def find_unmatched_paths(captures: Sequence[ProbeSamples]) -> Mapping[str, str]:
    """Return the config keys whose path matched in no sample, each with a response's shape."""
    samples = [sample for _, probe_samples in captures for sample in probe_samples]
    return {
        key: f"The responses have the shape {last.reply_shape}." if last.reply_shape else ""
        for last in samples[-1:]
        for key in last.unfound_paths
        if all(key in sample.unfound_paths for sample in samples)
    }


def _format_unmatched_path(pair: ProbeTarget, key: str) -> str:
    if not (path := getattr(pair.target, key)):
        return f"`{key}` is not set, and no stream had a plain-text event."
    return f"`{key}: {path}` found nothing in any response."


def check_unmatched_paths(pair: ProbeTarget, shapes: Mapping[str, str], accept: bool) -> Iterator[Validation]:
    for key, shape in shapes.items():
        problem = _format_unmatched_path(pair, key)
        if key == "response_path":
            fix = "Correct the path, or find out why the app returns no answer."
        elif key == _TOOL_CALLS_KEY and has_tool_checks(pair.probe) and not accept:
            fix = (
                "Correct the path, or the checks on tools see nothing. If the app omits the field when no "
                "tool is called, also capture a probe that calls one, or add `--accept-failing-checks`."
            )
        else:
            yield Validation(notes=[problem], quoted_notes=[shape] if shape else [])
            continue
        yield Validation(Problem(problem=problem, fix=fix, quote=shape or None))
