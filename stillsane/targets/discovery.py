"""Infers the settings of an `http` target from one of its responses."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import HttpTarget
from stillsane.core.errors import CallError
from stillsane.core.json_values import MAX_STREAM_BYTES, check_size, get_text, parse_json_or_text
from stillsane.core.sample import Sample
from stillsane.targets.app.adapter import HttpApp
from stillsane.targets.app.paths import (
    Candidate,
    Likelihood,
    Node,
    detect_event_protocol,
    find_candidates,
    walk_documents,
)
from stillsane.targets.app.readers import parse_event
from stillsane.targets.app.trajectories import read_trajectory
from stillsane.targets.response_builder import SampleBuilder
from stillsane.targets.session import ResponseParser
from stillsane.targets.streaming import STREAM_DECODERS, detect_body_format, get_declared_format

_MAX_CANDIDATES = 8
# These patterns match a key after conversion to snake_case.
_TOOL_CALLS_KEY = re.compile(
    r"(tool|function)_(calls|invocations)|used_tools|tools_(used|called)|intermediate_steps"
)
_TRAJECTORY_KEY = re.compile(r"(all_|new_)?messages|steps|trajectory|actions|tools")
_SOURCES_KEY = re.compile(
    r"sources|(source_|retrieved_)?(documents|docs|nodes|chunks)|citations|references|retriever_resources|contexts?"
)
_SCALAR_KEYS = {
    "model_path": (str, ("model", "model_name", "model_id")),
    "prompt_tokens_path": (int, ("prompt_tokens", "input_tokens", "prompt_eval_count")),
    "completion_tokens_path": (int, ("completion_tokens", "output_tokens", "eval_count")),
}


@dataclass(frozen=True)
class Discovery:
    # Keys of an `http` target. They contain keys of the response, which can be model output.
    settings: dict[str, Any]
    # The response as read with `settings`, not redacted. None if it contains no answer.
    sample: Sample | None
    # Possible values of `response_path`, the most likely first.
    candidates: tuple[Candidate, ...] = ()
    is_ambiguous: bool = False

    @property
    def has_answer_key(self) -> bool:
        """True if a known protocol, or a key such as `answer` or `content`, identifies the answer."""
        return self.candidates[0].likelihood is Likelihood.ANSWER if self.candidates else bool(self.settings)

    @property
    def needs_poll(self) -> bool:
        return "poll" in self.settings


def discover_response(
    status: int, headers: Mapping[str, str], body: bytes, prompt: str = "", request_path: str = ""
) -> Discovery:
    """`request_path` is the target's `path`.

    Raises CallError if the response is an error, an HTML page or a job acknowledgement.
    """
    headers = {name.lower(): value for name, value in headers.items()}
    if not 200 <= status < 300:
        return Discovery({}, _read_sample({}, status, headers, body))
    check_size(len(body), MAX_STREAM_BYTES)
    text = body.decode("utf-8-sig", "replace")
    stream_format, documents = _parse_documents(headers, text)
    settings: dict[str, Any] = {}
    if stream_format:
        protocol = "vercel" if stream_format == "data-stream" else detect_event_protocol(documents)
        settings["stream"] = protocol or stream_format
        if protocol:
            return Discovery(settings, _read_sample(settings, status, headers, body))
    elif "/call/" in request_path and get_text(documents[0], "event_id"):
        # Gradio returns an id, under which a second request streams the outputs.
        poll = {"path": request_path.partition("?")[0].rstrip("/") + "/{{event_id}}"}
        settings = {
            "save": {"event_id": "event_id"},
            "poll": poll,
            "response_path": "[event=complete].data.0",
        }
        return Discovery(settings, None)

    candidates = find_candidates(documents, prompt, is_stream=bool(stream_format))
    plausible = [candidate for candidate in candidates if candidate.likelihood >= Likelihood.UNKNOWN]
    best = next((candidate for candidate in plausible if candidate.likelihood is Likelihood.ANSWER), None)
    is_ambiguous = len({item.text for item in plausible if item.rank == plausible[0].rank}) > 1
    # Without a key that names an answer, a JSON object may be the model's structured output.
    if not best and plausible and (stream_format or (len(plausible) == 1 and " " in plausible[0].text)):
        best = plausible[0]
    if best and best.path != "$":
        settings["response_path"] = best.path
        settings |= dict(
            _find_other_paths(list(walk_documents(documents, is_stream=bool(stream_format))), best.path)
        )
    sample = None
    if best or not stream_format:
        sample = _read_sample(settings, status, headers, body)
    else:
        # An error event must be reported as that, not as a missing answer.
        _read_sample(settings | {"response_path": "$"}, status, headers, body)
    is_json_without_answer = not best and isinstance(documents[0], dict | list)
    return Discovery(
        settings, sample, tuple(candidates[:_MAX_CANDIDATES]), is_ambiguous or is_json_without_answer
    )


def _parse_documents(headers: Mapping[str, str], text: str) -> tuple[str | None, list[Any]]:
    """Return the stream format and its events, or None and the whole body."""
    if stream_format := detect_body_format(text) or get_declared_format(headers):
        decoder = STREAM_DECODERS[stream_format]()
        if events := decoder.consume(text.encode()) + decoder.close():
            return stream_format, [parse_event(event) for event in events]
    return None, [parse_json_or_text(text)]


def _read_sample(settings: dict[str, Any], status: int, headers: Mapping[str, str], body: bytes) -> Sample:
    adapter = HttpApp(HttpTarget.model_construct(**settings), Probe(id="discovery"), str)
    parser = ResponseParser(adapter, status, headers, keep_raw=False)
    parser.consume(body)
    return parser.build_sample("utf-8")


def _find_other_paths(nodes: Sequence[Node], response_path: str) -> Iterator[tuple[str, str]]:
    """Yield `(config key, path)`. The values inside a structured answer belong to that answer."""
    nodes = [node for node in nodes if node.keys and not node.path.startswith(f"{response_path}.")]
    lists = [node for node in nodes if isinstance(node.value, list) and node.path != response_path]
    if calls := next((node for node in lists if _has_tool_calls(node, response_path)), None):
        yield "tool_calls_path", calls.path
    if sources := next((node for node in lists if _SOURCES_KEY.fullmatch(_get_list_name(node))), None):
        # Dify's items have no key that `extract_sources` prefers to an id that changes with each message.
        yield "sources_path", sources.path + ".*.document_name" * (sources.keys[-1] == "retriever_resources")
    for key, (value_type, names) in _SCALAR_KEYS.items():
        matches = [node for node in nodes if node.keys[-1] in names and type(node.value) is value_type]
        if matches:
            yield key, matches[-1].path


def _get_list_name(node: Node) -> str:
    """A stream event's payload is under `data`, and takes the event's name."""
    return node.keys[0] if node.keys[1:] == ("data",) else node.keys[-1]


def _has_tool_calls(node: Node, response_path: str) -> bool:
    name, builder = _get_list_name(node), SampleBuilder()
    is_named = bool(_TOOL_CALLS_KEY.fullmatch(name))
    if is_named or (_TRAJECTORY_KEY.fullmatch(name) and all(isinstance(step, dict) for step in node.value)):
        with suppress(CallError):
            read_trajectory(node.value, builder)
            # A conversation that ends with the answer shows calls whenever there are any.
            return is_named or bool(builder.calls) or response_path.startswith(f"{node.path}.")
    return False
