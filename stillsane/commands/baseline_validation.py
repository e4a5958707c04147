"""Finds samples that would make every later check pass, such as job ids, envelopes and unmatched paths."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from stillsane.commands.unmatched_paths import (
    ProbeSamples,
    Validation,
    check_unmatched_paths,
    find_unmatched_paths,
    group_by_target,
)
from stillsane.config.project import ProbeTarget
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ReplyPaths
from stillsane.core.errors import CallError
from stillsane.core.names import find_closest_name
from stillsane.core.report import Problem
from stillsane.core.sample import Sample
from stillsane.targets.app import job_status
from stillsane.targets.app.trajectories import find_tool_error
from stillsane.targets.discovery import Discovery, discover_response

# A tool's name may contain spaces, but it is not a sentence, a list, or a call with arguments.
_NON_NAME_TEXT = re.compile(r"[\n,(]|[.!?]$|^.{100}")
# Two probes can legitimately have the same answer, such as a label.
_MIN_IDENTICAL_PROBES = 3
_MIN_REPEATED_CHARACTERS = 5
_MAX_QUOTE_CHARS = 200
_FIX_OVERRIDE = "If the answers are correct as they are, add `--accept-failing-checks`."


def validate_baselines(
    captures: Sequence[ProbeSamples], *, accept_failing_checks: bool = False
) -> list[Validation]:
    """Return one result for each item of `captures`."""
    by_target = group_by_target(captures)
    unmatched_paths = {name: find_unmatched_paths(group) for name, group in by_target.items()}
    constant_targets = {name for name, group in by_target.items() if _has_constant_answer(group)}
    validations = []
    for pair, samples in captures:
        results = list(_check_tool_spelling(pair.probe, samples))
        if isinstance(pair.target, ReplyPaths) and samples:
            results += [
                *_check_broken_turns(samples),
                *_check_job_acknowledgements(pair.target, samples),
                *_check_tool_names(pair.probe, samples),
                *check_unmatched_paths(pair, unmatched_paths[pair.target.name], accept_failing_checks),
                *_check_answer_format(pair, samples, accept_failing_checks),
                *_check_answer_text(samples, is_constant=pair.target.name in constant_targets),
            ]
        validations.append(
            Validation(
                next((result.error for result in results if result.error), None),
                [note for result in results for note in result.notes],
                [note for result in results for note in result.quoted_notes],
            )
        )
    return validations


def _has_constant_answer(captures: Sequence[ProbeSamples]) -> bool:
    prompts = {pair.probe.prompt for pair, samples in captures if samples}
    answers = (
        (sample.text, sample.tool_calls, sample.sources) for _, samples in captures for sample in samples
    )
    first = next(answers, None)
    return len(prompts) >= _MIN_IDENTICAL_PROBES and all(answer == first for answer in answers)


def _check_broken_turns(samples: Sequence[Sample]) -> Iterator[Validation]:
    turn_numbers = [sample.broken_turn for sample in samples if sample.broken_turn]
    if 2 * len(turn_numbers) > len(samples):
        problem = (
            f"{len(turn_numbers)} of {len(samples)} conversations ended at a broken response before "
            f"`prompt`, such as at turn {turn_numbers[0]} of `turns`."
        )
        fix = (
            "Fix the app or that turn. If such a response is normal, add its signal to the probe's `ignore`."
        )
        yield Validation(Problem(problem=problem, fix=fix))


def _check_job_acknowledgements(target: ReplyPaths, samples: Sequence[Sample]) -> Iterator[Validation]:
    texts = [sample.text for sample in samples]
    if any(sample.tool_calls for sample in samples):
        return
    if job_status.are_job_acknowledgements(texts):
        problem = "Each response contains only a new id, like a job acknowledgement."
    elif not target.response_path and all(map(job_status.is_acknowledgement, texts)):
        problem = "Each response says only that the request arrived, like a job acknowledgement."
    else:
        return
    fix = f"{job_status.FIX_POLL} If there is no job, set `response_path`."
    yield Validation(Problem(problem=f"{problem} There is no answer to compare.", fix=fix))


def _check_tool_names(probe: Probe, samples: Sequence[Sample]) -> Iterator[Validation]:
    """Any text at `tool_calls_path` is read as a name, and no check would match it."""
    checked = {name for check in probe.checks for _, name in check.list_named_tools()}
    names = (call.name for sample in samples for call in sample.tool_calls if call.name not in checked)
    if checked and (text := next(filter(_NON_NAME_TEXT.search, names), None)):
        problem = (
            "`tool_calls_path` finds text that is not a tool's name, so the checks on tools see nothing."
        )
        fix = "Point it at the calls, each with a `name`, or at a list of the names alone."
        yield Validation(Problem(problem=problem, fix=fix, quote=text[:_MAX_QUOTE_CHARS]))


def _check_tool_spelling(probe: Probe, samples: Sequence[Sample]) -> Iterator[Validation]:
    known = {tool.name for tool in probe.tools}
    known |= {call.name for sample in samples for call in sample.tool_calls}
    for key, name in (entry for check in probe.checks for entry in check.list_named_tools()):
        if name not in known and (closest := find_closest_name(name, known, cutoff=0.85)):
            note = f"`{key}` names `{name}`, which is not the tool `{closest}`. Check its spelling."
            yield Validation(notes=[note])


def _check_answer_format(pair: ProbeTarget, samples: Sequence[Sample], accept: bool) -> Iterator[Validation]:
    """Detect answers that are an envelope, the raw events of a stream, or one text sent twice."""
    text = max((sample.text for sample in samples), key=len)
    has_path = getattr(pair.target, "response_path", None)
    discovery = _discover_settings("" if has_path else text, pair.probe.prompt)
    settings = discovery.settings
    suggestion = ", ".join(
        f"`{key}: {settings[key]}`" for key in ("stream", "response_path") if key in settings
    )
    if "stream" in settings and discovery.has_answer_key and not accept:
        problem = "The answers are the raw events of a stream."
        fix = f"Set the target's `stream` and `response_path`. {_FIX_OVERRIDE}"
        yield Validation(Problem(problem=problem, fix=fix, quote=f"Try {suggestion}."))
    elif all(_is_repeated(sample.text) for sample in samples) and not accept:
        problem = "Every answer is the same text twice, so `response_path` probably matches two copies of it."
        fix = f"Select one with an index, or with a filter such as `[event=token].text`. {_FIX_OVERRIDE}"
        yield Validation(Problem(problem=problem, fix=fix, quote=text[:_MAX_QUOTE_CHARS]))
    elif "response_path" in settings:
        note = (
            "`response_path` is not set, so the whole JSON response is compared, with any ids in it. "
            "Set it to the path of the answer and recapture, or set it to `$` to keep the whole response."
        )
        yield Validation(notes=[note], quoted_notes=[f"The answer is probably at {suggestion}."])


def _discover_settings(text: str, prompt: str) -> Discovery:
    with suppress(CallError):
        return discover_response(200, {}, text.encode(), prompt)
    return Discovery({}, None)


def _is_repeated(text: str) -> bool:
    half = text[: len(text) // 2]
    return len(set(half)) >= _MIN_REPEATED_CHARACTERS and text == half * 2


def _check_answer_text(samples: Sequence[Sample], *, is_constant: bool) -> Iterator[Validation]:
    if all(find_tool_error({"content": sample.text}) for sample in samples):
        yield Validation(
            notes=["Every answer reads like an error message. If it is one, fix the app, and recapture."]
        )
    elif is_constant:
        note = (
            "Every prompt got the same answer. If that is unexpected, check that the app reads the prompt "
            "from the field that `body` puts it in, and that `response_path` leads to the answer."
        )
        yield Validation(notes=[note])
