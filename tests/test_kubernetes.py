"""The CronJob example fits Kubernetes' schema, and its command works as docs/integrations.md says."""

import shutil
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.fakes.github_server import FakeWebhook

EXAMPLE = Path(__file__).parents[1] / "examples/kubernetes"
CLAIM, CRON_JOB = yaml.safe_load_all((EXAMPLE / "cronjob.yaml").read_text())
POD = CRON_JOB["spec"]["jobTemplate"]["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


def test_manifests_match_the_schema_and_run_as_non_root():
    for manifest in (CLAIM, CRON_JOB):
        assert kubernetes_validate.validate(manifest, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(CLAIM | {"spec": {"accessMode": []}}, "1.34", strict=True)
    assert POD["securityContext"]["runAsNonRoot"]
    assert CONTAINER["securityContext"]["readOnlyRootFilesystem"]


def test_cron_job_with_two_targets_writes_only_to_its_volume(cli, tmp_path):
    shutil.copy(EXAMPLE / "stillsane.yaml", cli.path)
    with (cli.path / "stillsane.yaml").open("a") as config:
        config.write("embedder: hashing\n")
    prod, staging = (
        {f"{name}_URL": cli.provider.url, f"{name}_API_KEY": "none"} for name in ("PROD", "STAGING")
    )
    assert cli.run("baseline", env=prod | staging).returncode == 0
    image = cli.read_state_files("..")

    with FakeWebhook() as hooks:
        pod = {variable["name"]: f"{tmp_path}{variable['value']}" for variable in CONTAINER["env"]}
        pod["ALERT_ADDRESS"] = hooks.url.replace("http", "json") + "/hooks/chat"
        cli.provider.answer = lambda _: "Something else entirely."
        assert [cli.run(*CONTAINER["args"], env=pod | prod).returncode for _ in range(2)] == [1, 1]
        assert cli.run("compare", "prod", "staging", env=staging).returncode == 1
        cli.provider.answer = lambda _: "OK"
        for _ in range(2):
            assert (
                cli.run("check", "--target", "staging", "--label", "staging", env=pod | staging).returncode
                == 0
            )

    assert [alert["title"] for alert in hooks.list_payloads("chat")] == [
        "stillsane (prod): New drift in refund_policy on prod."
    ]
    assert cli.read_state_files("..") == image
    for command in ("status --strict", "history --run last", "diff baseline last", "timeline", "calibrate"):
        assert cli.run(*command.split(), "--label", "prod", env=pod).returncode == 0, command
    assert "HISTORY_DIR is not set" in cli.run("check", env=prod | staging).stderr
