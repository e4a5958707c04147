"""Runs a command repeatedly, killing it one step later each time, and copies the resulting state.

Usage: kill_at_each_step.py OUTPUT_DIRECTORY COMMAND

A step is a change to the state directory, or a statement of a write to history.
"""

import os
import shutil
import signal
import sqlite3
import sys
from itertools import count
from pathlib import Path

from stillsane.cli import main

STATE = Path(".stillsane")


def install_kill_hooks(last_step):
    steps, connect = count(), sqlite3.connect

    def count_step():
        if next(steps) == last_step:
            os.kill(os.getpid(), signal.SIGKILL)

    def handle_audit_event(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.rmdir") or (event == "open" and arguments[1] == "w")
        if changes and STATE.name in str(arguments[0]):
            count_step()

    def connect_with_trace(*arguments, **options):
        database = connect(*arguments, **options)
        # So that changes spill into the file before the commit, as those of a large run do.
        database.execute("PRAGMA cache_size = 1")
        database.set_trace_callback(
            lambda sql: database.total_changes and "readings" not in sql and count_step()
        )
        return database

    sys.addaudithook(handle_audit_event)
    sqlite3.connect = connect_with_trace


if __name__ == "__main__":
    output_directory, command = Path(sys.argv[1]), sys.argv[2:]
    start = shutil.copytree(STATE, output_directory.with_name("start"))
    # Run once in the parent process, so that each fork inherits the imported modules.
    main(command)
    for last_step in count():
        shutil.rmtree(STATE)
        shutil.copytree(start, STATE)
        if not os.fork():
            install_kill_hooks(last_step)
            os._exit(main(command))
        if not os.WIFSIGNALED(os.wait()[1]):
            break
        shutil.copytree(STATE, output_directory / str(last_step))
