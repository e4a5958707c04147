"""A shop's repository with two probes, its model provider, and its alert channels."""

import re
import shlex

import yaml

from tests.fakes.github_runner import ROOT, FakeRunner
from tests.fakes.github_server import FakeWebhook
from tests.fakes.provider import FakeProvider, Reply

KEY = "sk-shop-0123456789abcdef"
BASELINE_ANSWERS = {"invoice": '{"total": 12.5}', "refunds": "You can return it within 30 days."}
CHANGED_ANSWERS = {
    "invoice": 'Certainly! Here it is: {"total": 1250}',
    "refunds": "Sorry, after 3 days sales are final.",
}
MAIN_WORKFLOW = "stillsane/importers/templates/workflow.yml"


class Shop(FakeRunner):
    def __init__(self, directory, **options):
        super().__init__(directory, **options)
        self.answers = dict(BASELINE_ANSWERS)
        # Further fields of every reply, such as `status` or `model`.
        self.reply = {}
        self.provider = self.enter_context(FakeProvider(self._build_reply))
        self.hooks = self.enter_context(FakeWebhook())
        self.env = {
            "SHOP_URL": self.provider.url,
            "SHOP_KEY": KEY,
            "WEBHOOK": f"{self.hooks.url}/hooks/webhook-T0PS3CRET",
            "SLACK": f"{self.hooks.url}/hooks/slack-T0PS3CRET",
        }
        target = {"name": "prod", "base_url": "${SHOP_URL}", "model": "m", "api_key_env": "SHOP_KEY"}
        self.config = {
            "targets": [target | {"type": "openai_compatible", "retries": 0, "verify_model": False}],
            "probes": [
                {"id": name, "prompt": f"{name} question", "baseline_samples": 10}
                for name in BASELINE_ANSWERS
            ],
            "embedder": "hashing",
            "alerts": {"webhook": "${WEBHOOK}", "slack_webhook": "${SLACK}"},
        }
        self.push_config()

    def _build_reply(self, prompt):
        return Reply(self.answers[prompt.split()[0]], **{"prompt_tokens": 40} | self.reply)

    def push_config(self, branch="main", path="stillsane.yaml"):
        return self.repository.push({path: yaml.safe_dump(self.config, sort_keys=False)}, branch)

    def set_drift(self, *probes):
        """Serve changed answers for `probes`, and baseline answers for the rest."""
        self.answers = BASELINE_ANSWERS | {probe: CHANGED_ANSWERS[probe] for probe in probes}

    def open_pull_request(self, branch="feature"):
        self.push_config(branch)
        return self.github.add_pull(branch)

    def rename(self, old, new, branch="main"):
        next(probe for probe in self.config["probes"] if probe["id"] == old)["id"] = new
        self.push_config(branch)

    def install(self, *sources):
        """Copies workflows of this project into the shop's repository."""
        names = {"workflow.yml": "stillsane.yml"}
        paths = [ROOT / source for source in sources]
        self.repository.push(
            {f".github/workflows/{names.get(path.name, path.name)}": path.read_text() for path in paths}
        )

    def run_gh_command(self, markdown, **extra_options):
        """Dispatch the workflow as the `gh` command in `markdown` would."""
        file, *words = shlex.split(re.search(r"```sh\n +gh workflow run (.+)", markdown)[1])
        options = list(zip(words[::2], words[1::2], strict=True))
        fields = dict(value.split("=", 1) for option, value in options if option == "-f")
        return self.dispatch(
            workflow=file, branch=dict(options).get("--ref", "main"), **fields, **extra_options
        )

    def list_versions(self, branch="main"):
        """Each baseline in the branch, as `target/probe/version`."""
        matches = (re.search(r"baselines/(.*)/samples", name) for name in self.repository.list_files(branch))
        return {match[1] for match in matches if match}

    @property
    def events(self):
        return [payload["event"] for payload in self.hooks.list_payloads("webhook")]
