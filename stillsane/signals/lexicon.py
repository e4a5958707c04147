"""The word lists that statements are read with.

A word in no list is a term, so an unlisted language is compared more strictly and never less.
"""

# ruff: noqa: RUF001, SIM905
import re

NEGATIONS = frozenset(
    """not no never none nothing nobody neither nor cannot without non unable
    nicht kein keine keinen keinem keiner keines nie niemals nichts ohne
    pas jamais aucun aucune sans nunca ningún ninguna ninguno sin nada jamás não nenhum nenhuma sem
    mai nessun nessuna nessuno senza niet geen nooit zonder inte ikke ingen aldrig ej ei
    bez nem nu değil yok tidak bukan jangan không не нет ні без нельзя никогда δεν μην όχι
    لا ليس لن لم غير לא אין नहीं मत""".split()
)
# For scripts that do not put spaces around a negation.
NEGATION_PATTERN = re.compile(
    "ません|ない|なく|不|没|沒|無|无|未|非(?!常)|禁止|ไม่|ห้าม|않|못|없|불가|아니|아닙"
)

# Articles, auxiliaries, pronouns, intensifiers and connectives. Exchanging them changes no fact.
FUNCTION_WORDS = frozenset(
    """a an the this that these those there here it its they them their we us our you your i me my he him
    his she her who whom whose which what where when how why am is are was were be been being do does did
    have has had will would shall can could may might wo ca get gets got of to in on at by for from with as
    into about and or but if so then than thus hence therefore however also too just very really quite
    simply actually indeed because since while though although yet still now well additionally moreover
    furthermore besides consequently accordingly otherwise instead overall finally basically essentially
    please note let like such each any some other another again something anything
    everything provided certainly
    der die das den dem des ein eine einen einem einer eines ist sind wird werden hat haben und oder aber
    auch daher deshalb somit außerdem zudem jedoch denn dann dass es sie wir ihr ihre im zu zum zur von mit
    für auf bitte le la les un une du de est sont et ou mais donc ainsi alors aussi que qui ce cette il elle
    vous nous votre dans pour par avec au aux ne el los las una son está y o pero así entonces además por
    para con su sus del en lo gli uno è sono e ma quindi dunque inoltre che di della per os um uma são mas
    portanto também com het een zijn maar dus ook van voor""".split()
)
# A short statement with one of these is a greeting or a sign-off.
COURTESY_PATTERN = re.compile(
    r"[!?！？]\W*$|\b(?:hope|thanks?|welcome|enjoy|wish|glad|happy|regards|feel free|(?:let|tell) (?:me|us)"
    r"|hesitate|anything else|danke|gerne|grüße|merci|hésitez|gracias|espero|grazie|obrigad[oa])\b",
    re.IGNORECASE,
)
