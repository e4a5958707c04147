"""JUnit XML: a test suite for each target, and a test case for each probe."""

from dataclasses import replace
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from stillsane.core.errors import EXIT_DRIFT
from stillsane.core.findings import exclude_muted, list_findings
from stillsane.core.report import ProbeResult, Report, SuiteFinding
from stillsane.render.content import build_document
from stillsane.render.escaping import to_printable, to_single_line
from stillsane.render.terminal import render_document

_COUNTED_TAGS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
_MAX_MESSAGE_CHARS = 300


def render(report: Report) -> str:
    root = Element("testsuites", name="stillsane")
    suites: dict[str, Element] = {}

    def add_case(target: str, name: str) -> Element:
        if target not in suites:
            title = to_printable(f"{target} ({report.label})" if report.label else target)
            suites[target] = SubElement(root, "testsuite", name=title)
            if report.started_at:
                suites[target].set("timestamp", f"{report.started_at:%Y-%m-%dT%H:%M:%S}")
        return SubElement(suites[target], "testcase", classname=suites[target].attrib["name"], name=name)

    if error := report.error:
        error_element = SubElement(
            add_case("stillsane", "(run)"), "error", message=_format_message(error.problem)
        )
        error_element.text = _escape_text(f"{error.problem}\n{error.fix}")
    unmuted_ids = set(map(id, list_findings(exclude_muted(report))))
    for finding in list_findings(report):
        case = add_case(finding.target, to_printable(getattr(finding, "probe", "(across probes)")))
        if id(finding) not in unmuted_ids:
            until = getattr(finding, "muted_until", None)
            SubElement(case, "skipped", message=f"Muted until {until}." if until else "Its probes are muted.")
        elif tag := _get_failure_tag(finding, report):
            failure = SubElement(
                case, tag, type=finding.level.upper(), message=_format_message(_summarize_finding(finding))
            )
            failure.text = _render_details(finding, report)
            continue
        if finding.level != "pass" or finding.moved:
            SubElement(case, "system-out").text = _render_details(finding, report)

    for suite in (*suites.values(), root):
        suite.attrib |= {name: str(len(list(suite.iter(tag)))) for name, tag in _COUNTED_TAGS.items()}
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _get_failure_tag(finding: ProbeResult | SuiteFinding, report: Report) -> str | None:
    """JUnit has no warning level, so WARN is a failure only if warnings set the exit code."""
    if finding.level == "warn" and report.level != "drift" and report.exit_code == EXIT_DRIFT:
        return "failure"
    return {"drift": "failure", "error": "error"}.get(finding.level)


def _summarize_finding(finding: ProbeResult | SuiteFinding) -> str:
    error = getattr(finding, "error", None)
    causes = [
        *(change.detail for change in finding.moved if change.level == finding.level),
        *([error.problem] if error else []),
        *(change.detail for change in finding.moved),
        *getattr(finding, "notes", ()),
    ]
    return next(iter(causes), finding.level)


def _render_details(finding: ProbeResult | SuiteFinding, report: Report) -> str:
    """Return the terminal output for `finding` only."""
    fields = {"probes": [], "suite": [], "probes" if isinstance(finding, ProbeResult) else "suite": [finding]}
    document = build_document(report.model_copy(update=fields))
    text = render_document(replace(document, level=None, title="", notes=(), footer="", next_steps=()))
    return _escape_text(text.strip())


def _format_message(text: str) -> str:
    return _escape_text(to_single_line(text, _MAX_MESSAGE_CHARS))


def _escape_text(text: str) -> str:
    # Jenkins and GitLab read `[[ATTACHMENT|path]]` in a test's output as a directive to publish that file.
    return to_printable(text).replace("[[ATTACHMENT|", "[[ATTACHMENT |")
