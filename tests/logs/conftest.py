import pytest

from stillsane.logs.reader import Log
from stillsane.logs.records import RecordPaths
from tests.logs.shapes import write_log


@pytest.fixture
def log_of(tmp_path):
    return lambda *records, **paths: Log(write_log(tmp_path / "log.jsonl", records), RecordPaths(**paths))


@pytest.fixture
def read(log_of):
    """The one call that the records hold."""

    def read_single_call(*records, **paths):
        [call] = log_of(*records, **paths).iter_calls()
        return call

    return read_single_call
