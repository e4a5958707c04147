"""Decides when failed runs are an outage. `outcomes` has one character for each run, oldest first."""

import re

MEASURED = "."
FAILED = "x"
# One or more runs with no recorded outcome.
UNKNOWN = "?"

MAX_OUTCOMES = 10
MIN_FLAKY_FAILURE_STREAKS = 3
# After this many measured runs in a row, the remaining outcomes are no longer likely to be flaky.
FLAKY_RECOVERY_RUNS = 4


def append_outcome(outcomes: str, *, failed: bool) -> str:
    return (outcomes + (FAILED if failed else MEASURED))[-MAX_OUTCOMES:]


def is_flaky(outcomes: str) -> bool:
    return len(re.findall(f"{FAILED}+", outcomes)) >= MIN_FLAKY_FAILURE_STREAKS


def is_inconclusive(outcomes: str) -> bool:
    """Return True if unknown outcomes leave open whether a failure is isolated or recurring."""
    return UNKNOWN in outcomes and FAILED * 2 not in outcomes


def is_outage_started(outcomes: str) -> bool:
    return outcomes.endswith((FAILED * 2, UNKNOWN + FAILED)) or (
        outcomes.endswith(FAILED) and is_flaky(outcomes)
    )


def is_outage_resolved(outcomes: str, *, was_flaky: bool) -> bool:
    """One measured run resolves an outage, unless the probe is or may be flaky."""
    run_count = FLAKY_RECOVERY_RUNS if was_flaky or is_inconclusive(outcomes) else 1
    return outcomes.endswith(MEASURED * run_count)
