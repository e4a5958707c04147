"""Valid configs, in each form that the loader accepts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillsane.config.request import build_request_snapshot
from stillsane.config.schema.fields import parse_duration, to_json_value
from stillsane.config.schema.probe import Check, Tool
from stillsane.config.yaml import read_yaml
from stillsane.core.errors import StillsaneError
from tests.config.examples import build_config, build_http_config

MULTILINE = build_config(probe="system: |\n      Be brief.\n      Café.").rstrip() + "\n"


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + MULTILINE,
        MULTILINE.replace("\n", "\r\n"),
        MULTILINE.replace("\n", "\r"),
        MULTILINE.rstrip(),
        f"---\n{MULTILINE}---\n",
    ],
)
def test_load_project_bom_and_line_endings_change_nothing(load, saved):
    [pair] = load(saved.encode()).select_pairs()
    assert build_request_snapshot(pair) == build_request_snapshot(load(MULTILINE).select_pairs()[0])
    assert pair.probe.system == "Be brief.\nCafé.\n"


def test_load_project_merge_keys_yield_to_own_keys(load):
    project = load("""
        x-slow: &slow {timeout_s: 2m, retries: 5}
        x-quick: &quick {timeout_s: 1, model: small}
        targets:
          - {retries: 0, <<: [*slow, *quick], name: prod, base_url: "http://127.0.0.1:9"}
        probes:
          - &first {id: a, prompt: Hello, checks: [valid_json]}
          - {<<: *first, id: b}
    """)
    [target] = project.config.targets
    assert (target.timeout_s, target.retries, target.model) == (120, 0, "small")
    assert [(probe.id, probe.checks) for probe in project.config.probes] == [
        (name, [Check(valid_json=True)]) for name in "ab"
    ]


@pytest.mark.parametrize("text", ["404", "007", "1.10", "1e3", "no", "ON", "true", "2026-07-01", "12:30"])
def test_load_project_string_field_keeps_source_text(load, text):
    source = build_config(probe=f"checks: [contains: {text}]").replace("greet", text).replace("small", text)
    [pair] = load(source).select_pairs()
    assert (pair.probe.id, pair.target.model, pair.probe.checks[0].contains) == (text, text, [text])


def test_load_project_body_converts_only_json_literals(load):
    body = '{q: "{{prompt}}", day: 2026-07-01, country: NO, zip: 01234, n: 5, t: 1e-3, x: true, y: ~, z: "5"}'
    [target] = load(build_http_config(f"body: {body}")).config.targets
    assert json.dumps(target.body) == (
        '{"q": "{{prompt}}", "day": "2026-07-01", "country": "NO", "zip": "01234", '
        '"n": 5, "t": 0.001, "x": true, "y": null, "z": "5"}'
    )


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("samples: 5", "baseline_samples", 5),
        ("system:", "system", None),
        ("targets: prod", "targets", ["prod"]),
        ("ignore: latency, items.*.id", "ignore", ["latency", "items.*.id"]),
        ("ignore: $.source", "ignore", ["$.source"]),
        ("checks: valid_json", "checks", [Check(valid_json=True)]),
        ("checks: {valid_json: yes, has_keys: a}", "checks", [Check(valid_json=True, has_keys=["a"])]),
        ("checks: [not_contains: null]", "checks", [Check(not_contains=["null"])]),
        ("checks: [contains: 'a, b']", "checks", [Check(contains=["a, b"])]),
        ("response_format: json_object", "response_format", {"type": "json_object"}),
        (
            "response_format: {type: json_schema, name: n, schema: {type: object}}",
            "response_format",
            {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}},
        ),
    ],
)
def test_load_project_shorthand_is_expanded(load, line, key, value):
    assert getattr(load(build_config(probe=line)).config.probes[0], key) == value


@pytest.mark.parametrize(
    "tool",
    [
        "{name: pay, parameters: {type: object}}",
        "{type: function, function: {name: pay, parameters: {type: object}}}",
        "{type: function, name: pay, parameters: {type: object}}",
        "{name: pay, input_schema: {type: object}}",
    ],
)
def test_load_project_tool_formats_are_normalised(load, tool):
    [probe] = load(build_config(probe=f"tools: [{tool}]")).config.probes
    assert probe.tools == [Tool(name="pay", parameters={"type": "object"})]


def test_load_project_turn_formats_are_normalised(load):
    call = """{id: c1, type: function, function: {name: find, arguments: '{"n": 1}'}}"""
    turns = f"[user: Hi, {{role: assistant, content: null, tool_calls: [{call}]}}, tool: {{found: 2}}]"
    asked, called, answered = load(build_config(probe=f"turns: {turns}")).config.probes[0].turns
    assert (asked.role, asked.content) == ("user", "Hi")
    assert called.tool_calls[0].model_dump() == {"name": "find", "arguments": {"n": 1}, "id": "c1"}
    assert (answered.role, answered.content) == ("tool", '{"found": 2}')


def test_load_project_prompt_file_is_relative_and_loses_trailing_newline(load):
    source = build_config(probe=r"system_file: prompts\system.txt").replace(
        "prompt: Say hello", "prompt_file: p.txt"
    )
    files = {"p.txt": b"\xef\xbb\xbfOne\r\nTwo\r\n", "prompts/system.txt": "Be brief"}
    [probe] = load(source, files).config.probes
    assert (probe.prompt, probe.system) == ("One\nTwo", "Be brief")


@pytest.mark.parametrize(
    ("lines", "last_line"),
    [
        ('{"id": 1.10, "prompt": "a\u2028b"}\n{"id": "z", "prompt": "c"}', 2),
        ('\ufeff{"id": 1.10, "prompt": "a\u2028b"}\r\n\r\n{"id": "z", "prompt": "c", "system": null}\r\n', 3),
        ('# Ours\n{"id": 1.10, "prompt": "a\u2028b"}\n// Theirs\n{"id": "z", "prompt": "c"}', 4),
        ('[\n {"id": 1.10,\n  "prompt": "a\u2028b"},\n {"id": "z", "prompt": "c"}\n]', 4),
    ],
)
def test_probes_file_json_keeps_line_numbers(load, tmp_path, lines, last_line):
    project = load(build_config(top="probes_file: more.jsonl"), {"more.jsonl": lines.encode()})
    assert [(probe.id, probe.prompt) for probe in project.config.probes[1:]] == [
        ("1.10", "a\u2028b"),
        ("z", "c"),
    ]
    assert project.get_location("greet") == (tmp_path / "stillsane.yaml", 7)
    assert project.get_location("z") == (tmp_path / "more.jsonl", last_line)


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("more.yaml", "- id: 404\n  prompt: a\n- id: z\n  prompt: no\n", 3),
        ("more.yml", "x-a: &a {prompt: a}\nprobes:\n  - {<<: *a, id: 404}\n  - {id: z, prompt: no}\n", 4),
        ("more.json", '{"probes": [{"id": 404, "prompt": "a"}, {"id": "z", "prompt": "no"}]}', 1),
    ],
)
def test_probes_file_yaml_or_nested_list_is_loaded(load, tmp_path, name, text, line):
    project = load(build_config(top=f"probes_file: {name}"), {name: text})
    assert [(probe.id, probe.prompt) for probe in project.config.probes[1:]] == [("404", "a"), ("z", "no")]
    assert project.get_location("z") == (tmp_path / name, line)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("- id: a\n  promt: b\n", "more.yaml, line 2: Unknown key `promt`"),
        ("# None yet.\n", "contains no probes"),
        ("- Say hello\n", "more.yaml, line 1: .* must be a mapping"),
    ],
)
def test_probes_file_yaml_error_names_its_line(load, text, words):
    with pytest.raises(StillsaneError, match=words):
        load(build_config(top="probes_file: more.yaml"), {"more.yaml": text})


def test_select_pairs_unicode_forms_match(load):
    project = load(build_config().replace("greet", "cafe\u0301"))
    assert project.select_pairs(["caf\u00e9"]) == project.select_pairs(["cafe\u0301"]) != []


def test_select_pairs_respects_targets_and_suggests_names(load):
    project = load("""
        targets: [{name: prod, type: claude_code}, {name: staging, type: claude_code}]
        probes: [{id: greet, prompt: a}, {id: refund, prompt: b, targets: staging}]
    """)
    assert [pair.key for pair in project.select_pairs(targets=["prod"])] == [("greet", "prod")]
    assert len(project.select_pairs()) == 3
    with pytest.raises(StillsaneError, match="Did you mean `refund`"):
        project.select_pairs(["Refnud"])
    with pytest.raises(StillsaneError, match="None of the selected probes"):
        project.select_pairs(["refund"], ["prod"])


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("0.5s", 0.5), ("24H", 86_400), ("1h 30m", 5_400), ("7 days", 604_800)]
)
def test_parse_duration_units_return_seconds(text, seconds):
    assert parse_duration(text) == seconds


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(st.characters(codec="utf-8"), max_size=20),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text("ab1<", max_size=3), inner, max_size=4)
    ),
    max_leaves=12,
)


@given(JSON)
def test_read_yaml_json_document_round_trips(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "value.json"
    path.write_text(json.dumps({"value": [value, "😀"]}))
    assert to_json_value(read_yaml(path)) == {"value": [value, "😀"]}
