"""Answer functions for the fake provider that enforce a quota or a cold start."""

import time
from collections import Counter

from tests.fakes.provider import Reply

DAILY_QUOTA_BODY = {
    "error": {
        "code": 429,
        "message": "You exceeded your current quota.",
        "details": [
            {"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel-FreeTier"}]},
            {"retryDelay": "36s"},
        ],
    }
}


class MeteredEndpoint:
    """Counts the answers, which are what a provider bills, and the rejected calls."""

    def __init__(self, text="OK", delay_s=0.0):
        self.text, self.delay_s = text, delay_s
        self.answer_counts = Counter()
        self.answer_times = []
        self.rejected_count = 0

    def __call__(self, prompt):
        if rejection := self.build_rejection():
            self.rejected_count += 1
            return rejection
        self.answer_counts[prompt] += 1
        self.answer_times.append(time.monotonic())
        return Reply(self.text, delay_s=self.delay_s, headers=self.build_headers())

    def build_rejection(self):
        return None

    def build_headers(self):
        return {}


class PerMinuteQuota(MeteredEndpoint):
    """A sliding window, whose 429 has no `Retry-After`."""

    def __init__(self, limit, *, counts_rejections=False, sends_headers=False, delay_s=0.5):
        super().__init__(delay_s=delay_s)
        self.limit, self.counts_rejections, self.sends_headers = limit, counts_rejections, sends_headers
        self.call_times = []

    def build_rejection(self):
        self.call_times = [at for at in self.call_times if at > time.monotonic() - 60]
        is_rejected = len(self.call_times) >= self.limit
        if self.counts_rejections or not is_rejected:
            self.call_times.append(time.monotonic())
        return Reply("Too many requests, please wait.", status=429) if is_rejected else None

    def build_headers(self):
        remaining_count = self.limit - len(self.call_times)
        headers = {"x-ratelimit-remaining-requests": remaining_count, "x-ratelimit-reset-requests": "1m0s"}
        return headers if self.sends_headers else {}


class DailyQuota(MeteredEndpoint):
    def __init__(self, limit, **settings):
        super().__init__(**settings)
        self.limit = self.remaining_count = limit

    def start_next_day(self):
        self.remaining_count = self.limit

    def build_rejection(self):
        if not self.remaining_count:
            return Reply(status=429, body=DAILY_QUOTA_BODY)
        self.remaining_count -= 1
        return None


class ColdStart(MeteredEndpoint):
    """Fails for `duration_s` from its first call."""

    def __init__(self, duration_s, status=503, headers=None):
        super().__init__()
        self.duration_s, self.ready_at = duration_s, None
        self.rejection = Reply("Starting", status=status, headers=headers or {})

    def build_rejection(self):
        self.ready_at = self.ready_at or time.monotonic() + self.duration_s
        return self.rejection if time.monotonic() < self.ready_at else None
