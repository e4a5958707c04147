"""Times a check of 200 probes whose answers come from jobs of two seconds, each in a session of its own.

The lower bound is the jobs' total duration divided by the concurrency.
Run it as `python -m benchmarks.jobs`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.timing import time_command
from stillsane.targets.web_client import WebClient
from tests.fakes.provider import FakeProvider, Reply

TARGET = {
    "name": "app",
    "type": "http",
    "setup": [{"path": "/threads", "save": {"thread": "id"}}],
    "path": "/threads/{{thread}}/messages",
    "save": {"job": "job_id"},
    "teardown": [{"method": "DELETE", "path": "/threads/{{thread}}"}],
    "response_path": "text",
}
POLL = {"path": "/jobs/{{job}}", "until": {"status": "done"}}
SETTINGS = {
    "defaults": {},
    "every: 1s": {"poll": POLL | {"every": "1s"}},
    "concurrency: 100": {"concurrency": 100},
}


class JobQueue(FakeProvider):
    def __init__(self) -> None:
        super().__init__(self._build_reply)
        self.job_s = 0.0
        self.ready_at: list[float] = []

    def _build_reply(self, prompt: str) -> Reply:
        path = self.requests[-1].path
        if path.endswith("/messages"):
            self.ready_at.append(time.monotonic() + self.job_s)
            return Reply(status=202, body={"job_id": len(self.ready_at) - 1})
        if "/jobs/" not in path:
            return Reply(body={"id": f"thread-{len(self.requests)}"})
        is_done = time.monotonic() >= self.ready_at[int(path.rpartition("/")[2])]
        return Reply(body={"status": "done", "text": "Yes."} if is_done else {"status": "running"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--probes", type=int, default=200)
    parser.add_argument("--job-s", type=float, default=2)
    options = parser.parse_args()
    # The baseline is taken with instant jobs, to save minutes, so latency is left out.
    probes = [{"id": f"p{n}", "prompt": f"Question {n}", "ignore": "latency"} for n in range(options.probes)]

    with JobQueue() as app, tempfile.TemporaryDirectory() as name:

        def run(command: str, settings: dict[str, object]) -> tuple[float, float]:
            target = TARGET | {"base_url": app.url, "poll": POLL} | settings
            config = {"embedder": "hashing", "targets": [target], "probes": probes}
            Path(name, "stillsane.yaml").write_text(yaml.safe_dump(config))
            app.ready_at.clear()
            app.requests.clear()
            timing = time_command(command, Path(name))
            assert timing.exit_code == 0, timing.output
            return timing.wall_s, timing.cpu_s

        run("baseline", {"poll": POLL | {"every": "10ms"}})
        app.job_s = options.job_s
        print(f"{'':18} jobs  least s  wall s  ratio   CPU s  first to last request s")
        for label, settings in SETTINGS.items():
            wall_s, cpu_s = run("check", settings)
            jobs = len(app.ready_at)
            min_s = jobs * options.job_s / settings.get("concurrency", WebClient.concurrency[1])
            span_s = app.requests[-1].at - app.requests[0].at
            figures = f"{jobs:5}{min_s:9.1f}{wall_s:8.1f}{wall_s / min_s:7.2f}{cpu_s:8.1f}{span_s:8.1f}"
            print(f"{label:18}{figures}", flush=True)


if __name__ == "__main__":
    main()
