"""Random sequences of changes and failures, checked against a reference model."""

import random
from collections import Counter, defaultdict

import pytest

from stillsane.core.hashing import compute_digest
from stillsane.github.issues import parse_incident
from tests.conftest import FUZZ_EXAMPLES
from tests.github.shop import BASELINE_ANSWERS, CHANGED_ANSWERS

DAYS = 16
RESOLUTION_PHRASES = {
    "recaptured": "got a new baseline",
    "recovered": "recovered",
    "removed": "left the config",
}


class Scenario:
    """Probes are keyed by their prompt's first word, which survives a rename."""

    def __init__(self, shop, seed):
        self.shop, self.draw = shop, random.Random(seed)
        self.approved, self.names = (
            dict(BASELINE_ANSWERS),
            {compute_digest((word, "prod")): word for word in BASELINE_ANSWERS},
        )
        self.jobs, self.clean_run_counts = [], Counter()
        # How each probe's finding may have ended since the issue last listed it.
        self.allowed_resolutions = defaultdict(set)
        # The answers of a capture that GitHub refused to commit.
        self.undelivered = {}

    @property
    def probes(self):
        return {probe["prompt"].split()[0]: probe for probe in self.shop.config["probes"]}

    @property
    def drifting(self):
        return {word for word in self.probes if self.shop.answers[word] != self.approved[word]}

    def choose_probe(self):
        return self.draw.choice(sorted(self.probes))

    def set_next_answer(self):
        word = self.choose_probe()
        self.shop.answers[word] = (
            CHANGED_ANSWERS[word]
            if self.shop.answers[word] == BASELINE_ANSWERS[word]
            else BASELINE_ANSWERS[word]
        )

    def rename(self):
        word, name = self.choose_probe(), f"probe-{len(self.names)}"
        self.names[compute_digest((name, "prod"))] = word
        self.shop.rename(self.probes[word]["id"], name)

    def remove(self):
        if len(self.probes) > 1:
            word = self.choose_probe()
            self.shop.config["probes"].remove(self.probes[word])
            self.shop.push_config()
            self.allowed_resolutions[word].add("removed")

    def accept_change(self):
        word = self.choose_probe()
        self.capture(word, exit_code=0)
        self.approved[word] = self.undelivered.pop(word)
        self.allowed_resolutions[word].add("recaptured")

    def reject_commit(self):
        github, versions = self.shop.github, self.shop.list_versions()
        github.uncreatable = github.protected = {"*"}
        self.capture(self.choose_probe(), exit_code=3)
        github.uncreatable = github.protected = set()
        assert self.shop.list_versions() == versions

    def capture(self, word, exit_code):
        shop, calls = self.shop, len(self.shop.provider.requests)
        job = shop.dispatch(command="baseline", deliver="commit", probes=self.probes[word]["id"])
        assert job.exit_code == exit_code, job.log
        if len(shop.provider.requests) > calls:
            self.undelivered[word] = shop.answers[word]

    def rerun_job(self):
        head = self.shop.repository.get_head("main")
        if outdated_jobs := [job for job in self.jobs if job.environ["GITHUB_SHA"] != head]:
            self.assert_no_side_effects(lambda: self.shop.rerun_job(self.draw.choice(outdated_jobs)))

    def enqueue_merge(self):
        pull = {"number": 1, "head": {"ref": "main"}}
        self.assert_no_side_effects(
            lambda: self.shop.run("merge_group", pull=pull, block_on_open_drift="true")
        )

    def assert_no_side_effects(self, run):
        shop = self.shop
        previous = repr([shop.github.items, shop.github.comments, shop.events, len(shop.cache.entries)])
        run()
        assert (
            repr([shop.github.items, shop.github.comments, shop.events, len(shop.cache.entries)]) == previous
        )

    def inject_failure(self):
        github, cache = self.shop.github, self.shop.cache
        failures = [
            cache.entries.clear,
            lambda: cache.fail("", 503),
            lambda: cache.fail("CreateCacheEntry", 429),
            lambda: github.fail("", 503),
            lambda: github.fail("POST|PATCH", 403),
            lambda: github.fail("PATCH", 500),
            lambda: github.fail("POST .*/repos|PATCH", 502, is_applied=True),
            lambda: github.fail("/issues", 200, b"{}"),
        ]
        for failure in self.draw.sample(failures, self.draw.choice([0, 0, 1, 1, 2])):
            failure()

    def read_incidents(self):
        drift = [issue for issue in self.shop.github.issues if issue["title"].startswith("Drift")]
        return {issue["number"]: parse_incident(issue["body"]) for issue in drift}

    def check(self, *, is_outage=False):
        shop = self.shop
        previous, alerts = self.read_incidents(), len(shop.events)
        shop.reply["status"] = 503 if is_outage else 200
        self.jobs.append(job := shop.run())
        for failure in (shop.reply, shop.github.failures, shop.cache.failures):
            failure.clear()

        verdict = ("error", 3) if is_outage else ("drift", 1) if self.drifting else ("pass", 0)
        assert (job.outputs["level"], job.exit_code) == verdict
        assert job.report["level"] == verdict[0]
        # Not by whole titles: those name the probes, and so differ after a rename.
        kinds = [issue["title"].split()[0] for issue in shop.github.issues if issue["state"] == "open"]
        assert len(kinds) == len(set(kinds))
        if self.drifting and not is_outage:
            assert not {"drift.resolved", "drift.unwatched"} & set(shop.events[alerts:])

        for word in () if is_outage else self.probes:
            self.clean_run_counts[word] = 0 if word in self.drifting else self.clean_run_counts[word] + 1
            self.allowed_resolutions[word] |= {"recovered"} if self.clean_run_counts[word] >= 2 else set()
        for alert in shop.hooks.list_payloads("webhook")[alerts:]:
            self.check_alert(alert)
        for number, current in self.read_incidents().items():
            self.check_resolutions(shop.github.get_item(number), previous.get(number), current)

    def check_alert(self, alert):
        if alert["event"] in ("drift.resolved", "drift.unwatched"):
            reported_resolutions = {
                resolution for resolution, words in RESOLUTION_PHRASES.items() if words in alert["summary"]
            }
            assert reported_resolutions and reported_resolutions <= set().union(
                *self.allowed_resolutions.values()
            ), alert["summary"]
            assert (
                "removed" in reported_resolutions
                if alert["event"] == "drift.unwatched"
                else reported_resolutions != {"removed"}
            )

    def check_resolutions(self, issue, previous, current):
        open_probes = {self.names[name] for name in current.findings}
        assert (issue["state"] == "open") == bool(open_probes)
        for word in {self.names[name] for name in previous.findings} - open_probes if previous else ():
            reported_resolutions = (
                set(current.resolutions)
                if current.opened_at == previous.opened_at
                else self.allowed_resolutions[word]
            )
            assert self.allowed_resolutions[word] & reported_resolutions, word
        for word in open_probes & self.drifting if current != previous else ():
            self.allowed_resolutions[word].clear()
        if not open_probes:
            assert issue["body"].startswith("**Resolved") == (issue["state_reason"] == "completed")
            assert issue["state_reason"] == "completed" or "removed" in current.resolutions
            assert issue["state_reason"] == "not_planned" or set(current.resolutions) != {"removed"}


@pytest.mark.parametrize("seed", range(FUZZ_EXAMPLES or 3))
def test_incidents_under_random_events_match_reference_model(on_day, shop, seed):
    scenario = Scenario(shop, seed)
    events = {
        scenario.set_next_answer: 8,
        scenario.rename: 3,
        scenario.accept_change: 3,
        scenario.reject_commit: 2,
    }
    events |= {scenario.rerun_job: 3, scenario.enqueue_merge: 1, scenario.remove: 1}
    for day in range(2, DAYS):
        on_day(day)
        if scenario.draw.random() < 0.7:
            scenario.draw.choices(list(events), weights=events.values())[0]()
        scenario.inject_failure()
        scenario.check(is_outage=scenario.draw.random() < 0.15)

    # Once the injected failures stop, the issue must match the reference model.
    for day in range(DAYS, DAYS + 2):
        on_day(day)
        scenario.check()
    open_probes = {
        scenario.names[name] for incident in scenario.read_incidents().values() for name in incident.findings
    }
    assert open_probes == scenario.drifting
