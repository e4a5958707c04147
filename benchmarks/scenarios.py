"""Runs the detection engine on dealt answers, one scenario at a time."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from benchmarks.canary import Canary, count_calls_per_probe, get_level
from benchmarks.corpus import DEEP_POOL, Case, Dealer
from stillsane.stats.distances import Embed

FIRST_MORNING = datetime(2031, 3, 5, 6, 17, tzinfo=UTC)
ROLLOUT_SHARE = 0.3
CHECKS_PER_BASELINE = 4


@dataclass(frozen=True)
class Settings:
    probes: int = 10
    baseline_samples: int = 20
    check_samples: int = 2
    embed: Embed | None = None


@dataclass
class Run:
    level: str
    levels: list[str]
    calls_per_probe: float


@dataclass
class Suite:
    """A suite with its baseline and its history."""

    cases: list[Case]
    settings: Settings
    rng: random.Random
    dealers: list[Dealer] = field(init=False)

    def __post_init__(self) -> None:
        self.dealers = [Dealer(case, self.settings.baseline_samples, self.rng) for case in self.cases]
        self.reset_history()

    def reset_history(self) -> None:
        baselines = [dealer.baseline for dealer in self.dealers]
        self._canary = Canary(baselines, self.settings.embed, check_samples=self.settings.check_samples)
        self._now = FIRST_MORNING

    def run(self, changed_shares: list[float]) -> Run:
        for dealer, share in zip(self.dealers, changed_shares, strict=True):
            dealer.start_run(share)
        return self.run_check()

    def run_check(self) -> Run:
        self._now += timedelta(days=1)
        results = self._canary.run_check(lambda index: self.dealers[index].draw_samples(1)[0], self._now)
        return Run(
            get_level(results), [result.level for result in results.probes], count_calls_per_probe(results)
        )


# One baseline's worth of outcomes, by measure. Runs on one baseline are dependent, so they stay together.
Cluster = dict[str, list[float]]


@dataclass
class Scenarios:
    cases: list[Case]
    settings: Settings
    rng: random.Random
    suite_type: type[Suite] = Suite

    def build_suite(self, changed: Case | None = None) -> Suite:
        deep = [case for case in self.cases if len(case.before) >= DEEP_POOL]
        size = self.settings.probes
        selected = self.rng.sample(deep * (size // len(deep) + 1), size)
        return self.suite_type([changed or selected[0], *selected[1:]], self.settings, self.rng)

    def run_unchanged(self) -> Iterator[Cluster]:
        while True:
            canary, runs = self.build_suite(), []
            for _ in range(CHECKS_PER_BASELINE):
                canary.reset_history()
                runs.append(canary.run(self._repeat_per_probe(0)))
            yield _summarize_runs(runs)

    def run_day_90(self) -> Iterator[Cluster]:
        """Days 61 to 90 of kept history."""
        while True:
            canary = self.build_suite()
            yield _summarize_runs([canary.run(self._repeat_per_probe(0)) for _ in range(90)][60:])

    def run_all(self) -> Iterator[Cluster]:
        while True:
            yield _summarize_runs([self.build_suite().run(self._repeat_per_probe(1))])

    def run_rollout(self) -> Iterator[Cluster]:
        while True:
            yield _summarize_runs([self.build_suite().run(self._repeat_per_probe(ROLLOUT_SHARE))])

    def run_week(self) -> Iterator[Cluster]:
        while True:
            yield self._run_week(ROLLOUT_SHARE)

    def run_quiet_week(self) -> Iterator[Cluster]:
        while True:
            yield self._run_week(0)

    def run_one(self, days: int = 1) -> Iterator[Cluster]:
        """Each kind of change counts equally, however many prompts it has."""
        by_change = defaultdict(list)
        for case in self.cases:
            by_change[case.change].append(case)
        while True:
            for change, cases in by_change.items():
                runs = self._run_until_drift(
                    self.build_suite(self.rng.choice(cases)), [1, *self._repeat_per_probe(0)[1:]], days
                )
                named, *others = runs[-1].levels
                blamed = [level == "drift" for level in others]
                yield {"named": [named != "pass"], "blamed": blamed, f"named: {change}": [named != "pass"]}

    def run_one_week(self) -> Iterator[Cluster]:
        return self.run_one(days=7)

    def _run_week(self, share: float) -> Cluster:
        runs = self._run_until_drift(self.build_suite(), self._repeat_per_probe(share), 7)
        return _summarize_runs(runs) | {"drift": [runs[-1].level == "drift"]}

    def _run_until_drift(self, canary: Suite, shares: list[float], days: int) -> list[Run]:
        runs = [canary.run(shares)]
        while len(runs) < days and runs[-1].level != "drift":
            runs.append(canary.run(shares))
        return runs

    def _repeat_per_probe(self, share: float) -> list[float]:
        return [share] * self.settings.probes


def _summarize_runs(runs: list[Run]) -> Cluster:
    return {
        "drift": [run.level == "drift" for run in runs],
        "warn or drift": [run.level != "pass" for run in runs],
        "calls": [run.calls_per_probe for run in runs],
    }
