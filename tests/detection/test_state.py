"""Stored detector state opens with every value."""

import json
from pathlib import Path

from stillsane.detection.state import DetectorState

FIXTURE = Path(__file__).parents[1] / "fixtures/detector-state-2/state.json"


def test_detector_state_with_expectations_round_trips():
    stored = json.loads(FIXTURE.read_bytes())
    assert DetectorState.model_validate(stored).model_dump(mode="json", exclude_defaults=True) == stored
