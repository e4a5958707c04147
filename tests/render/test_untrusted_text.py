"""Text from a model, a server or a config is escaped in every format."""

import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from stillsane.core.report import Answer, CostColumn, Edit, Expectation, Origin, Problem, SuiteFinding
from stillsane.render.escaping import to_printable, to_single_line
from stillsane.render.html import render_html
from stillsane.render.json import render_json
from stillsane.render.markdown import escape, render_markdown
from stillsane.render.svg import render_svg
from stillsane.render.terminal import render_terminal
from stillsane.render.timeline import LevelInterval, Timeline, TimelineEvent, TimelineRow
from tests.render.examples import (
    MONDAY,
    TUESDAY,
    build_change,
    build_drifted_result,
    build_report,
    build_result,
)

HOSTILE = [
    "\x1b[2J\x1b]0;title\x07\x9b31m",
    "over\rwritten\x00",
    "\u202eevil\u2066\u2028",
    "\n::error::boom\n  ::stop-commands::x",
    "a ##[error]boom #\u200d#[error]",
    "@everyone @org/team me@example.com <!channel>",
    "fixes #1 and GH-2 :tada:",
    "\n```\n# Heading\n~~~\n",
    "</details></pre></style></title><script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "![pixel](https://example.com/p.png) [link](https://example.com) www.example.com",
    "<!-- stillsane:incident -->",
    "`<!-- stillsane -->` `a|b`",
    "| a | b |\n|---|---|",
    "1. *one* _two_ ~~three~~ $x$ &amp; \\",
]
FRAGMENTS = [*HOSTILE, *"`*_[]()<>!#:|\\&-+=~.@ \n\ta1", "::", "##", "www.", "http://", "日本"]
hostile_text = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
markdown = MarkdownIt("commonmark").enable(["table", "strikethrough"])
# The number of these tags depends on the text and its diff, so structure comparisons exclude them.
EMPHASIS = {"code", "ins", "del", "i"}
CHANGE_LINES = ("headline", "evidence", "before", "now", "advice")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.structure, self.text, self.linkable = [], "", ""
        self.in_code = False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.in_code |= tag in ("pre", "code", "a")
        if tag not in EMPHASIS or attributes:
            self.structure.append((tag, [name for name, _ in attributes]))

    def handle_endtag(self, tag):
        self.in_code &= tag not in ("pre", "code", "a")

    def handle_comment(self, comment):
        self.structure.append(("comment", comment))

    def handle_data(self, text):
        self.text += text
        self.linkable += " " if self.in_code else text


def build_hostile_report(text):
    words = f"{text}x"
    before = Answer(text="before", tool_calls=["f()"], sources=["a"])
    now = Answer(text=words, tool_calls=[words], sources=[words])
    finding = {
        "moved": [build_change(words, words), build_change(**dict.fromkeys(CHANGE_LINES, words))],
        "before": before,
        "now": now,
        "origin": Origin(
            since=TUESDAY, since_run_id=words, evidence=[words], compare_url=f"https://x/{words}"
        ),
    }
    return build_report(
        build_drifted_result(words, target=words, judge=words, notes=[words], **finding),
        build_drifted_result(
            "quoted",
            question=words,
            before=Answer(text="before", marked=[]),
            now=Answer(text=f"a {words}", marked=[words]),
            expectations=[Expectation(signal="words", subject=words)],
            typical_answer=now,
        ),
        build_result("edited", "warn", edits=[Edit(field=words, before="before", now=words)]),
        build_result("failed", "error", error=Problem(problem=words, fix=words, quote=words)),
        suite=[SuiteFinding(target=words, level="drift", probes=[words], **finding)],
        sides=[CostColumn(name=words, samples=1, model_ids=[words]), CostColumn(name="b", samples=1)],
        notes=[words],
        label=words,
    )


def build_timeline(text):
    events = [TimelineEvent(kind="identity", at=TUESDAY, detail=text)]
    intervals = [LevelInterval(level="pass", first=MONDAY, last=TUESDAY, runs=2)]
    rows = [TimelineRow(probe=text, target=text, intervals=intervals, events=events)]
    return Timeline(label=f"x{text}", runs=2, first=MONDAY, last=TUESDAY, rows=rows, commits=events)


def assert_inert_in_a_log(output):
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]", output)
    # The runner's comparison may skip characters of no width.
    visible_output = re.sub("[\u200b-\u200d]", "", output)
    assert "##[" not in visible_output
    assert not re.search(r"(?m)^\s*::", visible_output)


def assert_escaped(text):
    hostile, harmless = build_hostile_report(text), build_hostile_report("x")
    for width in (40, 100):
        assert_inert_in_a_log(render_terminal(hostile, verbose=True, width=width))
    assert_inert_in_a_log(re.sub(r"\x1b\[[\d;]+m", "~", render_terminal(hostile, colour=True)))

    as_json = render_json(hostile)
    assert_inert_in_a_log(as_json)
    assert json.loads(as_json)["probes"][0]["now"]["text"] == f"{text}x"

    source = render_markdown(hostile)
    page = Page(markdown.render(source))
    assert_inert_in_a_log(source)
    assert "<!--" not in source
    assert page.structure == Page(markdown.render(render_markdown(harmless))).structure
    assert not re.search(r"@\w|#\d|GH-\d|:tada:", page.linkable)

    html = render_html(hostile, build_timeline(text))
    assert Page(html).structure == Page(render_html(harmless, build_timeline("x"))).structure
    assert_inert_in_a_log(html)

    svg_roots = [ElementTree.fromstring(render_svg(build_timeline(words))) for words in (text, "x")]
    assert [node.tag for node in svg_roots[0].iter()] == [node.tag for node in svg_roots[1].iter()]


@pytest.mark.parametrize("text", HOSTILE)
def test_hostile_text_adds_no_markup_and_no_command(text):
    assert_escaped(text)
    visible_text = Page(markdown.render(render_markdown(build_hostile_report(text)))).text
    assert "".join(to_printable(f"{text}x").split()) in "".join(visible_text.split())


@settings(derandomize=True, deadline=None, max_examples=60)
@given(hostile_text)
def test_combined_hostile_fragments_add_no_markup_and_no_command(text):
    assert_escaped(text)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(hostile_text | st.text())
def test_escaped_text_round_trips(text):
    source = escape(text)
    page = Page(markdown.render(source))

    assert page.structure == ([("p", [])] if source else [])
    assert page.text.replace("\u200b", "").strip() == to_single_line(text)
    assert not re.search(r"(?<!\\)://|www\.", source)


@pytest.mark.parametrize("text", ["std::vector", "می\u200cروم", "👩\u200d💻", "two\nlines\tand a tab"])
def test_ordinary_text_is_unchanged(text):
    assert to_printable(text) == text


def test_link_is_rendered_only_for_http_url():
    origin = Origin(since=TUESDAY, since_run_id="1", compare_url="javascript:alert(1)")
    suspicious = build_report(build_drifted_result(origin=origin))
    for html in (render_html(suspicious), markdown.render(render_markdown(suspicious))):
        assert "href" not in html
