"""A canary that runs the real detection engine against simulated endpoints, one day at a time."""

import json
import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import cycle

from stillsane.config.schema.config import Thresholds
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ModelTarget
from stillsane.core.report import select_worst_level
from stillsane.core.sample import Sample, ToolCall
from stillsane.detection.engine import detect_drift
from stillsane.detection.results import DetectionInput
from stillsane.render.findings import build_results


class SimulationContext(random.Random):
    """An endpoint's input: a random number generator and the simulated time."""

    now = datetime(2027, 2, 25, 6, 17, tzinfo=UTC)


class Canary:
    """An endpoint maps a `SimulationContext` to a string or a `Sample`. There is one per probe."""

    def __init__(self, endpoints, seed, target=None, embed=None, store=None, **probe):
        self.endpoints, self.context, self.embed = endpoints, SimulationContext(seed), embed
        self.store = store
        self.target = ModelTarget(name="prod", **target or {})
        self.probes = [Probe(id=f"p{index}", **probe) for index in range(len(endpoints))]
        self.baselines = [self.draw_samples(item, self.probes[0].baseline_samples) for item in endpoints]
        self.states = [{} for _ in endpoints]

    def draw_samples(self, endpoint, count):
        answers = (endpoint(self.context) for _ in range(count))
        samples = (Sample(text=answer) if isinstance(answer, str) else answer for answer in answers)
        return [replace(sample, at=self.context.now) for sample in samples]

    def check(self, *changed, days_later=1, force_final_stage=False, is_muted=False):
        """`changed` replaces the first endpoints."""
        self.context.now += timedelta(days=days_later, seconds=self.context.randrange(900))
        endpoints = [*changed, *self.endpoints[len(changed) :]]
        subjects = [
            DetectionInput(probe, self.target, baseline, state, force_final_stage, is_muted=is_muted)
            for probe, baseline, state in zip(self.probes, self.baselines, self.states, strict=True)
        ]

        def draw(counts):
            return {index: self.draw_samples(endpoints[index], count) for index, count in counts.items()}

        results = build_results(detect_drift(subjects, draw, Thresholds(), self.embed, store=self.store))
        self.states = [result.memory for result in results.probes]
        return results


def get_level(results):
    return select_worst_level(item.level for item in [*results.probes, *results.suite])


def join_details(results):
    return " | ".join(
        f"{change.signal}: {change.detail}"
        for item in [*results.probes, *results.suite]
        for change in item.moved
    )


def make_constant(text):
    return lambda context: text


def make_topic_endpoints(count):
    """Varied prose, on another subject for each probe."""

    def make_endpoint(subject):
        openings = ["Your", "As requested, the", "Good news: the", "According to our records, the"]
        states = ["is ready", "was checked by our team", "has been approved", "is now complete"]
        return lambda context: f"{context.choice(openings)} {subject} {context.choice(states)}."

    subjects = "passport renewal, boiler repair, mortgage offer, dental booking, kitchen design, visa letter"
    return [
        make_endpoint(subject)
        for subject in f"{subjects}, garden survey, pension transfer".split(", ")[:count]
    ]


def make_classifier(spam_rate):
    return lambda context: "spam" if context.random() < spam_rate else "ham"


def make_mixture(primary, alternative, rate):
    return lambda context: (alternative if context.random() < rate else primary)(context)


def make_cycle(*endpoints):
    iterator = cycle(endpoints)
    return lambda context: next(iterator)(context)


def make_policy(days=30, verb="can"):
    def generate_answer(context):
        opening = context.choice(
            ["Sure!", "Of course.", "Thanks for asking.", "Good question.", "Hello!", ""]
        )
        core = context.choice(
            [
                f"You {verb} return any item within {days} days of delivery.",
                f"Items {verb} be sent back within {days} days for a full refund.",
                f"Within {days} days of purchase, you {verb} get your money back.",
                f"Our policy says that customers {verb} return goods within {days} days, if unused.",
                f"If it is still in its box, we {verb} take it back within {days} days.",
            ]
        )
        closing = context.choice(
            ["Keep your receipt.", "Anything else?", "Hope this helps!", "Shipping is free.", ""]
        )
        return f"{opening} {core} {closing}"

    return generate_answer


def resolve_fields(fields, context):
    """Each field is a value, or a function of `context`."""
    return {name: value(context) if callable(value) else value for name, value in fields.items()}


def make_json(**fields):
    return lambda context: json.dumps(resolve_fields(fields, context))


def make_invoice(**changes):
    return make_json(**{"due": "2026-07-01", "total": 12.5} | changes)


def make_agent(*calls):
    tool_calls = [ToolCall(name=name, arguments=json.dumps(arguments)) for name, arguments in calls]
    return lambda context: Sample(text="Your refund is on its way.", tool_calls=tool_calls)


def add_fields(endpoint, **fields):
    return lambda context: Sample(text=endpoint(context), **resolve_fields(fields, context))


def make_suite(size):
    kinds = [
        make_classifier(0.8),
        make_policy(),
        make_invoice(),
        make_classifier(0.5),
        lambda context: f"The answer is {context.randrange(9)}.",
    ]
    return [kinds[index % len(kinds)] for index in range(size)]
