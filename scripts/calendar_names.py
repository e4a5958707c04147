"""Writes the names of months and weekdays from Babel's copy of the CLDR: python -m scripts.calendar_names

Loading Babel's locales takes seconds, and this table a millisecond.
"""

import json
import re
from pathlib import Path

from babel import Locale

TABLE = Path(__file__).parents[1] / "stillsane/signals/calendar_names.json"
LANGUAGES = (
    "af ar az be bg bn bs ca cs cy da de de_AT el en en_GB es et eu fa fi fil fr ga gl gu he hi"
    " hr hu hy id is it ja ka kk kn ko lt lv mk ml mr ms nb nl pa pl pt ro ru sk sl sq sr sr_Latn sv sw"
    " ta te tr uk ur uz zh zh_Hant"
)


def build_table() -> str:
    months, weekdays = [set() for _ in range(12)], [set() for _ in range(7)]
    for locale in map(Locale.parse, LANGUAGES.split()):
        for name_sets, names, first_number in ((months, locale.months, 1), (weekdays, locale.days, 0)):
            for context in ("format", "stand-alone"):
                for width in ("wide", "abbreviated"):
                    for number, name in names[context][width].items():
                        name_sets[number - first_number].add(name.lower().rstrip(".").removesuffix("-feira"))
    weekdays[6] |= {"星期天", "周天"}

    def join_names(names):
        return " ".join(sorted(name for name in names if not re.search(r"[\d .-]|^[a-z]$", name)))

    document = {
        "source": "Unicode CLDR, under the Unicode License v3. Written by scripts/calendar_names.py",
        "months": [*map(join_names, months)],
        "weekdays": [*map(join_names, weekdays)],
    }
    return json.dumps(document, ensure_ascii=False, indent=1) + "\n"


if __name__ == "__main__":
    TABLE.write_text(build_table(), encoding="utf-8")
