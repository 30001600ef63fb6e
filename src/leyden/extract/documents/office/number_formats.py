"""A cell's value as its number format shows it: 7.5%, and not 0.075. Separators are the English ones."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|(?i:general)|[0#?.,]*[0#?][0#?.,]*(?:[eE][+-]0+)?|.', re.DOTALL)
_DIGITS = re.compile(r"[0#?.,]*[0#?]")
_CONDITION = re.compile(r"\[([<>=]+)(-?[\d.]+)\]")
_EXCELS_DIGITS = 15
_WIDE = Context(prec=400, rounding=ROUND_HALF_UP)


def _sections(number_format: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _section_for(value: Decimal, sections: list[list[str]]) -> tuple[list[str], bool]:
    """And whether a minus sign must be added."""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, tokens)), None) for tokens in sections]
    if not any(conditions):
        place = 1 if value < 0 else 2 if value == 0 else 0
        return (sections[place], False) if place and place < len(sections) else (sections[0], value < 0)
    for tokens, condition in zip(sections, conditions, strict=True):
        relation = condition and "<=>"[1 + int(value.compare(Decimal(condition[2])))]
        if not condition or (relation and relation in condition[1]):
            return tokens, value < 0
    return ["General"], value < 0


def _literal(token: str) -> str:
    if token[0] == "[":
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""  # a currency, or else a colour
    if token[0] in "_*":  # padding
        return ""
    return token.strip('"') if token[0] == '"' else token.removeprefix("\\")


def _digits(value: Decimal, pattern: str) -> str:
    pattern, _, exponent = pattern.upper().partition("E")
    value = value.scaleb(-3 * (len(pattern) - len(pattern.rstrip(","))))  # each comma at the end is a thousand
    whole, _, fraction = pattern.rstrip(",").partition(".")
    if exponent:
        return f"{value:.{len(fraction)}E}"
    rounded = value.quantize(Decimal(1).scaleb(-len(fraction)), context=_WIDE)
    before, _, after = f"{rounded:{',' if ',' in whole else ''}f}".partition(".")
    before = before.zfill(whole.count("0")) if before != "0" or "0" in whole else ""
    after = after.rstrip("0").ljust(fraction.count("0"), "0")
    return f"{before}.{after}" if after else before


def _number(value: Decimal, number_format: str) -> str:
    tokens, needs_a_sign = _section_for(value, _sections(number_format))
    size = abs(value).scaleb(2 * tokens.count("%"))
    patterns = [token for token in tokens if _DIGITS.match(token)]
    if "/" in tokens or "@" in tokens or (len(patterns) > 1 and set("".join(patterns)) - set("0#")):
        return f"{value.normalize():f}"  # a fraction, or the like: the value itself misleads nobody
    spread = list(_digits(size, "".join(patterns))) if len(patterns) > 1 else []  # as in a telephone number
    parts = []
    for token in reversed(tokens):
        if token.lower() == "general":
            parts.append(f"{size.normalize():f}")
        elif not _DIGITS.match(token):
            parts.append(_literal(token))
        elif len(patterns) == 1 and not spread:
            parts.append(_digits(size, token))
        else:
            taken = len(spread) if len(patterns) == 1 else len(token)
            parts.append("".join(spread[-taken:]))
            spread[-taken:] = []
            patterns = patterns[:-1] if spread else ["", ""]
    return "-" * needs_a_sign + "".join(reversed(parts)).strip()


def shown(value: object, number_format: str) -> str:
    """Dates are written as 2027-03-01, since their order on a screen depends on the reader's country."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(Decimal(f"{value:.{_EXCELS_DIGITS}g}"), number_format)
    if isinstance(value, datetime):
        return (
            value.isoformat(" ", "seconds").removesuffix(":00") if "h" in number_format.lower() else f"{value:%Y-%m-%d}"
        )
    if isinstance(value, time):
        return value.isoformat("seconds").removesuffix(":00")
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, date):
        return value.isoformat()
    return "" if value is None or number_format == ";;;" else str(value)
