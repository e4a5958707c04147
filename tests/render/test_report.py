import json
import re
import subprocess
import sys

import pytest

from stillsane.core.findings import remove_excerpts
from stillsane.core.formatting import format_number
from stillsane.core.report import Answer, CostColumn, Edit, Origin, Problem, Report, SuiteFinding
from stillsane.render.html import render_html
from stillsane.render.json import render_json
from stillsane.render.markdown import render_markdown
from stillsane.render.sentences import format_cost_sentence, format_headline
from stillsane.render.terminal import render_terminal
from tests.render.examples import (
    INVOICE,
    TUESDAY,
    build_change,
    build_drifted_result,
    build_report,
    build_result,
)

every_layout = pytest.mark.parametrize("render", [render_terminal, render_markdown, render_html])
OUTAGE = Problem(problem="The endpoint answered 503.", fix="Try again later.", quote="overloaded")


def test_terminal_drift_shows_every_part():
    assert render_terminal(
        build_report(
            build_result("classify"), build_drifted_result(), build_result("greet"), answers_kept=True
        )
    ).splitlines() == [
        "DRIFT: 1 of 3 probes changed",
        "",
        "DRIFT  extract_invoice on prod",
        "  • The JSON is now wrapped in prose.",
        "  • The answers are twice as long.",
        "    Typically 43 characters before, 96 now.",
        "  Typical answer",
        f"    before     {INVOICE}",
        f"    now        {{+Sure! Here it is:+}} {INVOICE} {{+Anything else?+}}",
        "  Since        2026-06-02 06:17 UTC (last clean run 2026-06-01 06:17 UTC)",
        "  Why          Likely the provider. The fingerprint changed from fp_a to fp_b.",
        "  Recent runs  ▁▁×▄█ (2 pass, 1 warn, 1 drift, 1 error; newest last)",
        "",
        "PASS  2 probes passed: classify, greet",
        "",
        "Next",
        "  • Read every answer: `stillsane history --run run-2`",
        "  • If the change is unwanted, pin the model or revert the deploy, then check again.",
        "  • If it is fine, make it the new baseline: `stillsane baseline --probe extract_invoice`",
        "",
        "12 calls, cost unknown. Run run-2.",
    ]


def test_terminal_verbose_shows_bands_and_z():
    figures = "length_chars: z +39.8, band 39 to 47 (floor), observed 96"
    assert figures in render_terminal(build_report(build_drifted_result()), verbose=True)


def test_terminal_colour_changes_no_text():
    coloured = render_terminal(build_report(build_drifted_result()), colour=True)
    assert "\x1b[32m{+Sure!" in coloured
    assert re.sub(r"\x1b\[[\d;]+m", "", coloured) == render_terminal(build_report(build_drifted_result()))


def test_terminal_double_width_text_fits_the_width():
    double_width_result = build_drifted_result(before=Answer(text="退" * 90), now=Answer(text="款" * 90))
    lines = [
        line
        for line in render_terminal(build_report(double_width_result), width=60).splitlines()
        if "款" in line
    ]
    assert sum(line.count("款") for line in lines) == 90
    assert max(len(line) + line.count("款") for line in lines) <= 60


def test_terminal_clean_run_is_two_lines():
    clean = build_report(
        build_result("classify"), build_result("greet", readings=build_drifted_result().readings)
    )
    assert render_terminal(clean) == "PASS: no drift in 2 probes\n12 calls, cost unknown. Run run-2.\n"
    assert re.search(r"greet on prod\n.*\n.*\n +length_chars +96 +43", render_terminal(clean, verbose=True))


def test_headline_with_drift_and_error_has_both():
    both = build_report(build_result("a", "error", error=OUTAGE), build_drifted_result(), build_result("b"))
    assert format_headline(both) == "DRIFT: 1 of 3 probes changed; 1 could not be measured"


@every_layout
def test_layout_shared_error_or_identity_change_appears_once(render):
    model_change = build_change("model_id", "the model changed from m1 to m2", kind="identity")
    output = render(
        build_report(
            *(build_result(f"down{n}", "error", "staging", error=OUTAGE) for n in range(30)),
            *(build_result(f"same{n}", "drift", moved=[model_change]) for n in range(30)),
            build_drifted_result(moved=[model_change, build_change()]),
        )
    )
    in_overview = render is not render_terminal
    assert output.count("answered 503") == output.count("from m1 to m2") == 1 + in_overview
    assert "30 probes on staging" in output
    assert "wrapped in prose" in output
    assert "same0 on prod" not in output


@every_layout
def test_layout_changed_tools_and_sources_show_both_sides(render):
    before = Answer(text="Done.", tool_calls=["verify_user()", "refund(20)"], sources=["policy.md"])
    now = Answer(text="Done.", tool_calls=["verify_user()", "refund(2000)"], sources=[])
    output = render(build_report(build_drifted_result(before=before, now=now)))
    assert output.count("verify_user()") == 2
    assert re.search(r"refund\((\{\+|<ins>)2000(\+\}|</ins>)\)", output)
    assert re.search(r"(\[-|<del>)policy\.md", output)


def test_terminal_changed_sources_are_marked_without_the_text():
    before = Answer(text="Of course.", sources=["faq.md", "returns.md"])
    now = Answer(text="Thanks for asking.", sources=["faq.md", "archive/returns.md"])
    output = render_terminal(
        build_report(build_drifted_result(moved=[build_change("sources")], before=before, now=now))
    )
    assert re.search(
        r"before +\[-returns.md-\]\n +faq.md\n +now +\{\+archive/returns.md\+\}\n +faq.md", output
    )
    assert "Thanks" not in output


@every_layout
def test_layout_shared_origin_appears_once(render):
    later_origin = Origin(since=TUESDAY, since_run_id="run-3", cause="your_side")
    model = SuiteFinding(
        target="prod", level="warn", moved=[build_change()], probes=[], origin=build_drifted_result().origin
    )
    output = render(
        build_report(
            build_drifted_result("a"),
            build_drifted_result("b"),
            build_drifted_result("c", origin=later_origin),
            suite=[model],
        )
    )
    assert output.count("Likely the provider") == output.count("Likely your side") == 1
    assert output.count("as for a on prod") == 2


def test_markdown_with_several_findings_starts_with_an_overview():
    lines = render_markdown(
        build_report(build_drifted_result("a"), build_result("b"), build_drifted_result("c", level="warn"))
    ).splitlines()
    assert lines[2:5] == [
        "- 🔴 DRIFT a on prod: The JSON is now wrapped in prose.",
        "- 🟡 WARN c on prod: The JSON is now wrapped in prose.",
        "",
    ]


def test_terminal_double_colons_in_code_are_retained():
    code = "std::numeric_limits<double>::max()"
    assert code in render_terminal(
        build_report(build_drifted_result(before=Answer(text=""), now=Answer(text=code)))
    )


def test_terminal_edit_shows_effect_and_uncapped_level():
    edit = Edit(field="prompt", before="Reply in JSON.", now="Reply in YAML.")
    edited = build_drifted_result("my probe", level="warn", uncapped_level="drift", edits=[edit])
    output = render_terminal(build_report(edited, indicative=True))
    assert output.startswith("WARN: 1 of 1 probe changed (indicative, would be DRIFT)")
    assert output.index("Reply in {+YAML+}.") < output.index("{+Sure!")
    assert "`stillsane baseline --probe 'my probe'`" in output


def test_terminal_shared_stale_edit_appears_once():
    stale = {
        "error": Problem(problem="The baseline is stale.", fix="Recapture."),
        "edits": [Edit(field="system", before="Be brief.", now="Be kind.")],
    }
    output = render_terminal(build_report(*(build_result(name, "error", **stale) for name in "abc")))
    assert output.count("{+kind+}") == output.count("ERROR  ") == 1


def test_headline_of_baseline_counts_written_probes():
    captured = build_report(
        build_result("a"),
        build_drifted_result(),
        build_result("b", "error", error=OUTAGE),
        command="baseline",
    )
    assert (
        format_headline(captured) == "DRIFT: captured 2 baselines; 1 changed from the old one; 1 not written"
    )


def test_terminal_replay_counts_requests_and_claims_no_unseen_change():
    unanswered = [build_result(f"log:{line}", "warn", notes=["Not compared."]) for line in (1, 2)]
    output = render_terminal(build_report(*unanswered, build_result("log:3"), command="replay"))
    assert output.startswith("WARN: 2 of 3 requests flagged for a look\n\nWARN  2 requests on prod")
    assert output.count("Not compared.") == 1
    assert (
        format_headline(build_report(build_drifted_result(), command="replay"))
        == "DRIFT: the target differs from the log"
    )


def test_markdown_long_answer_is_wrapped():
    words = "lorem ipsum " * 30
    output = render_markdown(
        build_report(build_drifted_result(before=Answer(text=f"{words}yes"), now=Answer(text=f"{words}no")))
    )
    [line] = [line for line in output.splitlines() if "<ins>no</ins>" in line]
    assert len(line) < 110


def test_terminal_suite_finding_comes_first():
    finding = SuiteFinding(target="prod", level="drift", moved=[build_change()], probes=["b", "a"])
    output = render_terminal(
        build_report(build_result("a"), build_result("b"), level="drift", suite=[finding])
    )
    assert output.startswith("DRIFT: prod changed across its probes\n\nDRIFT  prod, across its probes")
    assert "Moved most   b, a" in output


def test_terminal_passing_run_shows_changes_and_notes():
    cheaper = build_result("a", moved=[build_change("cost", "calls are cheaper", "cost", "pass")])
    output = render_terminal(
        build_report(cheaper, *(build_result(name, notes=["No identity."]) for name in "bc"))
    )
    assert "Calls are cheaper.\n    That is too little to fail the run." in output
    assert "Note: b, c: No identity." in output
    assert "Next" not in output


def test_terminal_comparison_has_a_cost_table():
    sides = [
        CostColumn(name="prod", samples=20, latency_s=2, cost_per_call_usd=0.00004, cost_estimated=True),
        CostColumn(name="next", samples=8, latency_s=0.5),
    ]
    output = render_terminal(build_report(build_drifted_result(), command="compare", sides=sides))
    assert re.search(r"latency +2 s +0\.5 s +-75%", output)
    assert re.search(r"cost per call +\$0\.00004 \(estimate\) +unknown\n", output)
    assert "output tokens" not in output


@every_layout
def test_layout_commit_range_is_linked(render):
    url = "https://github.com/acme/app/compare/aaa...bbb"
    origin = Origin(since=TUESDAY, since_run_id="1", cause="your_side", compare_url=url)
    assert url in render(build_report(build_drifted_result(origin=origin)))


@pytest.mark.parametrize(
    ("usage", "sentence"),
    [
        ({}, "12 calls, cost unknown."),
        ({"cost_usd": 1.5, "cost_known_calls": 12}, "12 calls, $1.50."),
        (
            {"cost_usd": 2e-6, "cost_known_calls": 12, "cost_estimated": True},
            "12 calls, $0.000002 (estimate).",
        ),
        ({"cost_usd": 0.012, "cost_known_calls": 4}, "12 calls, $0.012 for the 4 with a known cost."),
    ],
)
def test_cost_sentence_states_unknown_and_estimated_costs(usage, sentence):
    assert format_cost_sentence(build_report(**usage)) == sentence


def test_format_number_is_short_without_exponent():
    values = [0, -0.0, 100, 1234567.8, 0.00001234, -2.5, 99.96]
    assert list(map(format_number, values)) == ["0", "0", "100", "1,234,568", "0.0000123", "-2.5", "100"]


def test_json_omits_unknown_cost_and_retains_moved_keys():
    document = json.loads(
        render_json(build_report(build_drifted_result(moved=[build_change(), build_change(z=float("inf"))])))
    )
    assert "cost_usd" not in document
    for item in document["probes"][0]["moved"]:
        assert item.keys() == {"signal", "kind", "level", "summary", "detail", "z", "observed", "baseline"}
        assert item["z"] is None
    assert Report.model_validate(document).probes[0].origin.since == TUESDAY


@pytest.mark.parametrize("render", [render_terminal, render_markdown, render_html, render_json])
def test_layout_without_excerpts_has_no_model_text(render):
    live = {
        "moved": [
            build_change(detail="A word is new: `SECRET`, in 9", unquoted_detail="A word is new: in 9"),
            build_change(detail="Withheld unless declared safe: SECRET"),
        ],
        "before": Answer(text="SECRET"),
        "now": Answer(text="", tool_calls=["SECRET"], sources=["SECRET"]),
    }
    error = Problem(problem="Failed.", fix="Retry.", quote="SECRET")
    full = build_report(
        build_drifted_result(judge="SECRET", **live),
        build_result("b", "error", error=error),
        suite=[SuiteFinding(target="prod", level="drift", probes=[], **live)],
        error=error,
    )
    output = render(remove_excerpts(full))
    assert "SECRET" in render(full)
    assert "SECRET" not in output
    assert "A word is new" in output
    assert "Withheld unless declared safe" in output
    assert "excerpts: true" in output or '"excerpts": false' in output


@pytest.mark.parametrize("limit", [0, 60, 300, 3_000, 65_536, 1_048_576])
def test_markdown_over_limit_retains_worst_sections_whole(limit):
    long_answer_fields = {"now": Answer(text="退款 " * 300)}
    probes = [build_drifted_result(f"warned{n}", level="warn", **long_answer_fields) for n in range(999)] + [
        build_drifted_result("worst")
    ]
    output = render_markdown(build_report(*probes), max_bytes=limit)

    assert len(output.encode()) <= limit
    assert output.count("<pre>") == output.count("</pre>") == 2 * output.count("\n### ")
    if limit >= 3_000:
        assert output.index("worst on prod") < output.index("warned0 on prod")
        assert output.endswith("12 calls, cost unknown. Run run-2.\n")
        left_out = re.search(r"(\d+) more results? did not fit", output)
        listed_probes = set(re.findall(r"(\w+) on prod", output))
        assert len(listed_probes) + (int(left_out[1]) if left_out else 0) == 1000


def test_terminal_many_findings_are_abridged():
    lines = render_terminal(build_report(*(build_drifted_result(f"p{n}") for n in range(50)))).splitlines()
    assert lines[0] == lines[-11] == "DRIFT: 50 of 50 probes changed"
    assert lines[-10] == "  DRIFT  p0 on prod: The JSON is now wrapped in prose."
    assert "DRIFT  p49 on prod: The JSON is now wrapped in prose." in lines


def test_terminal_import_loads_no_heavy_library():
    code = "import sys, stillsane.render.terminal; print({'jinja2', 'rich', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
