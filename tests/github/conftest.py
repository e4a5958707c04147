from datetime import UTC, datetime, timedelta

import pytest
from time_machine import travel

from tests.github.shop import Shop


@pytest.fixture
def new_shop(tmp_path, monkeypatch):
    """A repository with a config and no baseline."""
    monkeypatch.setattr("stillsane.http.retry.sleep", (waits := []).append)
    monkeypatch.setattr("stillsane.github.baseline_delivery.WRITE_PAUSE_S", 0)
    with Shop(tmp_path) as shop:
        shop.waits = waits
        yield shop


@pytest.fixture(scope="session")
def baseline_files(tmp_path_factory):
    with Shop(tmp_path_factory.mktemp("shop")) as shop, travel("2026-01-01"):
        job = shop.dispatch(command="baseline", deliver="none")
    assert job.exit_code == 0, job.log
    paths = job.workspace.glob(".stillsane/baselines/*/*/v1/*")
    return {path.relative_to(job.workspace).as_posix(): path.read_text() for path in paths}


@pytest.fixture
def shop(new_shop, baseline_files):
    """A repository with a config, and baselines on the default branch."""
    new_shop.repository.push(baseline_files)
    return new_shop


@pytest.fixture
def on_day(time_machine):
    """Moves the clock to the scheduled time on a day of March 2027, or after."""

    def set_day(day):
        time_machine.move_to(datetime(2027, 3, 1, 6, 17, tzinfo=UTC) + timedelta(days=day - 1))

    set_day(1)
    return set_day
