"""A changed model in the Action: from the first reference to the end of its incident."""

import pytest

from tests.github.shop import Shop
from tests.verification.models import Model


@pytest.mark.parametrize("has_probes", [True, False])
def test_action_changed_model_opens_issue_that_new_reference_closes(tmp_path, has_probes):
    with Shop(tmp_path) as shop:
        shop.provider.verify = Model()
        shop.config["targets"][0]["verify_model"] = True
        shop.config["alerts"]["fail_on_warn"] = True
        if not has_probes:
            del shop.config["probes"]
        shop.push_config()
        assert shop.dispatch(command="baseline", deliver="commit").exit_code == 0
        assert shop.dispatch().outputs["level"] == "pass"

        shop.provider.verify = Model(shift=0.08)
        assert [shop.dispatch().outputs["level"] for _ in range(2)] == ["warn"] * 2
        [issue] = shop.github.issues
        assert "token probabilities moved" in issue["body"]

        shop.provider.requests.clear()
        recapture = shop.dispatch(command="baseline", deliver="commit", **{"model-only": "true"})
        assert (recapture.exit_code, shop.provider.requests) == (0, [])
        assert [shop.dispatch().outputs["level"] for _ in range(2)] == ["pass"] * 2
        assert (issue["state"], shop.events) == ("closed", ["drift.detected", "drift.resolved"])
