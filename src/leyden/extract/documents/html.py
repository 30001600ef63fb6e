"""The visible text of HTML, in paragraphs, and its headings."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from leyden.extract.documents.document import Document, Heading, UnreadableError
from leyden.extract.documents.encoding import decode

if TYPE_CHECKING:
    from bs4 import BeautifulSoup

_BLOCKS = {
    *("p", "div", "section", "article", "main", "header", "footer", "aside", "blockquote", "pre", "hr", "figure"),
    *("table", "ul", "ol", "dl", "li", "dt", "dd", "caption", "figcaption", "details", "summary", "address"),
}
_UNSEEN = {"script", "style", "template", "noscript", "title", "nav", "svg"}
_SEPARATORS = {"br": "\n", "tr": "\n", "td": " | ", "th": " | "}
_PARAGRAPH_BREAK = "\n\n"


def _parse(data: bytes) -> "BeautifulSoup":
    from bs4 import BeautifulSoup, ParserRejectedMarkup
    from bs4.dammit import EncodingDetector

    declared = (EncodingDetector.find_declared_encoding(data, is_html=True) or "").lower()
    # `decode` finds Unicode by itself, and browsers read the other labels as Windows-1252.
    western = declared in ("", "iso-8859-1", "latin1", "us-ascii") or declared.startswith("utf")
    try:
        return BeautifulSoup(decode(data, "cp1252" if western else declared), "html.parser")
    except (ParserRejectedMarkup, LookupError):
        raise UnreadableError("its HTML or its character set cannot be read") from None


def _paragraphs(tree: "BeautifulSoup") -> Iterator[tuple[int, str]]:
    """Each one's level as a heading, or 0, and its text. There is no recursion, since tags may nest very deeply."""
    from bs4 import Tag
    from bs4.element import NavigableString

    open_pre_tags = 0
    pending: list[str] = []
    stack: list[tuple[object, bool]] = [(tree, False)]  # a tag is met twice: as it opens, and as it closes
    while stack:
        node, closing = stack.pop()
        if type(node) is NavigableString:  # its subclasses are comments and the like
            pending.append(node if open_pre_tags else re.sub(r"[ \t\n\f]+", " ", node))
            continue
        if not isinstance(node, Tag) or node.name in _UNSEEN or node.has_attr("hidden"):
            continue
        if node.name == "pre":
            open_pre_tags += -1 if closing else 1
        level = int(node.name[1]) if re.fullmatch("h[1-6]", node.name) else 0
        if level or node.name in _BLOCKS or (closing and node is tree):
            text = "".join(pending).strip()
            pending.clear()
            if node.name != "pre":
                text = re.sub(" +", " ", re.sub(" *\n *", "\n", text))
            if text:
                yield (level if closing else 0), text
        if not closing:
            pending.append(_SEPARATORS.get(node.name, ""))
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(node.contents))


def read_html(data: bytes) -> Document:
    texts, headings = [], []
    start = 0
    for level, text in _paragraphs(_parse(data)):
        texts.append(text)
        if level:
            headings.append(Heading(start, start + len(text), level, " ".join(text.split())))
        start += len(text) + len(_PARAGRAPH_BREAK)
    if not texts:
        raise UnreadableError("it holds no text")
    return Document(_PARAGRAPH_BREAK.join(texts), headings, converted=True)
