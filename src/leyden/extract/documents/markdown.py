"""The headings of Markdown."""

import re

from leyden.extract.documents.document import Document, Heading

_FRONT_MATTER = re.compile(r"---\n(?:[\w-]+:.*\n(?:[ -].*\n)*)+---\n")


def read_markdown(text: str) -> Document:
    from markdown_it import MarkdownIt

    body = text
    if front_matter := _FRONT_MATTER.match(text):  # blanked, or its last line would be an underlined heading
        body = "\n" * front_matter[0].count("\n") + text[front_matter.end() :]
    line_starts = [0, *(newline.end() for newline in re.finditer("\n", text)), len(text)]
    tokens = MarkdownIt("commonmark").disable("inline").parse(body)
    headings = []
    for n, token in enumerate(tokens):
        if token.type == "heading_open" and token.map and token.level == 0:  # not inside a list or a quotation
            first_line, end_line = token.map
            title = " ".join(tokens[n + 1].content.split())
            headings.append(Heading(line_starts[first_line], line_starts[end_line], int(token.tag[1]), title))
    return Document(text, headings)
