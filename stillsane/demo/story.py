"""A baseline, a clean check, a silent change and its detection, in a temporary directory."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from shutil import copyfile
from tempfile import TemporaryDirectory

from stillsane.commands.baseline import BaselineOptions, run_baseline
from stillsane.commands.check import CheckOptions, run_check
from stillsane.config.loader import load_project
from stillsane.config.secrets import Secrets
from stillsane.core.errors import StillsaneError
from stillsane.core.report import Report
from stillsane.demo.provider import serve_mock_provider
from stillsane.render.content import build_document
from stillsane.render.document import Document
from stillsane.render.expectations import build_expectations_section
from stillsane.render.sentences import format_headline

CONFIG = Path(__file__).with_name("stillsane.yaml")


def run_story(narrate: Callable[[str], None], show: Callable[[Document], None]) -> None:
    """Raises unless every step has the result that the narration states."""
    with TemporaryDirectory(prefix="stillsane-demo-") as directory, serve_mock_provider() as provider:
        project = load_project(copyfile(CONFIG, Path(directory, CONFIG.name)))
        secrets = Secrets(project.config, provider.environ)

        narrate("1. A support assistant, here a local mock, words every answer afresh. Record a baseline.")
        captured = run_baseline(project, secrets, BaselineOptions()).report
        _require_result(captured.level == "pass", "a baseline", captured)
        answer_count = sum(result.samples for result in captured.probes)
        title = f"Saved {answer_count} answers to {len(captured.probes)} test prompts, called probes."
        listing = build_expectations_section(captured.probes, verbose=True)
        show(Document(None, title, [listing]))

        narrate("\n2. The next morning, the answers are worded differently and say the same.")
        show(_build_check_document(clean := run_check(project, secrets, CheckOptions())))
        _require_result(clean.level == "pass", "a clean check", clean)

        narrate("\n3. The provider changes the model. Its name is the same, and no call fails.")
        provider.has_changed = True
        show(_build_check_document(changed := run_check(project, secrets, CheckOptions())))
        _require_result(_has_only_the_reversal(changed), "the reversed statement to be caught", changed)
        _require_result(
            all(model.changed for model in changed.models), "proof that the model changed", changed
        )

    narrate(
        "\nThe assistant now tells customers that a deletion can be undone. Nobody wrote a test for that:"
    )
    narrate("the baseline did. The model's token probabilities prove that the provider changed the model.")
    narrate("To watch your own endpoint, run `stillsane init`.")


def _build_check_document(report: Report) -> Document:
    """Omit the next steps, whose commands need the temporary directory."""
    return replace(build_document(report), next_steps=())


def _has_only_the_reversal(report: Report) -> bool:
    deletion, refund = report.probes
    is_quoted = any(
        "cannot be undone" in (change.before or "") and "can be undone" in (change.now or "")
        for change in deletion.moved
    )
    return deletion.level == "drift" and is_quoted and refund.level == "pass"


def _require_result(condition: bool, expected: str, report: Report) -> None:
    if not condition:
        causes = dict.fromkeys(result.error.problem for result in report.probes if result.error)
        raise StillsaneError(
            " ".join([f"The demo expected {expected}, and got {format_headline(report)}.", *causes]),
            "Check that programs here may connect to 127.0.0.1. If they may, please report this as a bug.",
        )
