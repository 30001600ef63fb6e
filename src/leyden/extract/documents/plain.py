"""The headings of plain text, which has only conventions: numbers, underlining and capitals."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from leyden.extract.documents.document import Heading

_PARAGRAPH = re.compile(r"(?:^[^\S\n]*\S.*(?:\n|\Z))+", re.MULTILINE)
_UNDERLINED = re.compile(
    r"^[ \t]*(?P<title>\w.{0,80})\n[ \t]*(?P<rule>[=~-])(?P=rule){2,}[ \t]*(?:\n|\Z)", re.MULTILINE
)
_NUMBERED = re.compile(r"(?P<label>(?i:article |section |clause |§ ?)?(?P<number>\d{1,3}(?:\.\d{1,3})*)[.:]?)(?:\s+|$)")
_DIVISION = re.compile(r"(?i:article|section|chapter|part|appendix|annex|schedule|exhibit)(?: +[\dA-Z]\w{0,6}\b|:)")
_MARKED = re.compile(r"(#{1,6}) +(.{1,80})")
_RUN_IN_TITLE = re.compile(r"[^.:;]{2,70}\.(?=\s)")
# A line in capitals that has one of these says something, or is a part of a sentence.
_CLAUSE = re.compile(r"\b(IS|ARE|NOT|NO|SHALL|WILL|MUST|MAY|CANNOT|HAS|HAVE)\b|^(FOR|OF|TO|AND|OR|BY|IN|WITH)\b")
_MOST_TITLE_WORDS = 12
_MOST_RUN_IN_WORDS = 7
_MOST_LABEL_WORDS = 4
_DIVISION_LEVEL, _CAPITALS_LEVEL, _NUMBER_LEVEL = 1, 2, 5  # underlined ones lie between, by their rules


@dataclass
class _Found:
    start: int
    end: int
    level: int
    title: str
    quotable: bool = False  # it may be a clause, and so stays in the body
    number: tuple[int, ...] = ()
    in_capitals: bool = False


def _follows(number: tuple[int, ...], last: tuple[int, ...]) -> bool:
    """As 3 follows 2 and 2.4, or 2.1 follows 2."""
    *parent, own = number
    if tuple(parent) != last[: len(parent)]:
        return False
    return own == (last[len(parent)] + 1 if len(last) > len(parent) else 1)


def _is_a_title(line: str) -> bool:
    return len(line) <= 80 and len(line.split()) <= _MOST_TITLE_WORDS and line[-1] not in ",;:"


def _run_in_title(rest: str) -> str | None:
    """The short sentence, with its long words in capitals, that opens a numbered paragraph."""
    found = _RUN_IN_TITLE.match(rest)
    words = found[0].split() if found else []
    is_title_case = all(word[0].isupper() or len(word) <= 4 for word in words) and rest[:1].isupper()
    return " ".join(words) if 0 < len(words) <= _MOST_RUN_IN_WORDS and is_title_case else None


class _Numbering:
    """Tells the numbers of sections from those of the lists within them."""

    def __init__(self) -> None:
        self._section: tuple[int, ...] = ()
        self._item: tuple[int, ...] = ()

    def title_of(self, number: tuple[int, ...], label: str, rest: str) -> str | None:
        stands_alone = not rest or (rest[0].isupper() and "\n" not in rest and _is_a_title(rest))
        own_title = rest if stands_alone else _run_in_title(rest)
        is_next = bool(self._section) and _follows(number, self._section)
        is_named = label[0].isalpha() or label[0] == "§"
        in_a_list = bool(self._item) and _follows(number, self._item) and not own_title
        if own_title and (stands_alone or is_next or number[-1] == 1):
            title = f"{label} {own_title}"
        elif (is_named and not rest) or (is_next and len(number) <= len(self._section) and not in_a_list):
            title = label  # it has no title, but it ends the section before it
        else:
            self._item = number
            return None
        self._section, self._item = number, ()
        return title


def _unnumbered(paragraph: re.Match[str]) -> _Found | None:
    line, (start, end) = paragraph[0].strip(), paragraph.span()
    if "\n" in line or not _is_a_title(line):
        return None
    if marked := _MARKED.fullmatch(line):
        return _Found(start, end, len(marked[1]), marked[2])
    is_long = len(line.split()) > _MOST_LABEL_WORDS
    if _DIVISION.match(line) and line[0].isupper():
        return _Found(start, end, _DIVISION_LEVEL, line, quotable=is_long)
    if line.isupper() and line[0].isalpha() and len(line) > 3 and not _CLAUSE.search(line) and line[-1] not in ".!":
        return _Found(start, end, _CAPITALS_LEVEL, line, quotable=is_long, in_capitals=True)
    return None


def _candidates(text: str) -> Iterator[_Found]:
    numbering = _Numbering()
    rules: list[str] = []  # in the order in which they come, as in reStructuredText
    for paragraph in _PARAGRAPH.finditer(text):
        underlined = list(_UNDERLINED.finditer(text, *paragraph.span()))
        for line in underlined:
            rules += [line["rule"]] * (line["rule"] not in rules)
            yield _Found(*line.span(), _CAPITALS_LEVEL + rules.index(line["rule"]), line["title"].strip())
        if underlined:
            continue
        words = paragraph[0].strip()
        if numbered := _NUMBERED.match(words):
            number = tuple(map(int, numbered["number"].split(".")))
            if title := numbering.title_of(number, numbered["label"], words[numbered.end() :]):
                yield _Found(*paragraph.span(), _NUMBER_LEVEL + len(number), title, quotable=True, number=number)
        elif found := _unnumbered(paragraph):
            yield found


def _nest_capitals(found: list[_Found], text: str) -> None:
    """Capitals between sections 1 and 2 are a part of section 1, unless they stand directly over section 2."""
    numbered = [place for place, one in enumerate(found) if one.number]
    for before, after in pairwise(numbered):
        if _follows(found[after].number, found[before].number):
            for one in found[before + 1 : after]:
                if one.in_capitals and text[one.end : found[after].start].strip():
                    one.level = found[before].level + 1


def find_headings(text: str) -> list[Heading]:
    found = list(_candidates(text))
    _nest_capitals(found, text)
    headings = []
    for one, following in zip(found, [*found[1:], None], strict=False):
        only_a_label = following and following.level > one.level and not text[one.end : following.start].strip()
        quotable = one.quotable or (one.in_capitals and not only_a_label)
        headings.append(Heading(one.start, one.start if quotable else one.end, one.level, one.title))
    return headings
