import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stillsane.render.difference import mark_difference

WORDS = st.lists(
    st.sampled_from(["a", "the", "refund", "30", "days", ".", "\n", "退", "款", "{"]), max_size=40
)


def list_changed_texts(before, now, limit=600):
    return [[span.text for span in side if span.changed] for side in mark_difference(before, now, limit)]


def generate_prose(seed, size=100_000):
    rng = random.Random(seed)
    return " ".join(f"word{rng.randrange(3000)}" for _ in range(size // 9))


@pytest.mark.parametrize(
    ("before", "now", "removed", "added"),
    [
        ("Return it within 30 days.", "Return it within 14 days.", ["30"], ["14"]),
        ("You can return it.", "You cannot return it.", ["can"], ["cannot"]),
        ('{"total": 12.5}', 'Sure: {"total": 12.5} Done.', [], ["Sure:", "Done."]),
        ('{"total": 12.5}', '{"total": 12.75}', ["12.5"], ["12.75"]),
        ("spam", "It is spam, I think", [], ["It is", ", I think"]),
        ("您可以在三十天内退货。", "您可以在十四天内退货。", ["三十"], ["十四"]),
        ("คืนสินค้าได้ภายในสามวัน", "คืนสินค้าได้ภายในแปดวัน", ["สาม"], ["แปด"]),
        ("yes", "Well then, yes, as I said", [], ["Well then,", ", as I said"]),
        (
            "We are sorry that nothing can be done.",
            "It is great that you asked us.",
            ["We are sorry that nothing can be done"],
            ["It is great that you asked us"],
        ),
        ("same", "same", [], []),
        ("", "something", [], ["something"]),
    ],
)
def test_mark_difference_marks_only_changed_words(before, now, removed, added):
    assert list_changed_texts(before, now) == [removed, added]


def test_mark_difference_long_text_retains_each_change():
    first, second, third = generate_prose(1, 40_000), generate_prose(2, 40_000), generate_prose(3, 20_000)
    before, now = f"{first} thirty {second} can {third}", f"{first} fourteen {second} cannot {third}"

    assert list_changed_texts(before, now) == [["thirty", "can"], ["fourteen", "cannot"]]
    rendered = "".join(span.text for span in mark_difference(before, now, 600)[1])
    assert f"{first[-30:]} fourteen {second[:30]}" in rendered
    assert len(rendered) < 400
    assert set(rendered.replace("…", " ").split()) <= set(now.split())


def test_mark_difference_long_insertion_retains_later_change():
    body = generate_prose(1)
    removed, added = list_changed_texts(f"{body} yes", f"{'Preamble. ' * 2000}{body} no")
    assert (removed, added[-1]) == (["yes"], "no")


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (generate_prose(1), generate_prose(2)),
        ("a " * 50_000, "a b " * 25_000),
        ("x" * 100_000, "y" * 100_000),
        ("\n" * 9999, ""),
    ],
    ids=["unrelated", "repetitive", "one word", "blank lines"],
)
def test_mark_difference_output_is_bounded(before, now):
    for side in mark_difference(before, now, 600):
        rendered = "".join(span.text for span in side)
        assert len(rendered) < 1200
        assert rendered.count("\n") < 50


@settings(derandomize=True, deadline=None)
@given(WORDS, WORDS)
def test_mark_difference_spans_rebuild_both_texts(old, new):
    texts = " ".join(old), " ".join(new)
    sides = mark_difference(*texts, limit=10_000)

    assert tuple("".join(span.text for span in side) for side in sides) == texts
    retained = ["".join("".join(span.text for span in side if not span.changed).split()) for side in sides]
    assert retained[0] == retained[1]
