"""diff, history --run and --html, on runs that the real commands stored."""

import json
import re
import shutil
from itertools import cycle

from tests.cli.support import get_probe_levels
from tests.fakes.provider import Reply
from tests.render.test_untrusted_text import HOSTILE, Page, assert_inert_in_a_log

PROBES = [{"id": name, "prompt": name} for name in ("agent", "invoice", "policy")]


def build_responder(*, amount=20, total="12.5", days=30):
    openings = cycle(["Return it", "Renvoyez-le déjà", "Send it back"])
    return lambda prompt: {
        "agent": lambda: Reply("Done.", tool_calls=[("verify_user", {}), ("refund", {"amount": amount})]),
        "invoice": lambda: f'{{"total": {total}}}',
        "policy": lambda: f"{next(openings)} within {days} days.",
    }[prompt]()


def test_diff_of_baseline_versions_shows_text_fields_tools_and_the_edit(cli, workspace, provider):
    workspace.write_config({"probes": PROBES})
    provider.answer = build_responder()
    workspace.run("baseline")
    workspace.write_config({"probes": [*PROBES[:2], {**PROBES[2], "system": "Be strict."}]})
    provider.answer = build_responder(amount=2000, total='"12.5"', days=14)
    workspace.run("baseline")
    provider.requests.clear()

    process = workspace.run("diff", "v1", "v2")
    assert process.returncode == 0
    assert process.stdout.startswith("DRIFT: 3 of 3 probes changed")
    assert re.search(r"before +(.+) within 30 days\.\n +now +\1 within 14 days\.", process.stdout)
    for words in ("total as a string", "{+2000+}", "{+Be strict.+}"):
        assert words in process.stdout

    as_json = workspace.run("diff", "v1", "baseline", "--json").stdout
    assert set(get_probe_levels(json.loads(as_json)).values()) == {"drift"}
    for environment in (
        {"TZ": "Asia/Kathmandu", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONHASHSEED": "1"},
        {"TZ": "America/Adak", "LC_ALL": "C.UTF-8", "PYTHONIOENCODING": "latin-1", "PYTHONHASHSEED": "2"},
    ):
        for arguments, expected in ((["baseline", "--json"], as_json), (["v2"], process.stdout)):
            assert workspace.start("diff", "v1", *arguments, env=environment).communicate()[0] == expected

    only_invoice = ("diff", "v1", "v2", "--probe", "invoice", "--fail-on")
    assert workspace.run(*only_invoice, "contract").returncode == 1
    assert workspace.run(*only_invoice, "tools,cost").returncode == 0
    missing = workspace.run("diff", "v1", "v3")
    assert (missing.returncode, "There is v1, v2." in missing.stderr) == (3, True)
    assert provider.requests == []


def test_diff_of_two_small_runs_names_the_difference(cli, workspace, provider, tmp_path):
    workspace.write_config({"probes": PROBES})
    for amount in (20, 2000):
        provider.answer = build_responder(amount=amount)
        workspace.run("baseline")
        assert workspace.run_json("check")["level"] == "pass"

    provider.answer = build_responder(amount=5)
    workspace.run("check", "--label", "staging")

    download = tmp_path / "download"
    shutil.copytree(workspace.state, download / "state", ignore=shutil.ignore_patterns("baselines"))
    workspace.path = download
    report = workspace.run_json("diff", "previous", "last", "--state-dir", "state", "--fail-on", "tools")
    assert get_probe_levels(report) == {"agent": "warn", "invoice": "pass", "policy": "pass"}
    assert "refund.amount was typically 20 before, 2,000 now" in report["probes"][0]["moved"][0]["detail"]
    assert report["exit_code"] == 1

    answers = workspace.run("history", "--run", "last", "--state-dir", "state").stdout
    assert re.search(
        r'(\d+) of \1 +Done\.\n +calls +verify_user\(\{\}\)\n +calls +refund\(\{"amount": 2000', answers
    )


def test_cli_hostile_answer_is_escaped(workspace, provider):
    workspace.write_config({"probes": PROBES[:1]})
    workspace.run("baseline")
    provider.answer = lambda prompt: Reply(" ".join(HOSTILE), model=HOSTILE[3] + HOSTILE[8])

    check_process = workspace.run("check", "--html", "report.html")
    assert check_process.returncode == 1
    assert "@everyone" in check_process.stdout
    for command in ("history --run last", "history --probe agent", "diff v1 last --markdown"):
        assert_inert_in_a_log(workspace.run(*command.split()).stdout)
    assert_inert_in_a_log(check_process.stdout)

    page = Page((workspace.path / "report.html").read_text(encoding="utf-8"))
    assert "<script>alert(1)</script>" in page.text
    assert "1 probe, 1 run" in page.text
    assert not {"script", "img", "link", "iframe", "a"} & {tag for tag, _ in page.structure}
