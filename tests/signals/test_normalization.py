"""What is cosmetic or always fresh is taken out, and no answer can break the taking out."""

import json
from datetime import UTC, datetime, timedelta, timezone

from hypothesis import given
from hypothesis import strategies as st

from stillsane.config.schema.config import Thresholds
from stillsane.config.schema.probe import Probe
from stillsane.config.schema.target import ModelTarget
from stillsane.core.sample import Sample, ToolCall
from stillsane.detection.engine import compare_samples
from stillsane.detection.results import DetectionInput
from stillsane.render.findings import build_results
from stillsane.signals.json_text import find_json, to_canonical_json
from stillsane.signals.normalization import DateNormalizer

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    scalars | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=8,
)
objects = st.dictionaries(st.text(max_size=4), values, min_size=1, max_size=3)
prose = st.text(st.characters(exclude_characters="{[`~"), max_size=30)
timestamps = st.datetimes(datetime(2020, 1, 1), datetime(2040, 1, 1), timezones=st.just(UTC))
PIECES = [
    *'{}[]":,-/.T \n\\0',
    "```",
    "1e999",
    "NaN",
    "2027",
    "31",
    "99:99",
    "Feb ",
    "-feb4",
    "İ",
    "Monday",
    "9" * 5000,
]
fragments = st.lists(st.sampled_from(PIECES) | st.text(max_size=3) | values.map(json.dumps)).map("".join)


@given(objects, prose, prose, st.sampled_from([None, 2]))
def test_find_json_any_wrapping_or_layout_returns_same_value(value, before, after, indent):
    text = json.dumps(value, indent=indent, sort_keys=True)
    forms = [json.dumps(value), f"```json\n{text}\n```", f"Here: {before}{text}{after}"]
    matches = [find_json(form) for form in forms]
    assert [match.wrapping for match in matches] == ["bare", "fenced", "prose"]
    assert [match.value for match in matches] == [value] * 3
    assert len({to_canonical_json(match.value) for match in matches}) == 1


@given(
    timestamps,
    st.timedeltas(timedelta(0), timedelta(days=300)),
    st.integers(-11, 13),
    st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%A, %B %d, %Y", "%Y-%m-%dT%H:%M:%S", "%I:%M %p"]),
)
def test_normalize_current_time_in_any_zone_returns_same_text(first, later, zone_hours, form):
    normalizer, zone = DateNormalizer(), timezone(timedelta(hours=zone_hours))
    texts = [
        normalizer.normalize(f"As of {at.astimezone(zone):{form}}.", at) for at in (first, first + later)
    ]
    assert texts[0] == texts[1]


@given(timestamps, st.integers(2, 300))
def test_normalize_other_date_on_same_day_stays_different(at, days):
    normalizer = DateNormalizer()
    texts = [normalizer.normalize(f"Due {due:%Y-%m-%d}.", at) for due in (at, at + timedelta(days=days))]
    assert texts[0] != texts[1]


@given(fragments, fragments, timestamps)
def test_compare_samples_any_two_answers_returns_valid_result(before, now, at):
    def build_samples(text):
        return [Sample(text=text, tool_calls=[ToolCall(name="f", arguments=text)], at=at)] * 8

    subject = DetectionInput(
        Probe(id="p", checks=["valid_json"]), ModelTarget(name="prod"), build_samples(before)
    )
    [result] = build_results(compare_samples([subject], [build_samples(now)], Thresholds(), None)).probes
    assert 0 < result.p_value <= 1
    assert before != now or (result.p_value, result.level) == (1, "pass")
    assert result.model_dump_json()


def test_normalize_chinese_weekday_between_spaces_follows_clock():
    normalizer, first = DateNormalizer(), "星期三 2027-01-06 送达"
    assert normalizer.normalize(first, datetime(2027, 1, 6, 12, tzinfo=UTC)) == first
    assert normalizer.normalize("星期四 2027-01-07 送达", datetime(2027, 1, 7, 12, tzinfo=UTC)) == first
