"""Each invalid config is rejected at load, with its line, its cause and its fix."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stillsane.config.document import MAX_FILE_BYTES, ConfigError
from stillsane.config.loader import load_project
from stillsane.config.request import build_request_snapshot
from stillsane.config.schema.base import list_keys
from stillsane.config.schema.probe import Check, Probe
from stillsane.config.schema.target import HttpTarget, ModelTarget
from stillsane.config.secrets import Secrets
from stillsane.core.errors import StillsaneError
from tests.config.examples import KEY, build_config, build_http_config

TARGET_ERRORS = [
    ("temprature: 0", "Did you mean `temperature`?"),
    ("top_p: 0.5", "Put it under `extra_body`"),
    ("type: antropic", "Did you mean `anthropic`?"),
    ("model: large", "already set on line 4"),
    ("response_path: a.b", "set `type` to http"),
    ("anthropic_version: 2023-06-01", "only to a target of type anthropic"),
    ("temperature: 0,7", "`temperature` must be a number"),
    ("temperature: .nan", "`temperature` must be a number"),
    ("max_tokens: 0", "greater than or equal to 1"),
    ("timeout_s: soon", "Write it like 90s"),
    ("stream: maybe", "true or false"),
    ("headers: {X-Id: $TENANT}", "Write `${NAME}`"),
    ("headers: {X-Id: '${{ secrets.ID }}'}", "Write `${NAME}`"),
    ("headers: {X Id: a}", "not a header name"),
    ("api_key_env: ACTIONS_RUNTIME_TOKEN", "belongs to the GitHub Actions runner"),
    ("headers: {X-Id: '${input_token}'}", "belongs to the GitHub Actions runner"),
    ("extra_body: {q: {{prompt}}}", "single quotes"),
    ("<<: *defaults", "Define `&defaults` first"),
    ("extra_body: &self {again: *self}", "no anchor that ends above it"),
    ("extra_body: !!python/object:os.getcwd {}", "tags are not used"),
    ("extra_body: " + "[" * 100_000, "more than 100 deep"),
    ("extra_body: " + "[" * 110 + "]" * 110, "nested more than 100 deep"),
]
PROBE_ERRORS = [
    ("system: Note: be brief", "quote a value that holds `: `"),
    ('system: "Be brief', "Close the quote"),
    ("system: Look up order #12", "would cut `system` at the `#`"),
    ("system: [urgent]", "Put it in quotes"),
    ("system: a\x00b", "U+0000"),
    ("\tsystem: a", "not tabs"),
    ("system:\u00a0Be brief", "no-break space"),
    ("\u00a0\u00a0system: Be brief", "no-break space"),
    ("checks: [contains: “30 days”]", "curly quotes"),
    ("checks: [json_schema: {allOf: [$ref: '#']}]", "in a circle"),
    ("prompt_file: p.txt", "both set"),
    ("system_file: gone.txt", "no such file"),
    ("system_file: https://example.com/a.txt", "fetches no files"),
    ("contains: 30 days", "under `checks`"),
    ("temperature: 0", "Set it on the target"),
    ("image: a.png", "Did you mean `attachments`?"),
    ("targets: [prd]", "Did you mean `prod`?"),
    ("targets: []", "must not be empty"),
    ("strategy: exakt", "Did you mean `exact`?"),
    ("samples: 5\n    baseline_samples: 5", "another name"),
    ("samples: 1", "greater than or equal to 2"),
    ("max_check_samples: 1", "below `check_samples`"),
    ("ignore: [latancy]", "Did you mean `latency`?"),
    ("ignore: [identity]", "model_id, gateway, fingerprint"),
    ("ignore: ['a..b']", "is not a path"),
    ("checks: [valid_jsn]", "Unknown check `valid_jsn`. Did you mean `valid_json`?"),
    ("checks: [has_keys]", "needs a value"),
    ("checks: [contains:refund]", "space after the colon"),
    ("checks: [valid_json: lax]", "true, false or strict"),
    ("checks: [semantic_similarity: 0.15]", "write `semantic_distance: 0.15`"),
    ("checks: [semantic_similarity: 85]", "from 0.5 to 1"),
    ("checks: [regex: '(a']", "not a valid regular expression"),
    (r'checks: [regex: "\d+"]', "single quotes"),
    (r'checks: [regex: "\bcat"]', "is a backspace"),
    ("checks: [regex: '((a{999}){999}){999}']", "smaller counts"),
    ("checks: [json_schema: {type: objekt}]", "not a valid JSON Schema"),
    ("checks: [json_schema: {items: {$ref: 'http://127.0.0.1:9/s'}}]", "none is ever fetched"),
    ("checks: [json_schema: {$ref: '#/$defs/gone'}]", "leads to nothing"),
    ("turns: [{role: system, content: a}]", "the probe's `system`"),
    ("turns: [{role: tool, content: a}]", "matches no unanswered item"),
    ("tools: [{type: web_search}]", "Only function tools"),
    ("response_format: {type: json}", "Use one of: json_object, json_schema"),
]
TOP_ERRORS = [
    ("alert: {}", "Did you mean `alerts`?"),
    ("probes: []", "already set on line 6"),
    ("alerts: {webhook: hooks.example.com/a}", "starting with https://"),
    ("thresholds: {false_alarm_rate: 1%}", "must be a number"),
    ("judge: {model: a}", "`base_url` is missing"),
    ("embedder: ${EMBEDDER}", "URLs, headers and `body` only"),
    ("embedder: hasing", "Did you mean `hashing`?"),
    ("```", "Markdown fence"),
    ("redact: ['*']", "not a valid regular expression"),
    ("probes_file: gone.jsonl", "no such file"),
    ("state_dir: stillsane.yaml", "which is a file"),
    ("  - {id: greet, prompt: again}", "already used in"),
    ("  - {id: other}", "has no prompt"),
    ("  - Say hello", "Each item of `probes` must be a mapping"),
]
ERRORS = [
    *((build_config(target=text), 5, message) for text, message in TARGET_ERRORS),
    *((build_config(probe=text), 9, message) for text, message in PROBE_ERRORS),
    *((build_config(top=text), 10, message) for text, message in TOP_ERRORS),
    (build_http_config("temperature: 0"), 5, "does not apply to a target of this type"),
    (build_http_config("response_path: 'a['"), 5, "is not a path"),
    (build_http_config("body: {q: '{{promt}}'}"), 5, "Did you mean `prompt`"),
    (build_http_config("body: {q: '{{ env.SHOP }}'}"), 5, "write `${SHOP}`"),
    (build_http_config("body: {q: '{{prompt}}', shop: $SHOP}"), 5, "Write `${NAME}`"),
    (build_http_config("setup: [{path: '/{{job}}'}]\n    save: {job: id}"), 5, "Nothing fills `{{job}}`"),
    (build_http_config("headers: {X-Q: '{{prompt}}'}"), 5, "belongs in the `body` or `path`"),
    (build_http_config("""body: '{"q": "{{prompt}}",}'"""), 5, "is not valid JSON"),
    (build_http_config("save: {prompt: id}"), 5, "cannot be saved as `prompt`"),
    (build_http_config("poll: {until: done}"), 5, "`until` must be a mapping"),
    (build_http_config("stream: agui"), 5, "Did you mean `ag-ui`?"),
    (build_http_config("auth: {user: a}"), 5, "client credentials in `oauth`"),
    (build_http_config("client_key: key.pem"), 5, "needs `client_cert`"),
    (build_http_config(probe="checks: [never_calls_tool: pay]"), 9, "Set the target's `tool_calls_path`"),
    (build_http_config(probe="checks: [calls_in_order: [a, b]]"), 9, "Set the target's `tool_calls_path`"),
    (build_http_config(probe="checks: [max_tool_calls: {a: 1}]"), 9, "Set the target's `tool_calls_path`"),
    (build_config("extra_body: {user: '{{uuid}}'}"), 5, "in `extra_body`"),
    (build_config("type: openai_embeddings", "system: a"), 9, "of type openai_embeddings"),
    (build_config().replace("base_url: http://127.0.0.1:9/v1", "type: command"), 2, "`command` is missing"),
    (build_http_config("body: {q: '{{prompt}}'}", "system: a"), 9, 'Put "{{system}}" in its `body`'),
    (build_http_config(probe="tools: [pay]"), 9, "does not apply to target `prod`"),
    (
        "targets: {name: a, type: claude_code}\nprobes: {id: a, prompt: b,\n  turns: [user: c]}",
        3,
        "`turns` does not",
    ),
    ("targets:\n- {name: a, type: claude_code}\n- {name: a, type: claude_code}", 3, "Two targets"),
    ("targets: [{name: a, type: claude_code}]\nprobes:\n", 2, "There are no probes"),
    ("targets:\n- {name: a, model: b}", 2, "has no `base_url`"),
    (build_http_config(probe="system: a"), 9, "never be sent this probe's `system`"),
    ("# nothing yet\n", 1, "The config is empty"),
    ("- a list", 1, "The top level must be a mapping"),
    (build_config(top="---\nprobes: []"), 11, "A second YAML document"),
    (build_config(probe="system: Café").encode("cp1252"), 9, "Save it as UTF-8"),
    (build_config().encode("utf-16"), 1, "Save it as UTF-8"),
]


@pytest.mark.parametrize(("text", "line", "message"), ERRORS, ids=[message for *_, message in ERRORS])
def test_load_project_invalid_config_names_line_and_fix(load, text, line, message):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert message in str(raised.value)
    assert f"stillsane.yaml, line {line}: " in raised.value.problem


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id": "b", "prompt": "cut sho', "Invalid JSON"),
        ('{"id": "b", "promt": "a"}', "Did you mean `prompt`?"),
        ('{"id": "b", "prompt": "a", "prompt": "b"}', "set twice"),
        ('{"id": "greet", "prompt": "a"}', "stillsane.yaml, line 7"),
        ('{"id": "b", "prompt": "\\ud83d"}', "surrogate"),
        ('"Say hello"', "must be a mapping"),
        ('{"a":' * 100_000, "nested more than 100 deep"),
    ],
    ids=lambda text: text[:30],
)
def test_probes_file_invalid_line_is_named(load, line, message):
    with pytest.raises(ConfigError) as raised:
        load(
            build_config(top="probes_file: more.jsonl"),
            {"more.jsonl": '{"id": "a", "prompt": "a"}\n\n' + line},
        )
    assert message in str(raised.value)
    assert "more.jsonl, line 3: " in raised.value.problem


@pytest.mark.parametrize("text", ["", "\n", "[]"])
def test_probes_file_empty_raises(load, text):
    with pytest.raises(ConfigError, match="line 1: `probes_file` contains no probes"):
        load(build_config(top="probes_file: more.jsonl"), {"more.jsonl": text})


@pytest.mark.parametrize(
    "line",
    [
        f"api_key_env: {KEY}",
        "api_key_env: gsk_4f9a7c2e81b3d605",
        f"api_key: {KEY}",
        f"api_key_prefix: Bearer {KEY}",
        f"api_key_header: Bearer {KEY}",
        f"api_key_header: {KEY}",
        f"headers: Bearer {KEY}",
        f"headers: {{Authorization:Bearer {KEY}}}",
        f"headers: {{Authorization: 'Bearer {KEY}}}",
        f"headers: {{Authorization: [{KEY}]}}",
        f"headers: {{Authorization: '${{{KEY}}}'}}",
        f"{KEY}: a",
    ],
)
def test_load_project_error_omits_pasted_key(load, line):
    with pytest.raises(ConfigError, match="line 5") as raised:
        load(build_config(target=line))
    assert KEY[-8:] not in str(raised.value)


def test_load_project_exponential_aliases_raise(load):
    layers = [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 12)]
    with pytest.raises(ConfigError, match="With its aliases expanded"):
        load("\n".join(["x-0: &a0 lol", *layers, build_config("extra_body: {a: *a11}")]))


def test_load_project_oversized_file_raises(load):
    with pytest.raises(StillsaneError, match="limit of 20 MB"):
        load(b"#" * (MAX_FILE_BYTES + 1))


@pytest.mark.parametrize(
    "line", ["system_file: ../private.txt", "system_file: link.txt", "system_file: .git/config"]
)
def test_load_project_confined_rejects_outside_files(tmp_path, line):
    workspace = tmp_path / "workspace"
    (workspace / ".git").mkdir(parents=True)
    for private in (tmp_path / "private.txt", workspace / ".git/config"):
        private.write_text("private")
    (workspace / "link.txt").symlink_to(tmp_path / "private.txt")
    path = workspace / "stillsane.yaml"
    path.write_text(build_config(probe=line))

    assert load_project(path).config.probes[0].system == "private"
    with pytest.raises(ConfigError, match=r"line 9: .* outside the workspace"):
        load_project(path, confine_to=workspace)


@pytest.mark.parametrize("line", ["state_dir: ../state", "probes_file: ../more.jsonl"])
def test_load_project_confined_rejects_other_paths(load, tmp_path, line):
    with pytest.raises(ConfigError, match="outside the workspace"):
        load(build_config(top=line), confine_to=tmp_path)


WORDS = ["a", "1", "~", "no", "''", "[]", "{}", "${A}", "json_schema", '"\\ud83d"', '"\\0"', "-1", "1e999"]
INNER_KEYS = [
    *list_keys(Check),
    "type",
    "role",
    "name",
    "function",
    "arguments",
    "user",
    "$ref",
    "$id",
    "schema",
]
VALUES = st.recursive(
    st.sampled_from(WORDS),
    lambda inner: (
        inner.map("[{}]".format) | st.builds("{{{}: {}}}".format, st.sampled_from(INNER_KEYS), inner)
    ),
    max_leaves=3,
)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (build_http_config("path: /chat/{uuid}"), "Write `{{uuid}}`"),
        ("targets: {name: a, type: command, command: 'python app.py | jq .a'}", "no shell"),
        ("prompts: [Hi]\nproviders: [echo]", "init --from-promptfoo"),
    ],
)
def test_load_project_other_tools_syntax_is_explained(load, text, words):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert words in str(raised.value)


def build_line_strategy(section):
    return st.builds("{}: {}".format, st.sampled_from(list_keys(section)), VALUES)


ARBITRARY_CONFIGS = st.one_of(
    st.builds(build_config, target=build_line_strategy(ModelTarget)),
    st.builds(build_http_config, target=build_line_strategy(HttpTarget)),
    st.builds(build_config, probe=build_line_strategy(Probe)),
    st.builds(build_config, probe=build_line_strategy(Check).map("checks: {{{}}}".format)),
    st.builds(build_config, top=st.text("ab:-[]{}&*!|>'\"#%<?, \n\t", max_size=20)),
)


@settings(max_examples=max(300, settings().max_examples))
@given(ARBITRARY_CONFIGS)
def test_load_project_any_config_loads_or_raises_config_error(load, text):
    with contextlib.suppress(ConfigError):
        project = load(text)
        assert Secrets(project.config, {}).redact_text("hello") == "hello"
        assert all(build_request_snapshot(pair)["prompt"] for pair in project.select_pairs())
