"""The headings of plain text, which has only conventions: a short line that is numbered, underlined or in capitals."""

import re

from leyden.extract.documents.document import Heading

_TITLE_FORMS = (
    r"(?P<number>\d{1,3}(?:\.\d{1,3})*)\.? +[A-Z][^\n]{1,70}",  # 2.1 Limits
    r"(?:Article|Section|Chapter|Appendix|Annex) +\w{1,7}\b[^\n]{0,60}",
    r"[A-Z][A-Z\d ,&/'()-]{3,70}",  # in capitals
    r"#+ [^\n]{1,80}",  # as in Markdown
    r"\w[^\n]{0,80}(?=\n[=~-]{3,}$)",  # underlined
)
_TITLE = re.compile(rf"^[ \t]*(?P<title>{'|'.join(_TITLE_FORMS)})[ \t]*(?:\n[=~-]{{3,}})?(?:\n|\Z)", re.MULTILINE)
_NEARBY = 80  # characters on each side of a line in which a blank line is looked for


def _stands_alone(line: re.Match[str], text: str) -> bool:
    before = text[max(0, line.start() - _NEARBY) : line.start()]
    after = text[line.end() : line.end() + _NEARBY]
    blank_before = not before.strip() or re.search(r"\n\s*\n\Z", before)
    blank_after = re.match(r"\s*\n|\Z", after)
    return bool(blank_before and blank_after)


def find_headings(text: str, has_blank_lines: bool) -> list[Heading]:
    """The text of a PDF has no blank lines between paragraphs, so there a short numbered line is enough."""
    most_words = 12 if has_blank_lines else 7
    headings = []
    for line in _TITLE.finditer(text):
        title, number = line["title"].strip(), line["number"]
        words = len(title.split())
        underlined = "\n" in line[0].rstrip()
        set_off = _stands_alone(line, text) or (number and not has_blank_lines)
        like_a_sentence = words > most_words or title[-1] in ",;:"
        if not underlined and (like_a_sentence or not set_off):
            continue
        level = 2 + number.count(".") if number else 1
        may_be_a_clause = not underlined and (number or words > 4)  # then it stays in the body, to be quoted
        body_start = line.start() if may_be_a_clause else line.end()
        headings.append(Heading(line.start(), body_start, level, title.lstrip("# ")))
    return headings
