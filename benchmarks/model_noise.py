"""How often the model check warns, on simulated endpoints with different kinds of noise."""

import argparse
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count, islice
from statistics import fmean

from stillsane.config.schema.target import ModelTarget
from stillsane.core.sample import Sample
from stillsane.verification.capabilities import PROMPTS, SHORT_ANSWER_PROMPTS, Responses, detect_options
from stillsane.verification.capture import PROMPT_REPEATS, SHORT_ANSWER_REPEATS
from stillsane.verification.reference import DAILY_CALLS, Reference, RequestOptions, ResponseDigest
from stillsane.verification.statistics import ModelVerdict, build_answer_tests, run_sequential_test
from tests.verification.models import Model

# Selects the model for one call, from a generator and the day. Day 0 is the baseline.
type Endpoint = Callable[[random.Random, int], Model]
# Returns the response to one prompt on a day.
type Respond = Callable[[int, RequestOptions, str], Sample]

SAME, OTHER = Model(), Model(shift=0.08)
OPAQUE = Model(gives_logprobs=False, honours_seed=False, honours_temperature=False)
UNCHANGED: dict[str, Endpoint] = {
    "no noise": lambda rng, day: SAME,
    "noise of 0.005, near the minimum threshold": lambda rng, day: Model(noise=0.005),
    "noise of 0.15": lambda rng, day: Model(noise=0.15),
    "noise of 0.15, and 0.05 by the day": lambda rng, day: Model(noise=0.15, daily=(day, 0.05)),
    "noise with heavy tails": lambda rng, day: Model(noise=0.02 * rng.lognormvariate(0, 1)),
    "two hosts, half each": lambda rng, day: rng.choice([SAME, OTHER]),
    "five hosts": lambda rng, day: Model(shift=0.08, weights=rng.choice("abcde")),
    "a host with a tenth of the calls": lambda rng, day: OTHER if rng.random() < 0.1 else SAME,
    "a host with 2% of the calls": lambda rng, day: OTHER if rng.random() < 0.02 else SAME,
    "no logprobs, noise of 0.01": lambda rng, day: Model(noise=0.01, gives_logprobs=False),
    "only short answers": lambda rng, day: OPAQUE,
}
CHANGED: dict[str, Endpoint] = {
    "a shift of 0.03, no noise": lambda rng, day: Model(shift=0.03 * bool(day)),
    "a shift of 0.08 in a tenth of calls": lambda rng, day: OTHER if day and rng.random() < 0.1 else SAME,
    "a shift of 0.3 under noise of 0.15": lambda rng, day: Model(shift=0.3 * bool(day), noise=0.15),
    "a shift of 0.6 under noise of 0.15": lambda rng, day: Model(shift=0.6 * bool(day), noise=0.15),
    "a shift of 0.08, no logprobs": lambda rng, day: Model(shift=0.08 * bool(day), gives_logprobs=False),
    "a shift of 1, only short answers": lambda rng, day: replace(OPAQUE, shift=bool(day)),
}


def iter_verdicts(respond: Respond, seed: int) -> Iterator[ModelVerdict]:
    """Capture a reference on day 0, then yield the verdict of each following day."""
    day, now = 0, datetime.now(UTC)

    def send(options: RequestOptions, prompts: Sequence[str]) -> Responses:
        return [(prompt, respond(day, options, prompt)) for prompt in prompts]

    def fetch_digests(prompts: Sequence[str]) -> list[ResponseDigest]:
        return [ResponseDigest.from_sample(*response, options) for response in send(options, prompts)]

    options, _ = detect_options(ModelTarget(name="simulated"), seed + 1, now.date(), send)
    prompts = (
        SHORT_ANSWER_PROMPTS * SHORT_ANSWER_REPEATS if options.short_answers else PROMPTS * PROMPT_REPEATS
    )
    reference = Reference(
        captured_at=now, request={}, host="", options=options, digests=fetch_digests(prompts)
    )
    tests = build_answer_tests(reference)
    for day in count(1):
        yield run_sequential_test(
            tests, reference.prompts[:: -1 if day % 2 else 1], DAILY_CALLS, fetch_digests
        )


def simulate_checks(endpoint: Endpoint, seed: int, days: int) -> list[ModelVerdict]:
    rng = random.Random(seed)

    def build_response(day: int, options: RequestOptions, prompt: str) -> Sample:
        model = replace(endpoint(rng, day), rng=rng)
        tokens = model.generate_tokens(prompt, options.seed, 0 if options.greedy else None)
        logprobs = tuple(tokens) if options.logprobs and model.gives_logprobs else None
        return Sample(text=" ".join(token for token, _ in tokens), logprobs=logprobs)

    return list(islice(iter_verdicts(build_response, seed), days))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--references", type=int, default=50)
    parser.add_argument("--days", type=int, default=10)
    options = parser.parse_args()
    for name, endpoint in (UNCHANGED | CHANGED).items():
        seeds = range(options.references)
        verdicts = [verdict for seed in seeds for verdict in simulate_checks(endpoint, seed, options.days)]
        warnings = (
            f"{sum(bool(verdict.changed_tests) for verdict in verdicts)} of {len(verdicts)} checks warn"
        )
        calls = fmean(len(verdict.current) for verdict in verdicts)
        print(
            f"{'un' * (name in UNCHANGED)}changed, {name}: {warnings}, {calls:.1f} calls a check", flush=True
        )


if __name__ == "__main__":
    main()
