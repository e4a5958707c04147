"""Probes in bulk: `probes_file` as CSV, `for_each`, and choosing by glob and tag."""

import csv
import io
import re
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillsane.config import csv as csv_file
from stillsane.config import probe_sources
from stillsane.config.request import build_request_snapshot
from stillsane.core.errors import StillsaneError
from tests.config.examples import build_config

TARGETS = build_config().split("probes:")[0]
FROM_FILE = f"{TARGETS}probes_file: p.csv\n"
FOR_EACH = f"""{TARGETS}probes:
  - id: "faq-{{{{name}}}}"
    for_each: p.csv
    prompt: "Answer: {{{{ question }}}}"
    checks: [icontains: "{{{{expected}}}}", max_length: "{{{{limit}}}}"]
"""
CLEAN = 'id,prompt,tags,contains,max_length\na,"Hi, you","x,y",Hello,1500\nb,Bye,,,\n'


def dump_probes(project):
    return [probe.model_dump(exclude_defaults=True) for probe in project.config.probes]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "ID;Prompt;Tags;Contains;Max length\na;Hi, you;x, y;Hello;1.500\n;;;;\n\nb;Bye;;;\n",
        'sep=;\nid;prompt;tags;contains;max-length\na;Hi, you;"x;y";Hello;1500\nb;Bye',
        "prompt\tid\ttags\tcontains\tMAX_LENGTH\t\nHi, you\ta\tx,y\tHello\t1,500\t\nBye\tb\t\t\t\t\n",
        "Our prompts,,,,\n,,,,\nid, prompt, tags, contains, max_length\n"
        ' a , "Hi, you" , "x,y", Hello, 1500\nb,Bye',
        'id|prompt|tags|contains|max_length|# owner\na|Hi, you|["x", "y"]|Hello|1500|Sam\nb|Bye||||',
    ],
)
def test_probes_file_csv_dialects_give_equal_probes(load, text):
    assert dump_probes(load(FROM_FILE, {"p.csv": text.encode()})) == [
        {
            "id": "a",
            "prompt": "Hi, you",
            "tags": ["x", "y"],
            "checks": [{"contains": ["Hello"]}, {"max_length": 1500}],
        },
        {"id": "b", "prompt": "Bye"},
    ]


@given(
    prompts=st.lists(st.text('ab ,;|\t"\n{}é#').map(str.strip).filter(bool), min_size=1, max_size=4),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_for_each_any_cell_round_trips(load, prompts, separator, quoting):
    rows = [("name", "question", "expected", "limit"), *((n, text, "", "") for n, text in enumerate(prompts))]
    csv.writer(saved := io.StringIO(), delimiter=separator, quoting=quoting).writerows(rows)

    probes = load(FOR_EACH, {"p.csv": saved.getvalue().encode()}).config.probes

    assert [probe.prompt for probe in probes] == [f"Answer: {text}" for text in prompts]


def test_probes_file_column_may_be_key_or_check(load):
    text = (
        "id,prompt,turns,checks,valid_json,contains,contains,min_pass_rate,mute_until\n"
        'a,Hi,"[{""user"": ""One""}, {""assistant"": ""Two""}]",has_keys: total,TRUE,"1,2",3,90%,3/31/2027\n'
    )
    [probe] = dump_probes(load(FROM_FILE, {"p.csv": text}))

    assert [turn["content"] for turn in probe["turns"]] == ["One", "Two"]
    assert probe["checks"] == [
        {"has_keys": ["total"]},
        {"valid_json": True},
        {"contains": ["1,2"]},
        {"contains": ["3"]},
    ]
    assert (probe["min_pass_rate"], probe["mute_until"]) == (0.9, date(2027, 3, 31))


def test_probes_file_tool_limit_and_pattern_columns_are_parsed(load):
    text = 'id,prompt,calls_in_order,max_tool_calls,ignore_patterns\na,Hi,a; b,b: 1,"[""x{1,2}"", ""y""]"\n'
    [probe] = dump_probes(load(FROM_FILE, {"p.csv": text}))

    assert probe["checks"] == [{"calls_in_order": ["a", "b"]}, {"max_tool_calls": {"b": 1}}]
    assert probe["ignore_patterns"] == ["x{1,2}", "y"]


def test_for_each_fills_placeholders_and_omits_empty_checks(load):
    table = "Name,Question,Expected,Limit,Notes\nfee,What is {{limit}}?,5 euros,200,x\nhours,When?,,,\n"
    files = {"p.csv": table, "system.txt": 'About {{name}}. Reply as {{"a": 1}}.'}

    fee, hours = dump_probes(load(FOR_EACH + "    system_file: system.txt\n", files))

    assert (fee["id"], fee["prompt"]) == ("faq-fee", "Answer: What is {{limit}}?")
    assert fee["system"] == 'About fee. Reply as {{"a": 1}}.'
    assert fee["checks"] == [{"icontains": ["5 euros"]}, {"max_length": 200}]
    assert (hours["id"], "checks" in hours) == ("faq-hours", False)


def test_for_each_inline_rows_are_expanded(load):
    text = f"""{TARGETS}probes:
  - {{id: plain, prompt: "{{{{city}}}}"}}
  - id: "{{{{city}}}}"
    prompt: "Code {{{{code}}}}?"
    checks: [contains: "{{{{words}}}}"]
    for_each: [{{city: no, code: 007, words: [a, b]}}]
"""
    assert dump_probes(load(text)) == [
        {"id": "plain", "prompt": "{{city}}"},
        {"id": "no", "prompt": "Code 007?", "checks": [{"contains": ["a", "b"]}]},
    ]


def test_for_each_single_column_keeps_commas(load):
    text = f'{TARGETS}probes: [{{id: "{{{{q}}}}", prompt: "{{{{q}}}}", for_each: p.csv}}]'
    assert [probe["prompt"] for probe in dump_probes(load(text, {"p.csv": 'Q\nHi, you\n"a; b"\n'}))] == [
        "Hi, you",
        "a; b",
    ]


def test_for_each_row_order_changes_no_request(load):
    def build_requests(*rows):
        project = load(FOR_EACH, {"p.csv": "\n".join(["name,question,expected,limit", *rows])})
        return {pair.key: build_request_snapshot(pair) for pair in project.select_pairs()}

    assert build_requests("a,One,,", "b,Two,,") == build_requests("b,Two,,", "a,One,,")


@pytest.mark.parametrize(
    ("text", "table", "problem", "fix"),
    [
        (FROM_FILE, "id,promt\na,Hi", "p.csv, row 1: Unknown column `promt`", "Did you mean `prompt`?"),
        (FROM_FILE, "prompt\nHi", "p.csv, row 1: There is no `id` column", "Add one"),
        (FROM_FILE, "id,prompt,Prompt\na,b,c", "p.csv, row 1: There are two columns", "Remove one"),
        (FROM_FILE, "id,prompt\na,Hi\n\na,Ho", "p.csv, row 4: The id `a` is already used in", "Rename"),
        (FROM_FILE, 'id,prompt\na,"1\n2"\nb,', "p.csv, row 3 (line 4): Probe `b` has no prompt", "Give it"),
        (FROM_FILE, "id,prompt\n,Hi", "p.csv, row 2: The `id` cell is empty", "name"),
        (
            FROM_FILE,
            "id,prompt\na,Hi, you",
            "p.csv, row 2: Cell 3 is in a column that has no header",
            "quotes",
        ),
        (FROM_FILE, 'id,prompt\na,"Hi\nb,Ho', "p.csv, row 2: A quote is not closed", "double"),
        (
            FROM_FILE,
            "id,prompt\na,#NAME?",
            "p.csv, row 2: `prompt` contains the spreadsheet error",
            "formula",
        ),
        (FROM_FILE, "id,prompt,regex\na,Hi,(", "p.csv, row 2: `regex`", ""),
        (FROM_FILE, "id,prompt,turns\na,Hi,[", "p.csv, row 2: `turns`: Invalid YAML", "bracket"),
        (FROM_FILE, "id,prompt,mute_until\na,Hi,2/3/2027", "2027-02-03 or 2027-03-02", "year first"),
        (FROM_FILE, "id,prompt,min_pass_rate\na,Hi,0.9", "has no `checks`", "Add a check"),
        (FROM_FILE, "id,prompt,contains,min_pass_rate\na,Hi,x,90", "90 is more than 100%", "90%"),
        (
            FROM_FILE,
            "id,prompt\na,café".encode("cp1252"),
            "p.csv, line 2: The file is not UTF-8",
            "CSV UTF-8",
        ),
        (FROM_FILE, "id,prompt\n", "p.csv, line 1: The table has no rows", "row for each"),
        (FOR_EACH, "name,questoin,expected,limit\na,b,,", "p.csv, row 1: There is no column", "`questoin`"),
        (FOR_EACH, "name,question,expected,limit\na,b,,x", "p.csv, row 2 (for the probe in", "digits"),
        (FOR_EACH, "name,question,expected,limit\na,b\na,c", "`faq-a` is already used in", "Rename"),
        (FOR_EACH, "name,question,expected,limit\n,b", "`name` is empty", "remove the row"),
        (FOR_EACH, "name,question,expected,limit\nTotal,,,9", "`question` is empty", "remove the row"),
        (FOR_EACH.replace("-{{name}}", ""), "a\nb", "line 7: With `for_each`, every row", "Put a column"),
        (FOR_EACH.replace("p.csv", "[a, b]"), "", "line 8: `for_each` is neither", "Name a CSV"),
        (FOR_EACH.replace("p.csv", "[{name: a}]"), "", "line 8, row 1 (for the probe", "name"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_load_probes_invalid_table_names_row_and_fix(load, text, table, problem, fix):
    with pytest.raises(StillsaneError) as raised:
        load(text, {"p.csv": table})
    assert problem in raised.value.problem and fix in raised.value.fix


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("```csv\nid,prompt\na,Hi\n```", "line 1: This is a Markdown fence"),
        ("id,prompt,mute_until\na,Hi,46477", "format the cell as a date"),
        ("id,Question\na,Hi", "Did you mean `prompt`"),
    ],
)
def test_load_probes_paste_or_spreadsheet_error_is_named(load, table, words):
    with pytest.raises(StillsaneError, match=words):
        load(FROM_FILE, {"p.csv": table})


def test_for_each_file_outside_workspace_raises(load, tmp_path):
    with pytest.raises(StillsaneError, match="`for_each` leads outside"):
        load(FOR_EACH.replace("p.csv", "../p.csv"), confine_to=tmp_path)


@pytest.mark.parametrize(("module", "limit"), [(csv_file, "MAX_ROWS"), (probe_sources, "MAX_CHARACTERS")])
def test_load_probes_over_limit_raises(load, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(StillsaneError, match="exceeds the limit"):
        load(FOR_EACH, {"p.csv": "name,question,expected,limit\na,1\nb,2\nc,3"})


def test_select_probe_ids_matches_globs_and_tags(load):
    project = load(FROM_FILE, {"p.csv": 'id,prompt,tags\nfaq-a,1,fast\nfaq-b,2,\nx[1],3,"fast,slow"\nx1,4,'})

    assert project.select_probe_ids() == ()
    assert project.select_probe_ids(["faq-*"]) == ("faq-a", "faq-b")
    assert project.select_probe_ids(["x[1]"]) == ("x[1]",)
    assert project.select_probe_ids(tags=["fast"]) == ("faq-a", "x[1]")
    assert project.select_probe_ids(["faq-*"], ["fast"]) == ("faq-a",)
    assert project.select_probe_ids(["x1, faq-a"]) == ("faq-a", "x1")
    for patterns, tags, message in [
        (["x1,z"], [], "no probe `z`"),
        (["z*"], [], "no probe"),
        ([], ["fsat"], "`fast`"),
        (["x1"], ["slow"], "None"),
    ]:
        with pytest.raises(StillsaneError, match=message):
            project.select_probe_ids(patterns, tags)


def test_load_probes_documented_examples_are_valid(load):
    page = (Path(__file__).parents[2] / "docs/probes.md").read_text(encoding="utf-8")
    page = page.partition("\n## Many probes\n")[2]
    from_file, table, lines, for_each, rows = re.findall(r"```(?:yaml|csv|jsonl)\n(.*?)```", page, re.S)

    def list_ids(text, files):
        return [probe.id for probe in load(TARGETS + text, files).config.probes]

    assert list_ids(from_file, {"probes.csv": table}) == ["returns", "shipping"]
    assert list_ids("probes_file: p.jsonl", {"p.jsonl": lines}) == ["greeting", "order"]
    assert list_ids(for_each, {"faq.csv": rows}) == [
        "faq-returns",
        "faq-hours",
        "greet-French",
        "greet-German",
    ]
    assert f"{csv_file.MAX_ROWS:,} rows" in page and f"{probe_sources.MAX_PROBES:,} probes" in page
