"""Whether a quote gives the numbers and dates of its record."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from leyden.extract.documents.typography import SUPERSCRIPTS
from leyden.extract.records.dates import dates_in
from leyden.extract.records.schema import leaves

_SCALES = {"thousand": 3, "k": 3, "million": 6, "m": 6, "mn": 6, "mio": 6, "billion": 9, "bn": 9, "trillion": 12}
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)%])[-\u2212\u2013(])?(?P<currency>[$€£¥] ?)?"
    r"(?P<digits>\d{1,3}(?:[ \u00a0\u202f'\u2019]\d{3})+(?:[.,]\d+)?(?!\d)|\d+(?:[.,]\d+)*|(?<![\w.])\.\d+)"
    rf"(?P<power>⁻?[{SUPERSCRIPTS}]{{1,2}})?"
    rf"(?: ?(?P<scale>{'|'.join(_SCALES)})s?\b)?(?P<percent> ?(?:%|per ?cent\b))?",
    re.IGNORECASE,
)
_ORDINARY = str.maketrans(f"{SUPERSCRIPTS}⁻", "0123456789-")
_WRITTEN_SCALE = re.compile(r"(?<=\d) (thousand|million|billion|trillion)", re.IGNORECASE)


def _readings(digits: str) -> Iterator[Decimal]:
    """1,200 is taken for thousands, and 1,20 for a fraction. 1.200 may be either."""
    digits = re.sub(r"[^\d.,]", "", digits)
    if re.fullmatch(r"(?!0)\d{1,3}(,\d\d)*(,\d{3})+(\.\d+)?|\d*\.?\d+", digits):
        yield Decimal(digits.replace(",", ""))
    if re.fullmatch(r"(?!0)\d{1,3}(\.\d{3})+(,\d+)?|\d+,(\d\d?|\d{4,})|(0|\d{4,}),\d+", digits):
        yield Decimal(digits.replace(".", "").replace(",", "."))


def _values(number: re.Match[str]) -> set[Decimal]:
    """All that it may stand for."""
    values = set(_readings(number["digits"])) or set(map(Decimal, re.findall(r"\d+", number["digits"])))
    if number["power"]:  # or the mark of a footnote, unless the base is ten
        values = {value ** int(number["power"].translate(_ORDINARY)) if value == 10 else value for value in values}
    if number["scale"]:  # a field may count in millions, and m may be metres
        values |= {value.scaleb(_SCALES[number["scale"].lower()]) for value in values}
    if number["percent"]:
        values |= {value / 100 for value in values}
    negated = {-value for value in values}
    return values if not number["sign"] else values | negated if number["sign"] == "(" else negated


def _in_digits(text: str) -> str:
    """With English words for numbers written as digits."""
    from text_to_num import alpha2digit

    return " ".join(str(alpha2digit(_WRITTEN_SCALE.sub(r"\1", text), "en", 0)).split())


def unsupported_fields(record: dict[str, Any], quote: str) -> list[str]:
    """Those with a number or a date, also inside a text, that the quote does not give."""
    spellings = (" ".join(quote.split()), _in_digits(quote))
    dates = {date for text in spellings for date in dates_in(text)[0]}
    numbers = {value for text in spellings for number in _NUMBER.finditer(text) for value in _values(number)}

    def is_supported(value: object) -> bool:
        if isinstance(value, bool):
            return True
        if not isinstance(value, str):
            return Decimal(str(value)) in numbers
        own_dates, rest = dates_in(re.sub(r"T00:00(:00)?(Z|\+00:00)?", "", value))
        return (not own_dates or bool(own_dates & dates)) and all(_values(n) & numbers for n in _NUMBER.finditer(rest))

    return list(dict.fromkeys(name for name, value in leaves(record) if not is_supported(value)))
