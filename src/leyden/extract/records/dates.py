"""The dates that a text gives in full."""

import re
from contextlib import suppress
from datetime import date
from functools import cache

_LANGUAGES = ("en", "de", "fr", "es", "pt", "it", "nl", "sv", "da", "pl", "cs", "ru", "uk", "tr")
_DAY = r"(?P<day>\d{1,2})(?:st|nd|rd|th|er|º|\.)?"
_MONTH = r"(?P<month>[^\W\d_]{3,12})\.?"
_YEAR = r"(?P<year>\d{4})"
_FORMS = [
    re.compile(rf"(?<![\d.]){form}(?!\d)", re.IGNORECASE)
    for form in (
        rf"{_YEAR} ?[-/.年년] ?(?P<month>\d\d?) ?[-/.月월] ?(?P<day>\d\d?)",
        rf"{_DAY}[ -](?:day of |of |de )?{_MONTH},?[ -](?:de )?{_YEAR}",
        rf"\b{_MONTH} (?:the )?{_DAY},? {_YEAR}",
        r"(?P<day>\d\d?)[-/.] ?(?P<month>\d\d?)[-/.] ?(?P<year>\d{4}|\d\d)",
        r"(?P<month>\d\d?)[-/](?P<day>\d\d?)[-/](?P<year>\d{4}|\d\d)",
    )
]


@cache
def _months() -> dict[str, int]:
    """Where languages share a name, the earlier one's counts."""
    from babel.dates import get_month_names

    months = {"sept": 9}
    for language in _LANGUAGES:
        for width in ("wide", "abbreviated"):
            for number, name in get_month_names(width, locale=language).items():
                months.setdefault(name.lower().rstrip("."), number)
    return months


def dates_in(text: str) -> tuple[set[date], str]:
    """Those that it may mean, of which 01/02/2027 gives two; and the text without them."""
    found, rest = set(), text
    for match in (match for form in _FORMS for match in form.finditer(text)):
        month = int(match["month"]) if match["month"].isdigit() else _months().get(match["month"].lower(), 0)
        year = int(match["year"])
        with suppress(ValueError):
            found |= {
                date(one, month, int(match["day"])) for one in ([year] if year > 99 else [1900 + year, 2000 + year])
            }
            rest = rest.replace(match[0], " ")
    return found, rest
