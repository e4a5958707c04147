"""Each stored format of a model reference."""

import json
from pathlib import Path

import pytest

from stillsane.verification.reference import ReferenceStore
from tests.verification.models import Model


def install_reference(site, name, line_end="\n"):
    site.configure(concurrency=1)
    (directory := site.cli.state / "baselines/prod/_model").mkdir(parents=True)
    text = Path(__file__).with_name(f"reference-{name}.json").read_text()
    (directory / "v1.json").write_text(text, newline=line_end)
    return json.loads(text)


@pytest.mark.parametrize(
    ("name", "line_end", "shift", "expected"),
    [
        ("format-1", "\n", 0.08, ["logprobs", "seeded answers"]),
        ("format-1", "\r\n", 0.08, ["logprobs", "seeded answers"]),
        ("format-2", "\n", 3, ["the distribution of short answers"]),
    ],
)
def test_reference_stored_format_still_verifies(site, name, line_end, shift, expected):
    install_reference(site, name, line_end)
    reply = {"reasoning_tokens": 10 if name == "format-2" else None}
    models = Model(reply=reply), Model(reply=reply, shift=shift)
    unchanged, changed = (site.check(model=model)["models"][0] for model in models)
    assert (unchanged["changed"], changed["changed"], unchanged["evidence"]) == (False, True, expected)


def test_reference_store_format_2_saves_every_loaded_value(site):
    stored = install_reference(site, "format-2")
    store = ReferenceStore(site.cli.state)
    assert json.loads(store.save("prod", store.load("prod", 1)).read_text()) == stored
