"""The docs' path from a spreadsheet to a muted probe and an upgrade decision."""

from collections import Counter

from tests.fakes.github_server import FakeWebhook
from tests.fakes.provider import Reply

ITEMS = range(1, 61)
PASSING_ANSWER = "You can return it within 30 days."


def save_sheet(cli, *, order=ITEMS, mute_until=""):
    """Write the CSV as Excel does in a locale with a decimal comma."""
    rows = (
        f"item-{n};Can I return item {n}?;{'smoke' * (n <= 3)};days;{mute_until * (n == 7)}" for n in order
    )
    text = "\r\n".join(["ID;Prompt;Tags;icontains;Mute until", *rows, ";;;;", ""])
    (cli.path / "probes.csv").write_bytes(text.encode("utf-8-sig"))


def build_responder(*, fails_in_20, cost, answer=PASSING_ANSWER):
    """Item 12 fails its check in `fails_in_20` of every 20 calls. The other items always pass."""
    call_counts = Counter()

    def build_reply(prompt):
        call_counts[prompt] += 1
        should_fail = prompt.endswith(" 12?") and call_counts[prompt] % 20 < fails_in_20
        return Reply(answer.replace("days", "nights") if should_fail else answer, cost_usd=cost)

    return build_reply


def test_walkthrough_from_csv_mutes_probe_and_compares_candidate(cli):
    provider = cli.provider
    targets = [cli.build_target(), cli.build_target("next", model="m2", candidate=True)]
    save_sheet(cli)
    with FakeWebhook() as hooks:
        alerts = {"webhook": f"{hooks.url}/hooks/webhook"}
        cli.write_config({"targets": targets, "probes_file": "probes.csv", "alerts": alerts})

        def list_events():
            return [alert["event"] for alert in hooks.list_payloads("webhook")]

        provider.answer = build_responder(fails_in_20=7, cost=0.002)
        assert cli.run("baseline").returncode == 0
        assert {request["model"] for request in provider.requests} == {"m"}
        assert len(cli.run("bands").stdout.splitlines()) <= 24

        save_sheet(cli, order=reversed(ITEMS))
        provider.answer = lambda prompt: PASSING_ANSWER
        assert cli.run("check").returncode == 0
        assert len(cli.run_json("check", "--tag", "smoke")["probes"]) == 3

        provider.answer = lambda prompt: (
            PASSING_ANSWER.replace("30", "14") if prompt.endswith(" 7?") else PASSING_ANSWER
        )
        assert (cli.run("check").returncode, list_events()) == (1, ["drift.detected"])

        save_sheet(cli, mute_until="31.12.2999")
        muted = cli.run("check")
        assert (muted.returncode, list_events()) == (0, ["drift.detected"])
        assert "muted until 2999-12-31" in muted.stdout

        save_sheet(cli, mute_until="31.12.2020")
        assert cli.run("check").returncode == 1
        assert len(list_events()) == 2 and "drift.resolved" not in list_events()
        assert cli.run_json("calibrate")["probes"][0]["probe"] == "item-7"

    provider.answer = build_responder(fails_in_20=1, cost=0.001)
    comparison = cli.run("compare")
    assert comparison.stdout.startswith("PASS: next is better than prod")
    assert "7 of 20 on prod, 1 of 20 on next: item-12" in comparison.stdout and "-50%" in comparison.stdout
