"""The Action, from the baseline's pull request to the issue, on the demo's freely worded answers."""

from stillsane.demo.provider import MockProvider
from tests.github.shop import Shop

QUESTION = "Can I undo deleting a workspace?"


def test_action_with_a_reversed_statement_quotes_it_in_the_issue_and_the_alert(tmp_path):
    with Shop(tmp_path) as shop, MockProvider() as model:
        shop.provider.answer = model.build_answer
        shop.config["probes"] = [{"id": "delete_workspace", "prompt": QUESTION}]
        shop.config["alerts"]["excerpts"] = True
        shop.push_config()
        job = shop.dispatch(command="baseline")
        assert job.exit_code == 0, job.log
        [pull] = shop.github.pulls
        assert "What the baseline expects" in pull["body"]
        assert "cannot be undone.”" in pull["body"]
        shop.repository.push(
            {
                path.relative_to(job.workspace).as_posix(): path.read_text()
                for path in job.workspace.glob(".stillsane/baselines/*/*/*/*")
            }
        )
        assert shop.run().report["level"] == "pass"

        model.has_changed = True
        assert shop.run().report["level"] == "drift"

        body = shop.github.issues[-1]["body"]
        [message] = shop.hooks.list_payloads("slack")
        for text in (body, str(message)):
            assert QUESTION in text
            assert (
                text.index("A statement was reversed")
                < text.index("cannot be undone")
                < text.index("can be undone")
            )
