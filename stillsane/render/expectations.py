"""Formats a baseline's expectations for review."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby

from stillsane.core.formatting import format_count
from stillsane.core.report import Answer, Expectation, ProbeResult
from stillsane.render.document import Block, Bullet, Fact, Section
from stillsane.render.escaping import to_single_line

# Without `verbose`, the listing fits this many probes into this many lines of this width.
MAX_PROBES, MAX_LINES, MAX_LINE_CHARS = 10, 30, 84
MAX_LINES_PER_PROBE = 8
MAX_ANSWER_CHARS = 2_000

# By signal, in descending priority: the verb that precedes the subject, and the noun used in counts.
_PHRASES = {
    "answer_distribution": ("Answers", "fixed answer"),
    "prose_statements": ("States", "statement"),
    "tool_names": ("Makes", "tool call"),
    "tool_order": ("Calls", "call order"),
    "tool_count": ("Makes", "call count"),
    "tool_arguments": ("Passes", "argument value"),
    "json_values": ("Has", "JSON value"),
    "json_items": ("Has", "list item"),
    "key_words": ("Says", "number"),
    "prose_numbers": ("Gives", "number"),
    "sources": ("Retrieves", "source"),
    "cited_links": ("Cites", "link"),
    "vector_angle": ("Has", "embedding size"),
    "json_shape": ("Has", "JSON type"),
    "tool_argument_shape": ("Passes", "argument type"),
    "answer_layout": ("Has", "layout"),
    "words": ("Mentions", "term"),
}
# Subjects that hold for most answers of any app, and are not listed.
_TRIVIAL_SUBJECTS = ("no JSON", "no sources")


def select_expectations(expectations: Iterable[Expectation]) -> list[Expectation]:
    """Return the non-trivial expectations whose signal is in `_PHRASES`, in the order of `_PHRASES`."""
    selected = [
        item for item in expectations if item.signal in _PHRASES and item.subject not in _TRIVIAL_SUBJECTS
    ]
    # A fixed answer implies its own words and layout.
    if fixed_answers := [item for item in selected if item.signal == "answer_distribution"]:
        selected = fixed_answers + [item for item in selected if item.signal.startswith(("tool_", "sources"))]
    order = list(_PHRASES)
    return sorted(selected, key=lambda item: order.index(item.signal))


def build_expectations_section(results: Sequence[ProbeResult], *, verbose: bool) -> Section:
    """Unless `verbose`, limit the section to `MAX_PROBES` and `MAX_LINES`, and count the omitted items."""
    shown_results = results if verbose else results[:MAX_PROBES]
    has_one_target = len({result.target for result in results}) == 1
    blocks: list[Block] = []
    for result in shown_results:
        name = result.probe if has_one_target else f"{result.probe} on {result.target}"
        # Each probe also has a line for its name and one for its answer.
        max_lines = None if verbose else min(MAX_LINES // len(shown_results) - 2, MAX_LINES_PER_PROBE)
        lines = format_expectations(result.expectations, max_lines)
        facts = [Fact("" if index else "expects", line) for index, line in enumerate(lines)]
        if result.typical_answer:
            max_chars = (
                MAX_ANSWER_CHARS if verbose else MAX_LINE_CHARS * (3 if len(shown_results) <= 3 else 1) - 10
            )
            facts.append(Fact("typical", to_single_line(_format_answer(result.typical_answer), max_chars)))
        question = f': "{to_single_line(result.question, MAX_LINE_CHARS - 20)}"' if result.question else ""
        blocks.append(Bullet(name + question, quotes=facts))
    if not verbose:
        omitted_count = len(results) - len(shown_results)
        omitted = f"{format_count(omitted_count, 'more probe')} not shown. " if omitted_count else ""
        blocks.append(Fact("In full", f"{omitted}`stillsane bands -v` lists every expectation."))
    return Section(None, "What the baseline expects", blocks)


def format_expectations(expectations: Sequence[Expectation], max_lines: int | None) -> list[str]:
    """Return a line for each expectation or, if they exceed `max_lines`, as many as fit and a count."""
    if not expectations:
        return ["No fixed content: only defects, checks and wording are compared."]
    if any(item.subject is None for item in expectations):
        counts = Counter(_PHRASES[item.signal][1] for item in expectations)
        return [", ".join(format_count(count, noun) for noun, count in counts.items())]
    lines: list[list[str]] = []
    for verb, group in groupby(expectations, lambda item: _PHRASES[item.signal][0]):
        lines.append([verb])
        for subject in (to_single_line(item.subject or "") for item in group):
            if len(lines[-1]) > 1 and len(", ".join([*lines[-1], subject])) > MAX_LINE_CHARS - 12:
                lines.append([verb])
            lines[-1].append(subject)
    texts = [f"{verb} {', '.join(subjects)}" for verb, *subjects in lines]
    if max_lines is None:
        return texts
    shown_count = list(accumulate(len(line) - 1 for line in lines))[:max_lines][-1]
    suffix = f" (+{len(expectations) - shown_count:,} more)" * (shown_count < len(expectations))
    *first, last = texts[:max_lines]
    return [
        *(to_single_line(text, MAX_LINE_CHARS) for text in first),
        to_single_line(last, MAX_LINE_CHARS - len(suffix)) + suffix,
    ]


def _format_answer(answer: Answer) -> str:
    return " ".join([*answer.tool_calls, answer.text]).strip() or "(empty)"
