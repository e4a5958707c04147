"""Measures the wall time, CPU time and peak memory of a command's process."""

import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from stillsane.core.process import get_user_environment

STILLSANE = (sys.executable, "-m", "stillsane")
# On Linux a child inherits its parent's peak RSS, so the parent must be small.
_LAUNCHER = """
import os, subprocess, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stderr=subprocess.DEVNULL).pid, 0)
wall_s, cpu_s = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
print(os.waitstatus_to_exitcode(status), wall_s, cpu_s, usage.ru_maxrss, file=sys.stderr)
"""


@dataclass(frozen=True)
class Timing:
    exit_code: int
    output: str
    wall_s: float
    cpu_s: float
    memory_mb: float


def time_command(
    command: str,
    directory: Path,
    program: Sequence[str] = STILLSANE,
    variables: Mapping[str, str] | None = None,
) -> Timing:
    environment = {**get_user_environment(), **(variables or {})}
    launcher = [sys.executable, "-ISc", _LAUNCHER, *program, *command.split()]
    result = subprocess.run(launcher, cwd=directory, env=environment, capture_output=True, text=True)
    exit_code, wall_s, cpu_s, memory_kb = result.stderr.split()
    return Timing(int(exit_code), result.stdout, float(wall_s), float(cpu_s), int(memory_kb) / 1024)


def format_medians(timings: Sequence[Timing], exit_codes: Collection[int] = (0,)) -> str:
    assert all(timing.exit_code in exit_codes for timing in timings), timings[0].output
    wall_s, cpu_s = median(timing.wall_s for timing in timings), median(timing.cpu_s for timing in timings)
    return f"{wall_s:7.2f} s {cpu_s:7.2f} s CPU {max(timing.memory_mb for timing in timings):5.0f} MB"
