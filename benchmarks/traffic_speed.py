"""`traffic` on two made-up logs in which every prompt is distinct: CPU time and peak memory, by size."""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.timing import format_medians, time_command

THINGS = ["kettle", "lamp", "chair", "phone", "jacket", "tent", "camera", "bicycle", "blanket", "printer"]
OPENINGS = ["Sure.", "Of course.", "Happy to help."]


def generate_records(form: str, seed: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(seed)
    while True:
        thing, call_id = rng.choice(THINGS), f"{rng.getrandbits(64):016x}"
        question = {
            "role": "user",
            "content": f"Can I return the {thing} from order {rng.randrange(10**12)}?",
        }
        answer = {
            "role": "assistant",
            "content": f"{rng.choice(OPENINGS)} Return the {thing} within 30 days.",
        }
        choice = {"index": 0, "message": answer, "finish_reason": "stop"}
        if form == "text":
            yield {"prompt": question["content"], "response": answer["content"]}
        elif form == "openai":
            response = {
                "model": "m",
                "choices": [choice],
                "usage": {"prompt_tokens": 20, "completion_tokens": 9},
            }
            yield {"request": {"model": "m", "messages": [question]}, "response": response}
        else:
            yield {"event_name": "gen_ai.user.message", "span_id": call_id, "body": question}
            yield {"event_name": "gen_ai.choice", "span_id": call_id, "body": choice}


def main() -> None:
    forms = ["text", "openai", "events"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[100_000, 1_000_000], help="in each log")
    parser.add_argument("--form", choices=forms, nargs="+", default=forms)
    parser.add_argument("--embedder", default="minilm")
    arguments = parser.parse_args()
    for form in arguments.form:
        for lines in arguments.lines:
            with TemporaryDirectory() as directory:
                for seed, name in enumerate(("before", "after")):
                    with Path(directory, name).open("w") as log:
                        numbered_records = zip(range(lines), generate_records(form, seed), strict=False)
                        log.writelines(json.dumps(record) + "\n" for _, record in numbered_records)
                timing = time_command(
                    f"traffic before after --embedder {arguments.embedder}", Path(directory)
                )
            print(f"{form:7}{lines:>10,} lines {format_medians([timing], (0, 2))}", flush=True)


if __name__ == "__main__":
    main()
