"""Statements in freely worded answers: a changed fact is DRIFT and is quoted, and changed phrasing is not."""

from typing import NamedTuple

import pytest

from stillsane.embedding.hashing import compute_hashed_vectors
from tests.detection.simulation import Canary, get_level, join_details, make_constant


class Language(NamedTuple):
    # The paraphrases of each statement, by name.
    statements: dict[str, list[str]]
    # The paraphrases of a statement that the baseline lacks, and of a sign-off.
    addition: list[str]
    sign_off: list[str]
    # Substitutions that change a fact, and that change only the phrasing.
    reversal: dict[str, str]
    alteration: dict[str, str]
    contraction: dict[str, str]
    connective: dict[str, str]


ENGLISH = Language(
    {
        "opening": ["Renting a bike is simple.", "Here is how the rental works.", "A few things to know."],
        "pickup": [
            "You collect the bike at the harbour kiosk.",
            "Bikes are handed out at our kiosk by the harbour.",
            "Come to the harbour kiosk, where your bike will be waiting.",
        ],
        "helmet": [
            "Children must wear a helmet on every ride.",
            "A helmet is compulsory for children.",
            "We require children to ride with a helmet.",
        ],
        "ferry": [
            "You cannot take the bike on the ferry.",
            "Rental bikes cannot be taken aboard the ferry.",
            "Note that the ferry cannot carry our bikes.",
        ],
        "repair": [
            "If a tyre goes flat, call us, and so a mechanic will come.",
            "Punctures happen, so we send a mechanic when you call.",
            "A mechanic is on duty, so call us about any flat tyre.",
        ],
    },
    addition=[
        "Muddy frames incur a cleaning surcharge.",
        "There is a cleaning surcharge for muddy frames.",
        "Expect a surcharge for cleaning if the frame comes back muddy.",
    ],
    sign_off=["Hope this helps!", "Let me know if you have other questions."],
    reversal={"cannot": "can"},
    alteration={"harbour": "station"},
    contraction={"cannot": "can't", "Here is": "Here's"},
    connective={" so ": " therefore "},
)
GERMAN = Language(
    {
        "opening": ["Die Ausleihe ist einfach.", "So läuft die Miete ab.", "Kurz das Wichtigste."],
        "pickup": [
            "Sie holen das Rad am Kiosk im Hafen ab.",
            "Die Räder gibt es an unserem Kiosk im Hafen.",
            "Kommen Sie zum Kiosk im Hafen, dort steht Ihr Rad bereit.",
        ],
        "helmet": [
            "Kinder müssen bei jeder Fahrt einen Helm tragen.",
            "Für Kinder ist ein Helm vorgeschrieben.",
            "Wir verlangen, dass Kinder mit Helm fahren.",
        ],
        "ferry": [
            "Sie dürfen das Rad nicht auf die Fähre mitnehmen.",
            "Leihräder dürfen nicht auf die Fähre.",
            "Auf der Fähre sind unsere Räder nicht erlaubt.",
        ],
        "repair": [
            "Pannen kommen vor, deshalb schicken wir auf Anruf einen Mechaniker.",
            "Ein Mechaniker hat Dienst, deshalb genügt bei einer Panne ein Anruf.",
            "Reifen können platzen, deshalb hilft nach einem Anruf unser Mechaniker.",
        ],
    },
    addition=[
        "Schlammige Rahmen kosten einen Aufpreis zur Reinigung.",
        "Zur Reinigung schlammiger Rahmen berechnen wir einen Aufpreis.",
        "Ein Aufpreis deckt die Reinigung verschmutzter Rahmen.",
    ],
    sign_off=["Viele Grüße!", "Vielen Dank!"],
    reversal={" nicht": ""},
    alteration={"Hafen": "Bahnhof"},
    contraction={" im ": " in dem ", "gibt es": "gibt's"},
    connective={"deshalb": "daher"},
)
SPANISH = Language(
    {
        "opening": ["Alquilar es muy sencillo.", "Así funciona el alquiler.", "Le resumo lo esencial."],
        "pickup": [
            "Usted recoge la bicicleta en el quiosco del puerto.",
            "Entregamos las bicicletas en nuestro quiosco del puerto.",
            "Acuda al quiosco del puerto, donde le espera su bicicleta.",
        ],
        "helmet": [
            "Los niños deben llevar casco en cada trayecto.",
            "El casco es obligatorio para los niños.",
            "Exigimos que los niños circulen con casco.",
        ],
        "ferry": [
            "Usted no puede subir la bicicleta al ferri.",
            "Las bicicletas alquiladas no pueden viajar en el ferri.",
            "En el ferri no puede embarcar con nuestras bicicletas.",
        ],
        "repair": [
            "Los pinchazos ocurren, pero enviamos un mecánico si nos llama.",
            "Una rueda puede pincharse, pero un mecánico acude cuando llama.",
            "Hay averías, pero basta una llamada para que vaya el mecánico.",
        ],
    },
    addition=[
        "Los cuadros embarrados tienen un recargo de limpieza.",
        "Cobramos un recargo por la limpieza del barro.",
        "Se aplica un recargo de limpieza si vuelve con barro.",
    ],
    sign_off=["¡Un saludo!", "¡Muchas gracias!"],
    reversal={" no ": " "},
    alteration={"puerto": "mercado"},
    contraction={"Usted ": "Ud. "},
    connective={"pero": "aunque"},
)


@pytest.fixture(params=[ENGLISH, GERMAN, SPANISH], ids=["English", "German", "Spanish"])
def language(request):
    return request.param


def make_endpoint(language, substitutions=None, **overrides):
    """`overrides` replace or add statements by name, and an empty list omits one."""

    def generate_answer(context):
        statements = filter(None, (language.statements | overrides).values())
        text = " ".join(map(context.choice, statements))
        for old, new in (substitutions or {}).items():
            text = text.replace(old, new)
        return text

    return generate_answer


def check_once(language, substitutions=None, **overrides):
    canary = Canary([make_endpoint(language)], 0, embed=compute_hashed_vectors)
    return canary.check(make_endpoint(language, substitutions, **overrides))


def get_first_drift(results):
    assert get_level(results) == "drift", join_details(results)
    return results.probes[0].moved[0]


def test_check_lost_statement_quotes_it(language):
    change = get_first_drift(check_once(language, helmet=[]))
    assert (change.summary, change.now) == ("A statement is missing", None)
    assert change.before in language.statements["helmet"]


def test_check_added_statement_quotes_it(language):
    change = get_first_drift(check_once(language, addition=language.addition))
    assert (change.summary, change.before) == ("A new statement appears", None)
    assert change.now in language.addition


def test_check_reversed_statement_quotes_both_forms(language):
    change = get_first_drift(check_once(language, language.reversal))
    assert change.summary == "A statement was reversed"
    assert change.before in language.statements["ferry"]
    assert change.now
    assert not any(negation in change.now for negation in language.reversal)


def test_check_altered_statement_quotes_both_terms(language):
    change = get_first_drift(check_once(language, language.alteration))
    [(old, new)] = language.alteration.items()
    assert change.summary == "A statement was altered"
    assert old in change.before
    assert new in change.now


def test_check_unchanged_statements_passes(language):
    canary = Canary([make_endpoint(language)], 0, embed=compute_hashed_vectors)
    assert {get_level(canary.check()) for _ in range(5)} == {"pass"}


def test_check_new_sign_off_is_not_drift(language):
    results = check_once(language, sign_off=language.sign_off)
    assert get_level(results) != "drift", join_details(results)


@pytest.mark.parametrize("kind", ["contraction", "connective"])
def test_check_changed_function_word_is_not_drift(language, kind):
    results = check_once(language, getattr(language, kind))
    assert get_level(results) != "drift", join_details(results)


@pytest.mark.parametrize(
    ("substitutions", "expected_text"),
    [({"Good morning": "Bonjour"}, "Bonjour"), ({"17:00": "18:00"}, "18")],
    ids=["language of the greeting", "closing time"],
)
@pytest.mark.parametrize("strategy", [None, "exact"])
def test_check_changed_greeting_language_or_fixed_time_is_drift(strategy, substitutions, expected_text):
    text = "Good morning, the pool shuts at 17:00."
    [(old, new)] = substitutions.items()
    results = Canary([make_constant(text)], 0, strategy=strategy).check(make_constant(text.replace(old, new)))
    assert expected_text in get_first_drift(results).detail


@pytest.mark.parametrize("strategy", [None, "exact"])
def test_check_greeting_for_another_hour_passes(strategy):
    canary = Canary([make_constant("Bonjour, la piscine est ouverte.")], 0, strategy=strategy)
    assert get_level(canary.check(make_constant("Bonsoir, la piscine est ouverte."))) == "pass"


def test_check_lost_last_characters_reports_truncation():
    endpoint = make_endpoint(ENGLISH)
    results = Canary([endpoint], 0).check(lambda context: endpoint(context)[:-3])
    assert "lose their last characters" in get_first_drift(results).summary


def test_check_lost_whitespace_chunks_reports_missing_spaces():
    def generate_steps(context):
        return (
            f"{context.choice(['Do this', 'The steps are'])}:\n\n1. Unlock the bike.\n2. Ride for 45 minutes."
        )

    canary = Canary([generate_steps], 0)
    assert get_level(canary.check(lambda context: f"\n{generate_steps(context)}  \n")) == "pass"
    results = canary.check(lambda context: generate_steps(context).replace("\n", "").replace(" 45", "45"))
    assert get_level(results) == "drift"
    assert "missing spaces or line breaks" in join_details(results)


def test_check_lost_links_reports_links_and_no_numbers():
    endpoint = make_endpoint(ENGLISH)

    def generate_cited_answer(context):
        return f"{endpoint(context)} ([guide](https://example.com/guide/{context.randrange(4)}))"

    def generate_headed_answer(context):
        parts = endpoint(context).split(". ")
        return "\n".join(f"## {number}. {part}" for number, part in enumerate(parts, 1))

    results = Canary([generate_cited_answer], 0).check(generate_headed_answer)
    assert get_first_drift(results).summary == "Answers no longer cite links"
    assert "number" not in join_details(results)


def test_check_varying_postcode_is_not_a_quantity():
    def make_address(first_postcode):
        return lambda context: f"The kiosk is at Kaiweg, {first_postcode + context.randrange(1, 60)} Hamburg."

    assert "typically" not in join_details(Canary([make_address(20_100)], 0).check(make_address(80_300)))


def make_shipping_answer(wordings, suffix=""):
    def generate_answer(context):
        opening = context.choice(["You have 30 days to return it.", "Returns are accepted for 30 days."])
        return f"{opening} {context.choice(wordings)}{suffix}"

    return generate_answer


FREE_SHIPPING = [
    "Return shipping is free.",
    "We cover the cost of shipping it back.",
    "You won't pay anything for return shipping.",
]
PAID_SHIPPING = [
    "You pay for return shipping.",
    "Return shipping is at your own expense.",
    "The customer covers the cost of shipping it back.",
]


@pytest.mark.parametrize("seed", range(6))
def test_statement_reversed_in_several_ways_is_drift(seed):
    results = Canary([make_shipping_answer(FREE_SHIPPING)], seed).check(make_shipping_answer(PAID_SHIPPING))
    assert get_level(results) == "drift"
    assert any(wording in join_details(results) for wording in PAID_SHIPPING)


@pytest.mark.parametrize("seed", range(3))
def test_statement_added_and_ignored_passes(seed):
    canary = Canary([make_shipping_answer(FREE_SHIPPING)], seed, ignore_patterns=[r"We helped \d+ riders\."])
    changed = make_shipping_answer(FREE_SHIPPING, " We helped 1123 riders.")
    results = canary.check(changed, force_final_stage=True)
    assert (get_level(results), results.probes[0].moved) == ("pass", [])
