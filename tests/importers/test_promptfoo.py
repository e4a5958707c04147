"""`init --from-promptfoo`."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from stillsane.config.loader import load_project
from stillsane.core.errors import StillsaneError
from stillsane.importers.promptfoo.suite import import_promptfoo
from stillsane.importers.starter import STARTER_PATH
from tests.config.examples import KEY


@pytest.fixture
def convert(cli):
    """Return a function that imports a config, and returns the loaded config and stderr."""

    def convert(files=None, **config):
        config = {"prompts": ["Say {{word}}"], "providers": ["openai:small"], **config}
        for name, text in {"promptfooconfig.yaml": yaml.safe_dump(config), **(files or {})}.items():
            (cli.path / name).write_text(text, encoding="utf-8")
        process = cli.run("init", "--force", "--from-promptfoo", "promptfooconfig.yaml", env={"SECRET": KEY})
        assert process.returncode == 0, process.stderr
        assert KEY not in (cli.path / "stillsane.yaml").read_text(encoding="utf-8") + process.stderr
        return load_project(cli.path / "stillsane.yaml").config, process.stderr

    return convert


def test_import_with_variable_lists_creates_probe_per_combination(convert):
    config, stderr = convert(
        {"prompts.txt": "{{greeting}}, {{name}}\n---\nBye {{name | upper}}\n", "bio.txt": "Ada {{n}}\n"},
        prompts=["file://prompts.txt"],
        defaultTest={"vars": {"greeting": "Hi"}, "assert": [{"type": "icontains", "value": "{{name}}"}]},
        tests=[
            {"vars": {"name": ["Bo", "“Cy”"]}},
            {"description": "A file", "vars": {"name": "file://bio.txt", "n": 1}},
        ],
    )
    assert [(probe.id, probe.prompt, probe.checks[0].icontains) for probe in config.probes] == [
        ("bo-p1", "Hi, Bo", ["Bo"]),
        ("bo-p2", "Bye BO", ["Bo"]),
        ("cy-p1", "Hi, “Cy”", ["“Cy”"]),
        ("cy-p2", "Bye “CY”", ["“Cy”"]),
        ("a_file-p1", "Hi, Ada 1", ["Ada 1"]),
        ("a_file-p2", "Bye ADA 1", ["Ada 1"]),
    ]
    assert "1 target, 6 probes and 6 checks" in stderr and "Left out" not in stderr


LOOP_TEMPLATE = """[{"role": "system", "content": "Be brief."},
{% for one in earlier %}{"role": "{{ one.role }}", "content": {{ one.text | dump }} },{% endfor %}
{"role": "user", "content": {% if word %}{{ word | dump }}{% else %}"none"{% endif %} }]"""
MESSAGES = [("system", "Be brief."), ("user", "One"), ("assistant", "Two"), ("user", "{{word}}")]
CHAT = [{"role": role, "content": content} for role, content in MESSAGES]


@pytest.mark.parametrize(
    ("name", "text"),
    [("p.json", json.dumps(CHAT)), ("p.yaml", yaml.safe_dump(CHAT)), ("p.json", LOOP_TEMPLATE)],
)
def test_import_chat_messages_sets_system_turns_and_prompt(convert, name, text):
    earlier = [{"role": "user", "text": "One"}, {"role": "assistant", "text": "Two"}]
    tests = [{"vars": {"word": 'a "b"\nc', "earlier": earlier}}]
    [probe] = convert({name: text}, prompts=[f"file://{name}"], tests=tests)[0].probes

    assert (probe.system, probe.prompt) == ("Be brief.", 'a "b"\nc')
    assert [(turn.role, turn.content) for turn in probe.turns] == MESSAGES[1:3]


def test_import_csv_with_missing_variable_reports_it(convert):
    table = "Exported;today\nWord;__Expected\nhi;contains: ho\n"
    config, stderr = convert({"t.CSV": table}, prompts=["Say {{word}}{{wrod}}"], tests="t.CSV")
    assert [(probe.prompt, probe.checks[0].contains) for probe in config.probes] == [("Say hi", ["ho"])]
    assert "`wrod`: a test does not set it" in stderr


def test_import_assertions_on_same_answers_match_promptfoo(cli, convert):
    cases = [
        ("1 + 1 (two)", "1 + 1 (two)", "1 + 1 (two)."),
        ("Note: yes", "Note: yes", "yes"),
        ("contains: Oslo", "In Oslo", "in oslo"),
        ("icontains: Oslo", "in oslo", "Bergen"),
        ("not-icontains: sorry", "Fine", "Sorry"),
        ("contains-all: a.b, c", "c a.b", "c"),
        ("icontains-any: a.b, zz", "A.B", "axb"),
        ("not-contains-any: x, y", "a", "y"),
        ("starts-with: Dear", "Dear Bo", "My Dear"),
        ("regex: ^\\d+$", "12", "a12"),
        ("not-regex: \\d", "a\nb", "a\n1"),
        ("is-json", "[1]", "```json\n[1]\n```"),
        ("contains-json: {required: [a]}", 'It is {"a": 1}.', '{"b": 1}'),
    ]
    table = "word,__expected\n" + "".join(f'{n},"{cell}"\n' for n, (cell, *_) in enumerate(cases))
    provider = {
        "id": "openai:chat:m",
        "config": {"apiBaseUrl": "{{env.PROVIDER_URL}}", "apiKey": "{{env.K}}"},
    }
    convert({"tests.csv": table}, prompts=["{{word}}"], providers=[provider], tests="file://tests.csv")
    path = cli.path / "stillsane.yaml"
    text = path.read_text().replace("    checks:", "    samples: 8\n    checks:")
    path.write_text(f"{text}\nembedder: hashing\n")

    for column, level in ((2, "error"), (1, "pass")):
        cli.provider.answer = lambda prompt, column=column: cases[int(prompt)][column]
        report = cli.run_json("baseline", env={"K": KEY})
        assert [probe["level"] for probe in report["probes"]] == [level] * len(cases)


def test_import_providers_with_tools_moves_tools_to_probes(convert):
    tool = {"name": "find", "input_schema": {"type": "object"}}
    app = {
        "url": "https://shop.example/chat",
        "headers": {"Authorization": f"Bearer {KEY}", "X-Team": "{{env.SECRET}}"},
        "body": {"message": "{{prompt}}", "api_key": KEY},
        "transformResponse": "json.reply[0].text",
    }
    config, stderr = convert(
        providers=[
            {"id": "openai:responses:big", "config": {"apiKey": KEY, "max_output_tokens": 9, "top_p": 0.5}},
            {"anthropic:messages:claude": {"label": "b", "config": {"tools": [tool], "odd": 1}}},
            "ollama:chat:llama:8b",
            "vertex:gemini-x",
            {"id": "https", "config": app},
        ],
        tests=[{"vars": {"word": "hi"}}],
    )
    big, claude, llama, gemini, shop = config.targets

    assert (big.type, big.api_key_env, big.max_tokens) == ("openai_responses", "OPENAI_API_KEY", 9)
    assert big.extra_body == {"top_p": 0.5}
    assert (claude.name, claude.type, llama.model, gemini.type) == ("b", "anthropic", "llama:8b", "gemini")
    assert shop.headers == {"Authorization": "Bearer ${APP_AUTHORIZATION}", "X-Team": "${SECRET}"}
    assert shop.body == {"message": "{{prompt}}", "api_key": "${APP_API_KEY}"}
    assert shop.response_path == "reply[0].text"
    assert [(probe.targets, len(probe.tools)) for probe in config.probes] == [
        (["big", "llama:8b", "gemini-x", "app"], 0),
        (["b"], 1),
    ]
    assert "`odd` of provider `b`" in stderr


@pytest.mark.parametrize(
    ("provider_id", "expected_type"),
    [
        *(
            (model, "openai_responses")
            for model in ("gpt-5.6", "gpt-6-sol", "gpt-5.10", "gpt-5-pro", "o3-pro")
        ),
        *((model, "openai_responses") for model in ("gpt-5.3-codex", "o4-mini-deep-research")),
        *((model, "openai_compatible") for model in ("gpt-5.5", "gpt-5-mini", "o3", "gpt-35-turbo")),
        *((model, "openai_compatible") for model in ("chat:gpt-6-sol", "ft:gpt-4.1:shop")),
        ("text-embedding-3-small", "openai_embeddings"),
    ],
)
def test_import_bare_openai_id_selects_same_api_as_promptfoo(convert, provider_id, expected_type):
    """The expected values are from the provider registry of promptfoo 0.126."""
    config, _ = convert(providers=[f"openai:{provider_id}"])
    assert (config.targets[0].type, config.targets[0].model) == (
        expected_type,
        provider_id.removeprefix("chat:"),
    )


def test_import_responses_provider_nests_reasoning_settings(convert):
    settings = {"reasoning_effort": "low", "verbosity": "high", "max_tokens": 5}
    vertex = {"id": "vertex:claude-x", "config": {"region": "eu"}}
    config, stderr = convert(providers=[{"id": "openai:gpt-6-sol", "config": settings}, vertex])
    openai, claude = config.targets
    assert openai.extra_body == {"reasoning": {"effort": "low"}, "text": {"verbosity": "high"}}
    assert openai.max_tokens is None and "`max_tokens` of provider" in stderr
    assert claude.base_url.startswith("https://aiplatform.eu.rep.googleapis.com/")


def test_import_with_code_runs_nothing_and_lists_omissions(cli, convert):
    code = "open('ran', 'w')"
    config, stderr = convert(
        {"code.py": code},
        prompts=[
            "Say {{word}}",
            "file://code.py:make",
            "{{ cycler.__init__.__globals__.os.system('touch ran') }}",
            "{{ env.SECRET }}",
            "{% for a in many %}{% for b in many %}{% for c in many %}{% endfor %}{% endfor %}{% endfor %}",
        ],
        providers=["file://code.py", "exec: touch ran", "nobody:model"],
        extensions=["file://code.py:hook"],
        tests=[
            {
                "vars": {"word": "hi", "many": list(range(2000))},
                "assert": [{"type": "python", "value": code}, {"type": "regex", "value": "("}],
            },
            "file://code.py:tests",
            "https://docs.google.com/spreadsheets/d/1",
        ],
    )
    assert [(probe.prompt, probe.checks) for probe in config.probes] == [("Say hi", [])]
    assert not (cli.path / "ran").exists()
    for part in (
        *("code.py:make is code", "has a call", "variable SECRET", "output exceeds", "`exec: touch ran`"),
        *("`nobody:model`", "`extensions`", "`python`", "`regex`", "code.py:tests", "nothing is fetched"),
        "No provider became a target",
    ):
        assert part in stderr


def test_import_without_probes_writes_nothing(cli):
    (cli.path / "p.yaml").write_text("prompts: [file://missing.txt]")
    process = cli.run("init", "--from-promptfoo", "p.yaml")
    assert process.returncode == 3 and "no file missing.txt" in process.stderr
    assert [path.name for path in cli.path.iterdir()] == ["p.yaml"]


WORDS = [
    *("id", "raw", "label", "config", "vars", "assert", "type", "value", "options", "tools", "body", "$ref"),
    *("tests", "role", "content", "openai:m", "https://a.example", "equals", "is-json", "assert-set", "null"),
    *("{{a}}", "a", "#/tests", "file://p.json", "file://*", "", "headers", "apiHost", "contains-any", "1e5"),
]
VALUES = st.recursive(
    st.sampled_from([*WORDS, None, 0, 1.5, True]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
)


def build_mappings(**fixed):
    return st.dictionaries(st.sampled_from(WORDS), VALUES, max_size=3).map(lambda extra: extra | fixed)


@given(
    prompts=VALUES | st.just(["Hi {{a}}"]),
    providers=VALUES
    | st.builds(dict, id=st.sampled_from(["openai:m", "https://a.example"]), config=build_mappings()),
    tests=VALUES
    | st.fixed_dictionaries(
        {"vars": VALUES, "assert": build_mappings(type="equals") | build_mappings(type="is-json")}
    ),
    scenarios=st.none() | VALUES,
)
def test_import_arbitrary_config_raises_or_loads(tmp_path, prompts, providers, tests, scenarios):
    document = {"prompts": prompts, "providers": providers, "tests": tests, "scenarios": scenarios}
    (source := tmp_path / "p.json").write_text(json.dumps(document))
    try:
        sections = import_promptfoo(source)
    except StillsaneError:
        return
    (path := tmp_path / "stillsane.yaml").write_text(
        (sections.targets or STARTER_PATH.read_text()) + sections.probes
    )
    assert load_project(path).config.probes
