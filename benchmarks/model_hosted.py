"""The model check on hosted endpoints' recorded logprobs, from TrackLLM (Inria, CC BY 4.0).

The first day of each window is the baseline. The recording has one token for one or two prompts, so each
of the check's prompts is mapped to one of those.
"""

import argparse
import gzip
import json
import random
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.model_noise import iter_verdicts
from stillsane.core.sample import Sample
from stillsane.verification.reference import RequestOptions


def replay_window(window: dict[str, Any], seed: int) -> tuple[list[bool], list[bool]]:
    """Return whether each check warned, before the recorded change and after it."""
    rng = random.Random(seed)

    def iter_shuffled(responses: list[Any]) -> Iterator[Any]:
        while True:
            yield from rng.sample(responses, len(responses))

    responses_by_day = [list(map(iter_shuffled, by_prompt.values())) for by_prompt in window["days"].values()]

    def build_response(day: int, options: RequestOptions, prompt: str) -> Sample:
        responses = responses_by_day[day]
        top_logprobs = next(responses[zlib.crc32(prompt.encode()) % len(responses)])
        token = top_logprobs[0][0]
        return Sample(text=token, logprobs=((token, dict(top_logprobs)),) if options.logprobs else None)

    dates = list(window["days"])[1:]
    verdicts = islice(iter_verdicts(build_response, seed), len(dates))
    warnings = [bool(verdict.changed_tests) for verdict in verdicts]
    quiet_count = sum(date <= (window["change_day"] or date) for date in dates)
    return warnings[:quiet_count], warnings[quiet_count:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory with days/logprobs.jsonl.gz")
    parser.add_argument("--half", choices=["tuning", "held-out"], help="the even or the odd windows")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print each window's warnings")
    options = parser.parse_args()
    with gzip.open(options.corpus / "days/logprobs.jsonl.gz", "rt", encoding="utf-8") as lines:
        windows = list(map(json.loads, lines))
    false_alarms, detections = [], []
    for window in windows[options.half == "held-out" :: 2 if options.half else 1]:
        before, after = replay_window(window, options.seed)
        false_alarms += before
        detections += [any(after)] if after else []
        if options.verbose:
            print(window["endpoint"], *("".join(".W"[warns] for warns in days) for days in (before, after)))
    print(
        f"changes detected {sum(detections)} of {len(detections)}; "
        f"warnings on {sum(false_alarms)} of {len(false_alarms)} quiet days"
    )


if __name__ == "__main__":
    main()
