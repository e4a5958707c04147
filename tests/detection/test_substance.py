"""What an answer says or does is DRIFT on the first run. Phrasing and the clock are not."""

import json
from dataclasses import replace
from datetime import timedelta

import pytest

from stillsane.core.sample import Sample
from tests.detection.simulation import (
    Canary,
    get_level,
    join_details,
    make_agent,
    make_constant,
    make_invoice,
    make_mixture,
    make_policy,
    make_topic_endpoints,
)

NOTICE = (
    "Your parcel has left our depot and will reach you by courier. Someone must be at home to sign for it. "
    "{} If nobody opens, the driver leaves a card with the address of the nearest pick-up point."
)
SPANISH_NOTICE = (
    "Su pedido ha salido del almacén y llegará por mensajería. {} Guarde este mensaje hasta recibirlo."
)
CONFIG = "server:\n  port: 80\n  hosts:\n    main: shop\n    spare: backup"


def make_json_endpoint(generate_value):
    return lambda context: json.dumps(generate_value(context))


def make_vector(size, rotation=0.0):
    return make_json_endpoint(
        lambda context: [(-1) ** n * (1 + rotation * (n % 3)) + context.gauss(0, 1e-5) for n in range(size)]
    )


CHANGES = {
    "values trade places in a list": (
        make_constant('[{"seat": "1A", "name": "Kim"}, {"seat": "9F", "name": "Lee"}]'),
        make_constant('[{"seat": "1A", "name": "Lee"}, {"seat": "9F", "name": "Kim"}]'),
        "A value in the JSON changed",
    ),
    "values trade places between calls": (
        make_agent(("move", {"file": "a", "to": "keep"}), ("move", {"file": "b", "to": "bin"})),
        make_agent(("move", {"file": "a", "to": "bin"}), ("move", {"file": "b", "to": "keep"})),
        "A tool is called with other values",
    ),
    "a varying field grows tenfold": (
        make_json_endpoint(lambda context: {"weight": context.randint(200, 900)}),
        make_json_endpoint(lambda context: {"weight": context.randint(2000, 9000)}),
        "weight was typically",
    ),
    "a varying number in prose halves": (
        lambda context: f"The trip takes {context.randint(80, 99)} minutes by train.",
        lambda context: f"The trip takes {context.randint(40, 49)} minutes by train.",
        "the number after “takes” was typically",
    ),
    "one word": (
        make_constant(NOTICE.format("It is insured.")),
        make_constant(NOTICE.format("It is uninsured.")),
        "uninsured",
    ),
    "a unit": (
        make_constant(NOTICE.format("It weighs 4 kg.")),
        make_constant(NOTICE.format("It weighs 4 lb.")),
        "“lb”",
    ),
    "a Spanish negation": (
        make_constant(SPANISH_NOTICE.format("La entrega es gratuita.")),
        make_constant(SPANISH_NOTICE.format("La entrega no es gratuita.")),
        "before “La entrega es gratuita.”; now “La entrega no es gratuita.”",
    ),
    "two names change places": (
        make_constant("Ann owes Bob the rent."),
        make_constant("Bob owes Ann the rent."),
        "other way",
    ),
    "indentation": (make_constant(CONFIG), make_constant(CONFIG.replace("  ", "")), "indented lines"),
    "one line's depth": (
        make_constant(CONFIG),
        make_constant(CONFIG.replace("    spare", "  spare")),
        "line 5 indented by 2",
    ),
    "an amount written as text": (
        make_json_endpoint(lambda context: {"total": f"${context.randint(100, 999)}"}),
        make_json_endpoint(lambda context: {"total": f"${context.randint(10_000, 99_999):,}"}),
        "total was typically",
    ),
    "an opening hour": (
        make_constant("We open at 9 AM."),
        make_constant("We open at 10 AM."),
        "before “We open at 9 AM.”; now “We open at 10 AM.”",
    ),
    "a separator": (make_constant("id;name\n1;Kim"), make_constant("id,name\n1,Kim"), "separated by commas"),
    "another embedding": (make_vector(64), make_vector(64, rotation=0.8), "embed every document again"),
    "a shorter embedding": (make_vector(128), make_vector(64), "64 dimensions"),
}


@pytest.mark.parametrize(("before", "after", "expected_text"), CHANGES.values(), ids=CHANGES)
def test_check_changed_content_is_drift_on_first_run(before, after, expected_text):
    for seed in range(3):
        results = Canary([before, *make_topic_endpoints(4)], seed).check(after)
        assert results.probes[0].level == "drift"
        assert expected_text in join_details(results)


FRENCH_MONTHS = "janvier février mars avril mai juin juillet août septembre octobre novembre décembre"


def make_due_date(format_date):
    return lambda context: f"Livraison : {format_date(context.now + timedelta(days=2))}."


HARMLESS = {
    "a French date": make_due_date(
        lambda day: f"{day.day} {FRENCH_MONTHS.split()[day.month - 1]} {day.year}"
    ),
    "a Korean date": make_due_date(lambda day: f"{day.month}월 {day.day}일"),
    "a Korean weekday": make_due_date(lambda day: f"{'월화수목금토일'[day.weekday()]}요일"),
    "a week": make_due_date(lambda day: f"{day:%G-W%V}"),
    "ctime": make_due_date(lambda day: day.ctime()),
    "a file's name": lambda context: f"Saved as export_{context.now:%Y%m%d_%H%M}.csv",
    "a confidence in percent": lambda context: f"Spam, with {94 + context.now.day % 2}% confidence.",
    "seconds taken": lambda context: f"Done in {context.now.day / 10 + context.random() / 10:.2f} seconds.",
    "a weekday": make_due_date(lambda day: f"{day:%A}"),
    "an order number with the date": lambda context: (
        f"Order {context.now:%Y%m%d}-{context.randrange(9999):04} is in."
    ),
    "a link's signature": lambda context: (
        f"See https://example.com/a?sig={context.getrandbits(99):x}&se={context.now:%s}"
    ),
    "a score's last digit": make_json_endpoint(lambda context: {"score": 0.81 + context.now.day % 2 / 100}),
    "the time taken": make_json_endpoint(
        lambda context: {"elapsed": context.now.day * 100 + context.randrange(30)}
    ),
    "a vector's noise": make_vector(64),
    "a linking word": lambda context: (
        f"All birds lay eggs. {['So', 'Hence,'][context.now.day % 2]} a hen does."
    ),
}


@pytest.mark.parametrize("endpoint", HARMLESS.values(), ids=HARMLESS)
def test_check_clock_dependent_answer_is_never_drift(endpoint):
    canary = Canary([endpoint], 0)
    assert "drift" not in {get_level(canary.check()) for _ in range(8)}


def test_check_greeting_for_another_hour_passes():
    canary = Canary([make_constant("Buenas tardes, su pedido está listo.")], 0)
    assert get_level(canary.check(make_constant("Buenos días, su pedido está listo."))) == "pass"


@pytest.mark.parametrize("form", ["%Hh%M", "%H Uhr", "%I %p", "%H時%M分"])
def test_check_current_time_of_day_passes(form):
    canary = Canary([lambda context: f"Now: {context.now:{form}}"], 0)
    assert get_level(canary.check(days_later=1.3)) == "pass"


def test_check_counter_is_drift_until_ignored():
    def make_counter(state="open"):
        return make_json_endpoint(lambda context: {"visits": context.now.toordinal() % 1000, "state": state})

    canary = Canary([make_counter()], 0)
    runs = [canary.check() for _ in range(4)]
    assert [get_level(run) for run in runs] == ["drift"] * 4
    assert "`ignore: ['$.visits']`" in runs[2].probes[0].moved[0].advice
    canary = Canary([make_counter()], 0, ignore=["$.visits"])
    assert get_level(canary.check()) == "pass"
    assert get_level(canary.check(make_counter("closed"))) == "drift"


def generate_reworded_policy(context):
    return f"Goods may come back to us for {context.choice(['up to ', ''])}30 days, with the money returned."


def test_check_rewording_on_one_probe_warns_until_third_date():
    canary = Canary([make_policy(), *make_topic_endpoints(4)], 0)
    assert [get_level(canary.check(generate_reworded_policy)) for _ in range(3)] == ["warn", "warn", "drift"]


def test_check_corroborated_rewording_is_drift():
    assert get_level(Canary([make_policy()] * 4, 0).check(*[generate_reworded_policy] * 3)) == "drift"
    canary = Canary([lambda context: Sample(text=make_policy()(context), prompt_tokens=90)], 0)
    assert (
        get_level(
            canary.check(lambda context: Sample(text=generate_reworded_policy(context), prompt_tokens=20))
        )
        == "drift"
    )


@pytest.mark.parametrize(
    ("first", "second", "third"),
    [
        (make_policy(), make_policy(days=14), make_policy(days=60)),
        (make_invoice(), make_invoice(total=99), make_invoice(total=5)),
    ],
    ids=["prose", "JSON"],
)
def test_check_extended_baseline_accepts_either_capture_or_a_mix(first, second, third):
    for seed in range(8):
        canary = Canary([first], seed)
        canary.baselines[0] += [replace(item, capture_index=1) for item in canary.draw_samples(second, 20)]
        today = (first, second, make_mixture(first, second, 0.5), make_mixture(first, second, 0.2), third)
        assert [get_level(canary.check(item, force_final_stage=True)) for item in today] == ["pass"] * 4 + [
            "drift"
        ]


def test_check_higher_temperature_reports_more_variety():
    def generate_steady_answer(context):
        ending = context.choice(".!")
        return f"We take returns for 30 days{ending} Bring the receipt along with the goods, please."

    assert "The answers vary more" in join_details(Canary([generate_steady_answer], 0).check(make_policy()))
