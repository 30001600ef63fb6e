"""Markdown. Its own text is what the model gets, unless its reader would be shown something else."""

import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token

from leyden.extract.documents.document import Document, Heading
from leyden.extract.documents.html.reader import read_html

_FRONT_MATTER = re.compile(r"---\n(?:[\w-]+:.*\n(?:[ -].*\n)*)+---\n")
_MISLEADING_TAG = re.compile(r"<!--|<(?:del|s|strike|sup|sub|script|style|table)\b|<[^>]*\b(?:hidden|style)\b", re.I)


def _reads_otherwise(tokens: Sequence[Token]) -> bool:
    """Whether it has struck-out, raised or hidden text, or items that are shown with other numbers."""
    next_numbers: list[int | None] = []  # of the lists that are open
    for token in tokens:
        if token.type in ("ordered_list_open", "bullet_list_open"):
            next_numbers.append(int(token.attrs.get("start", 1)) if token.tag == "ol" else None)
        elif token.type in ("ordered_list_close", "bullet_list_close"):
            next_numbers.pop()
        elif token.type == "list_item_open" and (number := next_numbers[-1]) is not None:
            if int(token.info) != number:
                return True
            next_numbers[-1] = number + 1
        for part in (token, *(token.children or ())):
            if part.type == "s_open" or (part.type.startswith("html") and _MISLEADING_TAG.search(part.content)):
                return True
    return False


def read_markdown(text: str) -> Document:
    body = text
    if front_matter := _FRONT_MATTER.match(text):  # blanked, or its last line would be an underlined heading
        body = "\n" * front_matter[0].count("\n") + text[front_matter.end() :]
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = parser.parse(body)
    if _reads_otherwise(tokens):
        return read_html(parser.renderer.render(tokens, parser.options, {}))
    line_starts = [0, *(newline.end() for newline in re.finditer("\n", text)), len(text)]
    headings = []
    for n, token in enumerate(tokens):
        if token.type == "heading_open" and token.map and token.level == 0:  # not inside a list or a quotation
            first_line, end_line = token.map
            title = " ".join(tokens[n + 1].content.split())
            headings.append(Heading(line_starts[first_line], line_starts[end_line], int(token.tag[1]), title))
    return Document(text, headings)
