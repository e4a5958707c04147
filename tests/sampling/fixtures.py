from collections.abc import Iterator
from fnmatch import fnmatch

import pytest

from stillsane.config.loader import load_project
from stillsane.config.secrets import Secrets
from stillsane.sampling.sampler import Sampler
from tests.fakes.provider import Reply
from tests.sampling.clock import simulate_time


@pytest.fixture
def collect(workspace):
    """Loads a real config and draws `count` samples of each probe, in this process."""

    def collect(probes, count=1, *, env=None, limits=None, **target):
        settings = workspace.build_target(**target)
        if settings.get("type") in ("claude_code", "command"):
            del settings["base_url"]
        workspace.write_config({"targets": [settings], "probes": probes})
        project = load_project(workspace.path / "stillsane.yaml")
        with Sampler(Secrets(project.config, workspace.env | (env or {})), **(limits or {})) as sampler:
            return sampler.collect([(pair, count) for pair in project.select_pairs()])

    return collect


@pytest.fixture
def simulated_time(monkeypatch, provider):
    """For a test in this process whose outcome depends on delays and deadlines."""
    return simulate_time(monkeypatch, provider)


@pytest.fixture
def routes(provider):
    """Maps "METHOD /path" below the base address to a reply, a function of the request, or an iterator."""
    table = {}

    def build_reply(prompt):
        request = provider.requests[-1]
        called = f"{request.method} {request.path.removeprefix('/v1')}"
        reply = next((reply for pattern, reply in table.items() if fnmatch(called, pattern)), None)
        reply = reply(request) if callable(reply) else next(reply) if isinstance(reply, Iterator) else reply
        return Reply(body=reply) if isinstance(reply, dict) else reply or Reply("Not found", status=404)

    provider.answer = build_reply
    return table


@pytest.fixture
def attempt(collect, provider):
    """The batch that comes of asking once and getting this reply."""

    def collect_once(reply, probe=None, **target):
        provider.answer = lambda prompt: reply
        return collect([{"id": "p", "prompt": "Hi", **(probe or {})}], **target)[0]

    return collect_once


@pytest.fixture
def read(attempt):
    """The sample that is read from this reply."""

    def read(reply, probe=None, **target):
        batch = attempt(reply, probe, **target)
        assert batch.error is None
        return batch.samples[0]

    return read
