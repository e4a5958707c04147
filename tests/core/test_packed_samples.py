"""Packing must change no sample and no verdict."""

from datetime import UTC, datetime

from hypothesis import given
from hypothesis import strategies as st

from stillsane.core.packed_samples import MIN_PACKED_CHARACTERS, pack_samples
from stillsane.core.sample import Sample, ToolCall
from tests.cli.support import capture_baselines, cycle_replies


@given(st.lists(st.text(min_size=1), min_size=1, max_size=4))
def test_pack_samples_long_texts_returns_equal_sequence(texts):
    samples = [
        Sample(
            text=text * (MIN_PACKED_CHARACTERS // len(text) + 1),
            tool_calls=(ToolCall(name=text),),
            at=datetime(2027, 1, 1, tzinfo=UTC),
            reply_id=text,
        )
        for text in texts
    ]
    packed = pack_samples(samples)
    assert packed is not samples
    assert (list(packed), len(packed), packed[-1], packed[1:]) == (
        samples,
        len(samples),
        samples[-1],
        samples[1:],
    )


def test_check_packed_baseline_passes_and_then_quotes_change(cli):
    filler = "".join(f"Clause {number} covers item {number * 7}.\n" for number in range(220))
    assert 20 * len(filler) > MIN_PACKED_CHARACTERS
    cli.provider.answer = cycle_replies(f"{filler}A refund cannot be undone.")
    capture_baselines(cli, "refunds")
    assert cli.run_json("check")["level"] == "pass"
    cli.provider.answer = cycle_replies(f"{filler}A refund can be undone.")
    [result] = cli.run_json("check")["probes"]
    assert result["level"] == "drift"
    assert "A refund cannot be undone." in result["moved"][0]["detail"]
    assert result["before"]["text"].startswith("Clause 0")
