import random
from datetime import UTC, datetime

import pytest
import time_machine

from tests.cli.support import build_probe_configs
from tests.verification.models import Model


class Site:
    """A project whose target `prod` has its model verified."""

    def __init__(self, cli):
        self.cli, self.provider = cli, cli.provider
        self.provider.verify = Model()

    def configure(self, *ids, **target):
        config = {"targets": [self.cli.build_target(**{"verify_model": True, "retries": 0, **target})]}
        self.cli.write_config(config | ({"probes": build_probe_configs(*ids)} if ids else {}))

    def capture_baseline(self, *ids, model=None, **target):
        self.provider.verify = model or Model()
        self.configure(*ids, **target)
        report = self.run("baseline")
        assert report["exit_code"] == 0, report
        return report

    def run(self, *arguments, day=1, model=None, **options):
        self.provider.verify = model or self.provider.verify
        self.provider.verifications.clear()
        self.provider.requests.clear()
        with time_machine.travel(datetime(2030, 3, day, 6, tzinfo=UTC)):
            return self.cli.run_json(*arguments, **options)

    def check(self, *arguments, **options):
        return self.run("check", *arguments, **options)

    def list_references(self):
        return sorted(path.name for path in self.cli.state.glob("baselines/*/_model/*"))


@pytest.fixture
def site(cli):
    random.seed(0)
    return Site(cli)
