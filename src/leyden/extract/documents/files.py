"""Files as text. Offsets count the characters of that text: without a BOM, and with each line ended by one \\n."""

import io
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from leyden.errors import LeydenError

MOST_FILE_MIB = 256
MARKER = "extraction.sqlite"  # in a folder of results, which is never read as documents
_FORMS = {
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    **dict.fromkeys((".txt", ".text", ".rst", ""), "text"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    ".pdf": "pdf",
}
_BLOCKS = {
    *("p", "div", "section", "article", "main", "header", "footer", "aside", "blockquote", "pre", "hr", "figure")
}
_BLOCKS |= {"table", "ul", "ol", "dl", "li", "dt", "dd", "caption", "figcaption", "details", "summary", "address"}
_UNSEEN = {"script", "style", "template", "noscript", "title", "nav", "svg"}


class UnreadableError(LeydenError):
    pass


@dataclass(frozen=True)
class Heading:
    start: int
    end: int  # where its body begins
    level: int
    title: str


@dataclass(frozen=True)
class Document:
    text: str
    headings: list[Heading]
    page_starts: list[int] = field(default_factory=list)
    converted: bool = False  # its text is not the file's own


def _walk(root: Path) -> list[Path]:
    """A folder that cannot be listed, or is a link, is among the files, so that it is reported."""
    found: list[Path] = []
    for folder, folders, names in os.walk(root, onerror=lambda error: found.append(Path(str(error.filename)))):
        folders[:] = [name for name in folders if name[0] != "." and not os.path.exists(f"{folder}/{name}/{MARKER}")]  # noqa: PTH110
        names += [name for name in folders if Path(folder, name).is_symlink()]
        found.extend(Path(folder, name) for name in names if name[0] != ".")
    return found


def find(paths: Sequence[Path]) -> Iterator[Path]:
    """Each file once, in a fixed order. In a folder, hidden files and earlier results are passed over."""
    if missing := [path for path in paths if not path.exists()]:
        raise LeydenError(f"{missing[0]} does not exist.")
    seen: set[Path] = set()
    for path in paths:
        for file in sorted(_walk(path)) if path.is_dir() else [path]:
            if (real := Path(os.path.realpath(file))) not in seen:
                seen.add(real)
                yield file


def _decoded(data: bytes, fallback: str = "cp1252") -> str:
    encoding = json.detect_encoding(data)
    text = data.decode(encoding, "replace")
    wrong, right = text.count("\ufffd"), len(re.findall("[^\0-\x7f\ufffd]", text)) + data.count("\ufffd".encode())
    if encoding == "utf-8" and wrong > right:  # and not for one stray byte
        text = data.decode(fallback, "replace")
    if "\0" in text:
        raise UnreadableError("it is not text")
    return text


def _tidy(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text.encode(errors="replace").decode()).removeprefix("\ufeff")


def _markdown(text: str) -> Document:
    from markdown_it import MarkdownIt

    front = re.match(r"---\n(?:[\w-]+:.*\n(?:[ -].*\n)*)+---\n", text)  # or its last line would be a heading
    body = "\n" * front[0].count("\n") + text[front.end() :] if front else text
    starts = [0, *(found.end() for found in re.finditer("\n", text)), len(text)]
    tokens = MarkdownIt("commonmark").disable("inline").parse(body)
    headings = [
        Heading(starts[token.map[0]], starts[token.map[1]], int(token.tag[1]), " ".join(tokens[n + 1].content.split()))
        for n, token in enumerate(tokens)
        if token.type == "heading_open" and token.map and token.level == 0
    ]
    return Document(text, headings)


_NUMBERED = r"(?P<number>\d{1,3}(?:\.\d{1,3})*)\.? +[A-Z][^\n]{1,70}"
_NUMBERED += r"|(?:Article|Section|Chapter|Appendix|Annex) +\w{1,7}\b[^\n]{0,60}"
_TITLE = re.compile(
    rf"^[ \t]*(?P<title>{_NUMBERED}|[A-Z][A-Z\d ,&/'()-]{{3,70}}|#+ [^\n]{{1,80}}|\w[^\n]{{0,80}}(?=\n[=~-]{{3,}}$))"
    r"[ \t]*(?:\n[=~-]{3,})?(?:\n|\Z)",
    re.MULTILINE,
)


def _titles(text: str, apart: bool) -> list[Heading]:
    """Plain text has only conventions: a short line that is numbered, underlined or in capitals."""
    headings = []
    for found in _TITLE.finditer(text):
        title, before = found["title"].strip(), text[max(0, found.start() - 80) : found.start()]
        underlined = found[0].rstrip().count("\n")
        alone = (not before.strip() or re.search(r"\n\s*\n\Z", before)) and re.match(
            r"\s*\n|\Z", text[found.end() : found.end() + 80]
        )
        sentence = len(title.split()) > (12 if apart else 7) or title[-1] in ",;:"
        if underlined or ((alone or (not apart and found["number"])) and not sentence):
            level = 2 + found["number"].count(".") if found["number"] else 1
            clause = not underlined and (found["number"] or len(title.split()) > 4)  # it may be, so it stays quotable
            headings.append(Heading(found.start(), found.start() if clause else found.end(), level, title.lstrip("# ")))
    return headings


def _html(data: bytes) -> Document:
    from bs4 import BeautifulSoup, ParserRejectedMarkup, Tag
    from bs4.dammit import EncodingDetector
    from bs4.element import NavigableString

    declared = EncodingDetector.find_declared_encoding(data, is_html=True) or ""
    western = declared.lower() in ("", "iso-8859-1", "latin1", "us-ascii") or declared.lower().startswith("utf")
    try:
        tree = BeautifulSoup(_tidy(_decoded(data, "cp1252" if western else declared)), "html.parser")
    except (ParserRejectedMarkup, LookupError):
        raise UnreadableError("its HTML or its character set cannot be read") from None
    preformatted = 0
    blocks: list[tuple[int, str]] = []  # the level of a heading, or 0
    pending: list[str] = []
    stack: list[tuple[object, bool]] = [(tree, False)]
    while stack:
        node, closing = stack.pop()
        if type(node) is NavigableString:
            pending.append(node if preformatted else re.sub(r"[ \t\n\f]+", " ", node))
        elif isinstance(node, Tag) and node.name not in _UNSEEN and not node.has_attr("hidden"):
            preformatted += (node.name == "pre") * (-1 if closing else 1)
            level = int(node.name[1]) if re.fullmatch("h[1-6]", node.name) else 0
            if level or node.name in _BLOCKS or (closing and not stack):
                text = "".join(pending).strip()
                blocks.append(
                    (level * closing, text if node.name == "pre" else re.sub(" +", " ", re.sub(" *\n *", "\n", text)))
                )
                pending.clear()
            if not closing:
                pending.append({"br": "\n", "tr": "\n", "td": " | ", "th": " | "}.get(node.name, ""))
                stack += [(node, True), *((child, False) for child in reversed(node.contents))]
    if not (blocks := [(level, text) for level, text in blocks if text]):
        raise UnreadableError("it holds no text")
    starts = accumulate((len(text) + 2 for _, text in blocks), initial=0)
    headings = [
        Heading(at, at + len(text), level, " ".join(text.split()))
        for at, (level, text) in zip(starts, blocks, strict=False)
        if level
    ]
    return Document("\n\n".join(text for _, text in blocks), headings, converted=True)


def _pdf(data: bytes) -> Document:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    try:
        pages = [
            _tidy(page.extract_text()).replace("\0", "").strip() + "\n\n"
            for page in pypdf.PdfReader(io.BytesIO(data)).pages
        ]
    except pypdf.errors.FileNotDecryptedError:
        raise UnreadableError("it needs a password") from None
    except Exception as error:  # a damaged PDF raises errors of every kind
        raise UnreadableError(f"it is not a sound PDF ({error})") from None
    if not (text := "".join(pages)).strip():
        raise UnreadableError("it holds no text; a scan needs OCR first")
    return Document(text, _titles(text, apart=False), list(accumulate(map(len, pages[:-1]), initial=0)), True)


def read(path: Path, named: bool = False) -> Document:
    """A file of an unknown kind is taken for text if it was `named`, or ends in a number, as GPL-3.0 does."""
    form = _FORMS.get(path.suffix.lower(), "text" if named or path.suffix[1:].isdigit() else None)
    try:
        if path.is_dir() or not path.is_file():
            path.stat()
            raise UnreadableError("it is a special file, a link to a folder, or a folder that cannot be listed")
        if not form:
            raise UnreadableError("it is not Markdown, text, HTML or PDF")
        if path.stat().st_size > MOST_FILE_MIB << 20:
            raise UnreadableError(f"it is larger than the limit of {MOST_FILE_MIB} MiB")
        data = path.read_bytes()
    except OSError as error:
        raise UnreadableError(str(error.strerror).lower()) from None
    if form == "pdf" or data.startswith(b"%PDF-"):
        return _pdf(data)
    if form == "html":
        return _html(data)
    text = _tidy(_decoded(data))
    return _markdown(text) if form == "markdown" else Document(text, _titles(text, apart=True))
