"""Properties of the log readers."""

import json
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from stillsane.commands.probes_from_logs import build_probes_from_logs
from stillsane.config.loader import load_project
from stillsane.config.schema.target import ModelTarget
from stillsane.core.errors import StillsaneError
from stillsane.core.sample import SAMPLE_JSON
from stillsane.logs import reader
from stillsane.logs.reader import Log
from stillsane.logs.replayability import sample_replayable
from stillsane.redaction.secrets import Redactor
from tests.logs.shapes import BARE, FULL
from tests.logs.test_formats import AGENT_STEPS
from tests.logs.test_requests import FORCED
from tests.logs.test_responses import ENVELOPES

SEEDS = [*FULL.values(), *BARE.values(), *AGENT_STEPS.values(), *FORCED.values()]
SEEDS += [{"prompt": "Go", "response": envelope} for envelope in ENVELOPES.values()]
SEEDS += [{"span_id": "a1", "event_name": "gen_ai.user.message", "body": {"content": "Go"}}]
SEEDS += [{"custom_id": "a", "body": {"prompt": "Go"}}]
AWKWARD = [
    "\n",
    " ",
    "\t",
    "\r",
    "#",
    ": ",
    "- ",
    "null",
    "~",
    "no",
    "'",
    '"',
    "\\",
    "\x85",
    "\u2028",
    "\ud83d",
]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=4), max_size=6).map("".join)


def iter_slots(node):
    """Every container and key in a document."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from iter_slots(node[key])


WORDS = sorted(
    {word for node, key in iter_slots(SEEDS) for word in (key, node[key]) if isinstance(word, str)}
    | {"error", "response_format", "json_schema", "timestamp", "image_url"}
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=6,
)


@st.composite
def draw_damaged_record(draw):
    record = json.loads(json.dumps(draw(st.sampled_from(SEEDS))))
    for _ in range(draw(st.integers(1, 3))):
        node, key = draw(st.sampled_from(list(iter_slots(record))))
        if isinstance(node, dict) and draw(st.booleans()):
            key = draw(st.sampled_from(WORDS))
        node[key] = draw(values)
    return record


@contextmanager
def log_of(content):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.jsonl")
        path.write_bytes(content)
        yield path


def load_probes(result, directory):
    config = directory / "stillsane.yaml"
    config.write_text(
        f"targets: [{{name: t, model: m, base_url: 'http://localhost'}}]\n{result.probes}", "utf-8"
    )
    return load_project(config).config.probes


def build_probes(path):
    return build_probes_from_logs(path, limit=5, merge_distance=0.12, embedder="hashing", scrub=str)


@given(st.lists(st.dictionaries(texts, values, max_size=3), max_size=5), st.integers(17, 60), st.data())
def test_records_in_any_layout_and_chunking_round_trip(records, window, data):
    indent = data.draw(st.sampled_from([None, 0, 2]))
    layouts = [
        json.dumps(records, indent=indent),
        "\n".join(json.dumps(item, indent=indent) for item in records),
    ]
    with (
        log_of(data.draw(st.sampled_from(layouts)).encode()) as path,
        mock.patch.object(reader, "_WINDOW_CHARS", window),
    ):
        assert json.dumps([record for _, record in reader.read_records(path)]) == json.dumps(records)


@given(st.sampled_from(SEEDS), st.integers(1), st.binary(max_size=5))
def test_line_truncated_anywhere_does_not_lose_next_line(record, cut, junk):
    line = json.dumps(record, ensure_ascii=False).encode()
    torn = line[: 1 + cut % (len(line) - 2)] + junk.replace(b"}", b"")
    with log_of(torn + b'\n{"prompt": "whole"}\n') as path:
        assert [call.request.question for call in Log(path).iter_calls()] == ["whole"]


@given(draw_damaged_record())
def test_any_record_is_read_or_rejected_and_its_probe_loads(record):
    with log_of(json.dumps(record).encode()) as path:
        result = None
        with suppress(StillsaneError):
            for _, answer in Log(path).iter_answered_calls():
                assert SAMPLE_JSON.dump_json(answer)
        with suppress(StillsaneError):
            sample_replayable(Log(path), ModelTarget(name="t"), 1, Redactor())
        with suppress(StillsaneError):
            result = build_probes(path)
        assert result is None or load_probes(result, path.parent)


@given(texts.filter(str.strip), texts)
def test_logged_prompt_round_trips_through_config(prompt, key):
    records = [{"prompt": prompt, "response": json.dumps({key: 1})}] * 2 + [{"prompt": "Another question"}]
    with log_of(json.dumps(records).encode()) as path:
        probe = load_probes(build_probes(path), path.parent)[0]
    assert probe.prompt == prompt.encode("utf-8", "backslashreplace").decode()
