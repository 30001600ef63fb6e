"""What plain text can say of raised, lowered and numbered things, so that every format says it alike."""

import re

TICKED, UNTICKED = "☑", "☐"
BULLET = "-"
SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_RAISED = str.maketrans("0123456789+-\u2212()", f"{SUPERSCRIPTS}⁺⁻⁻⁽⁾")
_LOWERED = str.maketrans("0123456789+-\u2212()", "₀₁₂₃₄₅₆₇₈₉₊₋₋₍₎")
_NUMERIC = re.compile(r"[0-9+\u2212()-]+")
_READS_AS_IT_STANDS = re.compile(r"(?i:st|nd|rd|th|er|re|ème|e|tm)|\[.*\]|\(.*\)|\W*")
_ROMAN = (
    (1000, "m"), (900, "cm"), (500, "d"), (400, "cd"), (100, "c"), (90, "xc"), (50, "l"), (40, "xl"), (10, "x"),
    (9, "ix"), (5, "v"), (4, "iv"), (1, "i"),
)  # fmt: skip
# What begins an item of a list, with the space after it.
ITEM_MARKER = re.compile(
    r"(?P<bullet>[-*+•◦▪▫■●○‣·\u2013☐☑☒])\s+"
    r"|(?P<opening>\()?(?P<count>\d{1,3}(?:\.\d{1,3})*|[a-zA-Z]|[ivxlIVXL]{2,7}|[a-z]{2}(?=\)))(?P<closing>[.)])\s+"
    r"|(?P<decimal>\d{1,3}(?:\.\d{1,3})+)\s+(?![a-z%])"
)


def _shifted(text: str, digits: dict[int, int], sign: str) -> str:
    core = text.strip()
    if _NUMERIC.fullmatch(core):
        shown = core.translate(digits)
    elif _READS_AS_IT_STANDS.fullmatch(core):
        shown = core
    else:
        shown = f"{sign}({core})"
    return text.replace(core, shown, 1)


def raised(text: str) -> str:
    """10³, and never 103."""
    return _shifted(text, _RAISED, "^")


def lowered(text: str) -> str:
    return _shifted(text, _LOWERED, "_")


def roman(number: int) -> str:
    if not 0 < number < 4000:
        return str(number)
    letters = ""
    for value, spelling in _ROMAN:
        times, number = divmod(number, value)
        letters += spelling * times
    return letters


def alphabetic(number: int) -> str:
    """a to z, and then aa, ab and so on."""
    if number < 1:
        return str(number)
    letters = ""
    while number:
        number, place = divmod(number - 1, 26)
        letters = chr(ord("a") + place) + letters
    return letters
