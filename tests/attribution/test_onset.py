"""Onsets and causes over daily checks in a git repository."""

from datetime import UTC, datetime

import pytest
import time_machine

from stillsane.attribution.git import get_repository_url
from tests.cli.support import capture_baselines, cycle_replies
from tests.fakes.provider import Reply

APP = {"type": "http", "body": {"prompt": "{{prompt}}"}, "response_path": "choices.0.message.content"}


class DailyChecks:
    def __init__(self, cli):
        self.cli = cli
        cli.run_git("init")
        cli.run_git("remote", "add", "origin", "git@github.com:owner/app.git")

    def capture_baseline(self, target=None, **reply):
        self.serve("Within 30 days", **reply)
        capture_baselines(self.cli, "a", config={"targets": [target or self.cli.build_target(retries=0)]})
        return self.commit()

    def serve(self, text, **reply):
        self.cli.provider.answer = cycle_replies(
            Reply(text, **{"model": "m-1", "prompt_tokens": 100, **reply})
        )

    def commit(self):
        self.cli.run_git("commit", "--allow-empty", "-m", "work")
        return self.cli.run_git("rev-parse", "HEAD")

    def check(self, *days):
        """Run a check on each of `days`, and return the origin from the last."""
        for day in days:
            with time_machine.travel(datetime(2030, 3, day, 6, tzinfo=UTC)):
                origin = self.cli.run_json("check")["probes"][0].get("origin")
        return origin


@pytest.fixture
def days(cli):
    return DailyChecks(cli)


def get_onset_days(origin):
    return origin.get("last_clean", "")[8:10], origin["since"][8:10]


def test_origin_of_provider_swap_ignores_a_later_commit(days):
    days.capture_baseline()
    assert days.check(*range(1, 10)) is None
    days.serve("Within 14 days", model="m-2", prompt_tokens=112)
    days.check(10, 11)
    unrelated = days.commit()

    origin = days.check(12, 13)

    assert (get_onset_days(origin), origin["cause"]) == (("09", "10"), "provider")
    assert origin["evidence"][0] == "the reported model changed from m-1 to m-2"
    assert "compare_url" not in origin
    assert unrelated[:7] not in str(origin)
    assert "2030-03-10" in days.cli.run("check").stdout


def test_origin_of_prompt_assembly_change_links_the_commit_range(days):
    good = days.capture_baseline(days.cli.build_target(**APP, prompt_tokens_path="usage.prompt_tokens"))
    days.check(1, 2)
    bad = days.commit()
    days.serve("Within 14 days", prompt_tokens=160)
    days.check(3)
    days.commit()

    origin = days.check(4)

    assert (get_onset_days(origin), origin["cause"]) == (("02", "03"), "your_side")
    assert origin["compare_url"] == f"https://github.com/owner/app/compare/{good}...{bad}"
    assert "the prompt went from 100 to 160 tokens" in origin["evidence"]


@pytest.mark.parametrize(
    ("app", "cause"),
    [(None, "provider"), ({}, "unknown"), ({"model_path": "model"}, "unknown")],
    ids=["a model API", "an app that hides its model", "an app whose model keeps its name"],
)
def test_origin_with_only_commits_links_them_without_attributing(days, app, cause):
    days.capture_baseline(None if app is None else days.cli.build_target(**APP, **app))
    days.check(1)
    days.commit()
    days.serve("Within 14 days")

    origin = days.check(2)

    assert origin["cause"] == cause
    assert "compare_url" in origin


def test_origin_of_changed_retrieval_is_your_side_until_restored(days):
    http = {"type": "http", "body": {"prompt": "{{prompt}}"}, "response_path": "text", "sources_path": "docs"}
    days.capture_baseline(
        days.cli.build_target(**http), body={"text": "Within 30 days", "docs": ["policy.md"]}
    )
    days.check(1)
    days.serve("", body={"text": "I do not know", "docs": []})

    origin = days.check(2)

    assert (origin["cause"], origin["evidence"][0]) == ("your_side", "the retrieved sources changed")

    days.serve("", body={"text": "Within 14 days", "docs": ["policy.md"]})
    origin = days.check(3)

    assert (get_onset_days(origin), origin["cause"]) == (("01", "03"), "unknown")
    assert "sources" not in str(origin["evidence"])


def test_origin_after_older_fingerprint_warning_ignores_it(days):
    days.capture_baseline(fingerprint="fp_1")
    days.check(1)
    days.serve("Within 30 days", fingerprint="fp_2")
    warning = days.check(2, 3)
    days.serve("Within 14 days", fingerprint="fp_2")

    drift = days.check(4)

    assert (get_onset_days(warning), warning["cause"]) == (("01", "02"), "provider")
    assert (get_onset_days(drift), drift["cause"]) == (("03", "04"), "provider")
    assert "fingerprint" not in str(drift["evidence"])


def test_origin_with_two_changes_dates_each(days):
    days.capture_baseline()
    days.check(1)
    days.serve("Within 30 days", model="m-2")
    days.check(2)
    days.serve("Within 14 days", model="m-2")

    origin = days.check(3, 4)

    assert (get_onset_days(origin), origin["cause"]) == (("01", "02"), "provider")
    assert "the answers came later, on 2030-03-03" in origin["evidence"][-1]


def test_onset_survives_an_outage_and_resets_after_a_recovery(days):
    days.capture_baseline()
    days.check(1)
    days.serve("Within 14 days")
    days.check(2)
    days.serve("down", status=500)
    days.check(3)
    days.serve("Within 14 days")
    through_outage = days.check(4)
    days.serve("Within 30 days")
    days.check(5)
    days.serve("Within 14 days")

    assert (get_onset_days(through_outage), get_onset_days(days.check(6))) == (("01", "02"), ("05", "06"))


def test_onset_without_clean_run_is_unbounded(days):
    days.capture_baseline()
    days.serve("Within 14 days")

    origin = days.check(1, 2)

    assert (get_onset_days(origin), origin["cause"]) == (("", "01"), "provider")
    assert "any time after the baseline" in origin["evidence"][-1]


@pytest.mark.parametrize(
    ("remote", "url"),
    [
        ("https://user:token@github.com/owner/app.git", "https://github.com/owner/app"),
        ("ssh://git@gitlab.com/group/sub/app", "https://gitlab.com/group/sub/app"),
        ("ssh://git@gitlab.example.com:2222/group/app.git", "https://gitlab.example.com/group/app"),
        ("/srv/git/app.git", None),
    ],
)
def test_repository_url_from_remote_omits_credentials(days, monkeypatch, remote, url):
    monkeypatch.delenv("CI_PROJECT_URL", raising=False)
    days.cli.run_git("remote", "set-url", "origin", remote)

    assert get_repository_url(days.cli.path) == url
