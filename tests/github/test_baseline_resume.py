"""The Action resumes an unfinished baseline from its cache, in a fresh workspace."""

import pytest

from tests.fakes.quotas import DailyQuota


@pytest.mark.parametrize("deliver", ["pull-request", "commit"])
def test_baseline_step_daily_quota_completes_on_the_second_day(shop, deliver):
    quota = shop.provider.answer = DailyQuota(12)

    first_job = shop.dispatch(command="baseline", deliver=deliver)

    assert (first_job.exit_code, shop.github.pulls) == (3, [])
    assert "baseline_samples" in first_job.summary
    quota.start_next_day()
    assert shop.dispatch(command="baseline", deliver=deliver).exit_code == 0
    assert list(quota.answer_counts.values()) == [10, 10]

    quota.remaining_count = 100
    shop.dispatch(command="baseline", deliver=deliver)
    assert list(quota.answer_counts.values()) == [20, 20]


@pytest.mark.parametrize(("excerpts", "answer_count"), [("true", 20), ("false", 32)])
def test_baseline_step_without_delivery_caches_answers_only_with_excerpts(shop, excerpts, answer_count):
    quota = shop.provider.answer = DailyQuota(12)
    assert shop.dispatch(command="baseline", deliver="none", excerpts=excerpts).exit_code == 3
    quota.remaining_count = 100
    assert shop.dispatch(command="baseline", deliver="none", excerpts=excerpts).exit_code == 0
    assert quota.answer_counts.total() == answer_count
