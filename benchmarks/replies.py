"""Recorded replies of hosted APIs, read by stillsane and by the maker's SDK from the same bytes.

The replies are from the test recordings of pydantic/pydantic-ai (MIT, copyright Pydantic Services Inc.).
"""

import argparse
import gzip
import json
import logging
import re
import time
import warnings
from base64 import b64decode
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anthropic
import openai

from benchmarks.sdk_readings import ERRORS, Reading, Sdks, parse_arguments
from stillsane.config.schema.target import ModelTarget
from stillsane.core.errors import CallError
from stillsane.core.sample import Sample
from stillsane.targets.base import get_adapter_class
from stillsane.targets.session import ResponseParser
from tests.fakes.provider import FakeProvider, Reply

CHUNK_BYTES = 1400
COMPLETE = {None, "", "stop", "end_turn", "stop_sequence", "tool_use", "tool_calls", "completed", "complete"}
FINISHES = {
    "length": "truncated",
    "max_tokens": "truncated",
    "max_output_tokens": "truncated",
    "safety": "blocked",
    "model_armor": "blocked",
    "unexpected_tool_call": "invalid_call",
}
UNFINISHED = ("queued", "in_progress")
LEADING_REASONING = re.compile(r"\A\s*<(think|thinking|reasoning)>.*?(</\1>\s*|\Z)", re.DOTALL)


def read_with_stillsane(exchange: dict[str, Any], body: bytes, stream: bool) -> Sample | CallError:
    target = ModelTarget(
        name="t", type=exchange["api"], model="m", stream=stream, base_url="http://localhost"
    )
    adapter = get_adapter_class(target.type)(target, target.base_url)
    headers = {"content-type": exchange["content_type"]}
    try:
        parser = ResponseParser(adapter, exchange["status"], headers, keep_raw=False)
        for start in range(0, len(body), CHUNK_BYTES):
            parser.consume(body[start : start + CHUNK_BYTES])
        return parser.build_sample("utf-8")
    except CallError as failure:
        return failure


def apply_rules(sdk_reading: Reading) -> Iterator[str]:
    """Changes the SDK's reading where docs/targets.md says that stillsane reads more, and names each rule."""
    if LEADING_REASONING.match(sdk_reading.text):
        sdk_reading.text = LEADING_REASONING.sub("", sdk_reading.text)
        yield "reasoning in tags is not part of the answer"
    if sdk_reading.commentary:
        sdk_reading.text = sdk_reading.text.replace(sdk_reading.commentary, "", 1)
        yield "a commentary message is not part of the answer"
    if sdk_reading.implied_calls:
        sdk_reading.calls += [(name, None) for name in sdk_reading.implied_calls]
        yield "a provider's own tool is a call, though only its results or its count show it"
    if sdk_reading.prompt_tokens is None or sdk_reading.completion_tokens is None:
        return
    listed = sdk_reading.prompt_tokens + sdk_reading.completion_tokens
    extra_input_tokens, extra_output_tokens = sdk_reading.tokens_apart
    if extra_output_tokens := extra_output_tokens + (sdk_reading.total_tokens or listed) - listed:
        sdk_reading.prompt_tokens += extra_input_tokens
        sdk_reading.completion_tokens += extra_output_tokens
        yield "tokens that are billed outside the two usual counts are counted"


def list_differences(sample: Sample, sdk_reading: Reading) -> list[str]:
    unnamed = Counter(name for name, arguments in sdk_reading.calls if arguments is None)
    calls = [
        (call.name, None if call.name in unnamed else parse_arguments(call.arguments))
        for call in sample.tool_calls
    ]
    reason = sdk_reading.reason and sdk_reading.reason.lower()
    ending = (
        ("complete", None)
        if reason in COMPLETE
        else (FINISHES.get(reason or "", "other"), sdk_reading.reason)
    )
    compared = {
        "text": (sample.text, sdk_reading.text),
        "calls": (
            sorted(calls, key=lambda call: call[0]),
            sorted(sdk_reading.calls, key=lambda call: call[0]),
        ),
        "finish": ((sample.finish, sample.finish_reason), ending),
        "prompt tokens": (sample.prompt_tokens or 0, sdk_reading.prompt_tokens or 0),
        "answer tokens": (sample.completion_tokens or 0, sdk_reading.completion_tokens or 0),
    }
    return [f"{name}: {a!r:.150} against {b!r:.150}" for name, (a, b) in compared.items() if a != b]


def compare_readings(
    sample: Sample | CallError, sdk_reading: Reading | Exception
) -> tuple[list[str], list[str]]:
    """Return the rules that applied, and the remaining differences."""
    if isinstance(sample, CallError):
        if isinstance(sdk_reading, Exception):
            return [], []
        if sdk_reading.reason in UNFINISHED:
            return ["a background response that has not finished is no answer"], []
        return [], [f"refused: {sample.problem}"]
    if isinstance(sdk_reading, Reading):
        return list(apply_rules(sdk_reading)), list_differences(sample, sdk_reading)
    if sample.finish_reason and sample.finish_reason == getattr(sdk_reading, "code", None):
        return ["an error that rejects the model's own output is a defective answer"], []
    return [], [f"the SDK raised {sdk_reading!r:.200}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("replies", type=Path, help="replies.jsonl.gz, or the directory that holds it")
    path = parser.parse_args().replies
    # The SDKs warn about every field that they do not know.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    counts_by_api: dict[str, Counter[str]] = defaultdict(Counter)
    rules_applied: Counter[str] = Counter()
    cpu_s = 0.0
    with FakeProvider() as server, gzip.open(path / "replies.jsonl.gz" if path.is_dir() else path) as lines:
        sdks = Sdks(server.origin)
        for number, exchange in enumerate(map(json.loads, lines), 1):
            encoded = exchange.get("body_base64")
            body = b64decode(encoded) if encoded else exchange["body"].encode()
            stream = "event" in exchange["content_type"]
            reply = Reply(
                status=exchange["status"], body=body, headers={"content-type": exchange["content_type"]}
            )
            server.answer = lambda _, reply=reply: reply
            sdk_reading: Reading | Exception
            try:
                sdk_reading = getattr(sdks, f"read_{exchange['api']}")(stream)
            except openai.APIConnectionError, anthropic.APIConnectionError:
                raise
            # For another API's response, an SDK returns an object without the expected fields.
            except (*ERRORS, AttributeError, TypeError) as error:
                sdk_reading = error
            started = time.thread_time()
            sample = read_with_stillsane(exchange, body, stream)
            cpu_s += time.thread_time() - started

            rules, differences = compare_readings(sample, sdk_reading)
            rules_applied.update(rules)
            outcome = "differ" if differences else "same by a rule" if rules else "same"
            for row in (exchange["api"], "all"):
                counts_by_api[row].update(
                    ["replies", outcome, *["no answer"] * isinstance(sample, CallError)]
                )
            for difference in differences:
                print(f"line {number}, {exchange['host']}: {difference}")

    columns = ["replies", "same", "same by a rule", "differ"]
    print(f"\n| API | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    for api in sorted(counts_by_api, key=lambda api: api == "all"):
        print(f"| {api} | {' | '.join(str(counts_by_api[api][column]) for column in columns)} |")
    total = counts_by_api["all"]
    print(f"\nAgreement: {1 - total['differ'] / total['replies']:.2%}.", end=" ")
    print(f"{total['no answer']} replies hold no answer. stillsane's reading took {cpu_s:.2f} s of CPU.\n")
    for rule, count in rules_applied.most_common():
        print(f"{count:4} {rule}")


if __name__ == "__main__":
    main()
