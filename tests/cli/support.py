"""Builds small probe suites and fake replies, and reads JSON reports."""

from collections import defaultdict
from itertools import cycle


def build_probe_configs(*ids, **settings):
    """Return a probe for each id, with the id as its prompt."""
    return [{"id": probe_id, "prompt": probe_id, **settings} for probe_id in ids]


def capture_baselines(workspace, *ids, config=None, **settings):
    workspace.write_config({"probes": build_probe_configs(*ids, **settings), **(config or {})})
    process = workspace.run("baseline")
    assert process.returncode == 0, process.stdout + process.stderr
    workspace.provider.requests.clear()


def cycle_replies(*replies):
    """Cycle through `replies` separately for each prompt, so that the order of calls has no effect."""
    cycles = defaultdict(lambda: cycle(replies))
    return lambda prompt: next(cycles[prompt])


def reply_to_probe(probe, reply):
    """Return `reply` for `probe`, and `OK` for the other probes."""
    return lambda prompt: reply if prompt == probe else "OK"


def get_probe_levels(report):
    return {result["probe"]: result["level"] for result in report["probes"]}


def get_signal_levels(result):
    return {(change["signal"], change["level"]) for change in result["moved"]}
