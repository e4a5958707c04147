"""The sentences of real findings and of a baseline's expectations, from the command line."""

import json
import random
import re
from datetime import UTC, datetime

import pytest
import time_machine

from stillsane.core.findings import remove_excerpts
from stillsane.core.report import Report
from stillsane.render.html import render_html
from stillsane.render.markdown import render_markdown
from stillsane.render.terminal import render_terminal
from stillsane.targets.app.paths import find_stable_sources_path
from tests.cli.support import build_probe_configs, capture_baselines, cycle_replies
from tests.fakes.provider import Reply

QUESTION = "Can I undo deleting a workspace?"
IRREVERSIBLE, REVERSIBLE = "Deletion cannot be undone.", "Deletion can be undone."
OPENINGS = ("Open Settings and choose Delete workspace.", "Go to Settings, then pick Delete workspace.")
CLOSINGS = (
    "Only an owner may do this.",
    "You need to be an **owner** for this.",
    "An owner has to confirm it.",
)


def build_replies(statement, seed=0):
    rng = random.Random(seed)
    return cycle_replies(*(f"{rng.choice(OPENINGS)} {statement}\n{rng.choice(CLOSINGS)}" for _ in range(20)))


def capture_statement(cli, statement=IRREVERSIBLE, **settings):
    cli.provider.answer = build_replies(statement)
    capture_baselines(cli, "delete", prompt=QUESTION, **settings)


def test_reversed_statement_shows_question_quotes_and_marks_only_that_sentence(cli):
    capture_statement(cli)
    cli.provider.answer = build_replies(REVERSIBLE, seed=1)

    report = Report.model_validate(cli.run_json("check"))

    text = render_terminal(report, width=200)
    assert text.splitlines()[2:6] == [
        f'DRIFT  delete on prod: "{QUESTION}"',
        "  • A statement was reversed, in 20 of 20 answers.",
        f"    before     {IRREVERSIBLE}",
        f"    now        {REVERSIBLE}",
    ]
    assert re.findall(r"\[-(.*?)-\]|\{\+(.*?)\+\}", text) == [(IRREVERSIBLE, ""), ("", REVERSIBLE)]
    for page in (render_markdown(report), render_html(report)):
        assert QUESTION in page
        assert re.findall(r"<(?:del|ins)>(.*?)</", page) == [IRREVERSIBLE, REVERSIBLE]
    assert f"before “{IRREVERSIBLE}”; now “{REVERSIBLE}”" in report.probes[0].moved[0].detail
    assert "undone" not in render_terminal(remove_excerpts(report))


def test_swapped_tool_calls_name_the_lost_order(cli):
    calls = [("verify_identity", {}), ("issue_refund", {})]
    cli.provider.answer = cycle_replies(Reply(tool_calls=calls))
    capture_baselines(cli, "refund")
    cli.provider.answer = cycle_replies(Reply(tool_calls=calls[::-1]))

    expected = "• verify_identity no longer comes before issue_refund: 20 of 20 before, 0 of 20 now.\n"
    assert expected in cli.run("check").stdout


def test_changed_json_number_is_reported_as_observed_and_baseline(cli):
    cli.provider.answer = cycle_replies('{"total": 1234}')
    capture_baselines(cli, "a")
    cli.provider.answer = cycle_replies('{"total": 987654}')

    [change] = cli.run_json("check")["probes"][0]["moved"]

    assert (change["baseline"], change["observed"]) == (1234, 987654)


def test_baseline_and_bands_list_expectations_and_withhold_them_without_excerpts(cli):
    capture_statement(cli)

    report = Report.model_validate(cli.run_json("baseline"))

    expected = f"States “{IRREVERSIBLE}”"
    assert all(expected in render(report) for render in (render_terminal, render_markdown, render_html))
    assert IRREVERSIBLE in report.probes[0].typical_answer.text
    assert expected in cli.run("bands").stdout
    expectations = cli.run_json("bands")["probes"][0]["expectations"]
    assert {"signal": "prose_statements", "subject": f"“{IRREVERSIBLE}”"} in expectations
    public = render_markdown(remove_excerpts(report))
    assert re.search(r"\d statements?", public)
    assert not re.search("undone|Settings|owner", public)


def test_baseline_of_many_probes_fits_one_screen_and_counts_the_rest(cli):
    cli.provider.answer = cycle_replies(json.dumps({f"field_{index}": "x" * 30 for index in range(20)}))
    probes = build_probe_configs(*(f"p{index}" for index in range(12)), prompt="Why? " * 50, samples=5)
    cli.write_config({"probes": probes})

    text = cli.run("baseline").stdout

    assert len(text.splitlines()) <= 40
    assert len(re.findall(r"\(\+\d+ more\)", text)) == text.count("typical") == 10
    assert "2 more probes not shown" in text


def test_against_stale_leads_with_the_changed_number_and_omits_what_the_edit_implies(cli):
    def serve(days, prompt_tokens, truncated_count):
        text = f"You can return the kettle within {days} days. Keep the receipt."
        finishes = ["length"] * truncated_count + ["stop"] * (20 - truncated_count)
        replies = (Reply(text, prompt_tokens=prompt_tokens, finish_reason=finish) for finish in finishes)
        cli.provider.answer = cycle_replies(*replies)

    serve(30, 400, 2)
    capture_baselines(cli, "returns", system="Returns take 30 days. Be kind.")
    cli.write_config({"probes": build_probe_configs("returns", system="Returns take 14 days.")})
    serve(14, 300, 1)

    [change] = cli.run_json("check", "--against-stale")["probes"][0]["moved"]

    assert "30 days" in change["before"]
    assert "14 days" in change["now"]


@pytest.mark.parametrize("baseline_samples", [5, 20])
def test_compare_with_a_reversed_statement_leads_with_it_and_is_never_safe(cli, baseline_samples):
    targets = [cli.build_target(), cli.build_target("next", model="m2", candidate=True)]
    capture_statement(
        cli, checks=[{"contains": "Settings"}], samples=baseline_samples, config={"targets": targets}
    )
    cli.provider.answer = build_replies(REVERSIBLE, seed=1)

    lines = cli.run("compare").stdout.splitlines()

    assert "next differs from prod in what it says" in lines[0]
    assert lines[2] == "Facts and tool calls that changed"
    assert lines[4:6] == [f"    before     {IRREVERSIBLE}", f"    now        {REVERSIBLE}"]


def test_defect_after_extend_on_a_day_of_empty_answers_has_true_counts(cli):
    capture_baselines(cli, "a")
    cli.provider.answer = cycle_replies("")
    assert cli.run("baseline", "--extend").returncode == 0

    [change] = cli.run_json("check")["probes"][0]["moved"]

    assert "against 20 of 40 in the baseline, whose worst capture allows 100%" in change["detail"]


def test_pattern_timeout_is_named_as_the_cause(cli, monkeypatch):
    monkeypatch.setattr("stillsane.core.regex.PATTERN_TIMEOUT_S", 0.01)
    cli.provider.answer = cycle_replies("aaa")
    capture_baselines(cli, "a", checks=[{"regex": "^(a|aa)+$"}])
    cli.provider.answer = cycle_replies("a" * 80 + "!")

    for command in ("check", "baseline"):
        assert re.search(r"(?s)The check .* timed out on .*Simplify the pattern", cli.run(command).stdout)


def test_sources_with_new_ids_on_each_date_get_a_stable_path(cli):
    def run_on_day(day, command):
        body = {"answer": "OK", "docs": [{"id": f"chunk-{day}", "title": "Returns"}]}
        cli.provider.answer = cycle_replies(Reply(body=body))
        with time_machine.travel(datetime(2026, 6, day, tzinfo=UTC)):
            return cli.run(command).stdout

    app = {"name": "app", "type": "http", "base_url": "${PROVIDER_URL}", "response_path": "answer"}
    cli.write_config({"targets": [app | {"sources_path": "docs.*.id"}], "probes": build_probe_configs("a")})
    run_on_day(1, "baseline")

    reports = [run_on_day(day, "check") for day in (2, 3, 4)]

    assert "sources_path" not in reports[0]
    assert "Set `sources_path: 'docs.*.title'`" in reports[-1]


@pytest.mark.parametrize("sources_path", ["docs", "docs.*", "docs.*.source"])
def test_find_stable_sources_path_skips_values_that_contain_the_id(sources_path):
    document = {"docs": [{"source": "c-81", "path": "chunks/c-81", "meta": {"url": "https://a.example/faq"}}]}
    assert find_stable_sources_path(document, sources_path, ["c-81"]) == "docs.*.meta.url"
