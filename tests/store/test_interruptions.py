"""A kill, a full disk or a second run leaves the old state or the new one, never a mix."""

import resource
import shutil
import subprocess
import sys
from pathlib import Path

from stillsane.store.baselines import BaselineStore
from stillsane.store.history import History
from stillsane.store.recorder import RunStore
from tests.cli.support import capture_baselines, cycle_replies


def collect_killed_states(workspace, command):
    output_directory = workspace.path.parent / "killed"
    script = [sys.executable, Path(__file__).with_name("kill_at_each_step.py"), output_directory, command]
    subprocess.run(script, cwd=workspace.path, env=workspace.env, check=True, stdout=subprocess.DEVNULL)
    return sorted(output_directory.iterdir(), key=lambda path: int(path.name))


def list_latest_versions(state):
    store = BaselineStore(state)
    return [store.load_latest(*key).version for key in store.list_keys()]


def count_rows(state):
    with History(state).open_snapshot() as database:
        tables = ("runs", "results", "memories")
        return tuple(database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables)


def test_baseline_killed_at_any_step_is_saved_for_all_probes_or_none(cli):
    capture_baselines(cli, "a", "b", samples=4)

    states = collect_killed_states(cli, "baseline")

    assert {tuple(list_latest_versions(state)) for state in states} <= {(1, 1), (2, 2)}
    partial_state = next(state for state in states if len(list(state.glob("baselines/*/*/v2"))) == 1)
    shutil.rmtree(cli.state)
    partial_state.rename(cli.state)
    assert cli.run("baseline").returncode == 0
    assert list_latest_versions(cli.state) == [2, 2]


def test_check_killed_at_any_step_is_recorded_fully_or_not_at_all(cli):
    capture_baselines(cli, "a", "b", samples=4)
    cli.run("check")

    states = collect_killed_states(cli, "check")

    assert {count_rows(state) for state in states} == {(1, 2, 2), (2, 4, 2)}
    for runs in map(RunStore, states):
        assert all(len(runs.load(run_id).samples) == 2 for run_id in runs.list_ids())


def test_commands_on_full_disk_lose_no_baseline_history_or_verdict(workspace):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))

    capture_baselines(workspace, "a")
    workspace.run("check")
    before = workspace.read_state_files()
    workspace.provider.answer = cycle_replies("Something else")
    options = {"preexec_fn": fill_disk, "env": {"PYTHONDONTWRITEBYTECODE": "1"}}

    baseline, check = workspace.run_json("baseline", **options), workspace.run_json("check", **options)

    assert baseline["error"]["problem"].startswith("No baseline was written.")
    assert (check["exit_code"], len(check["notes"])) == (1, 2)
    assert count_rows(workspace.state) == (1, 1, 1)
    # The failed capture adds only its checkpoint.
    assert {
        path: data for path, data in workspace.read_state_files().items() if "partial-baselines" not in path
    } == before


def test_concurrent_commands_all_save_their_results(workspace):
    capture_baselines(workspace, "a", "b", samples=4)

    processes = [workspace.start(command) for command in ("baseline", "baseline", "check", "check")]

    assert [(process.communicate()[1], process.returncode) for process in processes] == [("", 0)] * 4
    assert list_latest_versions(workspace.state) == [3, 3]
    assert count_rows(workspace.state)[:2] == (2, 4)
    assert len(RunStore(workspace.state).list_ids()) == 2
