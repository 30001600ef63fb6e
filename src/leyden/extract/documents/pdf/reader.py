"""A PDF as a document."""

import io
import logging
import re
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import Any

import pdfplumber
import pypdfium2
from pdfminer.pdfdocument import PDFPasswordIncorrect
from pdfminer.pdftypes import resolve1

from leyden.extract.documents.composer import NEW_PAGE, Cell, Composer
from leyden.extract.documents.document import Document, UnreadableError
from leyden.extract.documents.pdf.hyphens import Joiner
from leyden.extract.documents.pdf.margins import remove_running_text
from leyden.extract.documents.pdf.marks import Page
from leyden.extract.documents.pdf.pages import Reading, read_page
from leyden.extract.documents.pdf.paragraphs import Block, blocks_of, with_a_plain_bullet

_LARGER = 1.12  # than the body's text
_MOST_HEADING_WORDS = 16
_DEEPEST_NUMBER = 4
_SECTION_NUMBER = re.compile(r"\d{1,3}((?:\.\d{1,3})*)\.? ")


def _letters(pdf: Any, index: int) -> int:
    with closing(pdf[index]) as page:
        return sum(map(str.isalnum, page.get_textpage().get_text_bounded()))


def _readings(data: bytes, ocr_language: str) -> list[Reading]:
    logging.getLogger("pdfminer").setLevel(logging.CRITICAL)
    try:
        pdf = pdfplumber.open(io.BytesIO(data))
    except Exception as error:
        if any(isinstance(cause, PDFPasswordIncorrect) for cause in error.args):
            raise UnreadableError("it needs a password") from None
        raise
    with pdf, closing(pypdfium2.PdfDocument(data)) as second_opinion:
        if resolve1(pdf.doc.catalog.get("NeedsRendering")) or "Collection" in pdf.doc.catalog:
            raise UnreadableError("it is an XFA form or a portfolio, whose pages are only a cover; print it to a PDF")
        readings = []
        for page in pdf.pages:
            try:
                readings.append(read_page(page, _letters(second_opinion, page.page_number - 1), ocr_language))
            except MemoryError:
                raise
            except Exception as error:  # a damaged page raises errors of every kind
                readings.append(Reading(Page(1), trouble=f"is damaged ({str(error)[:100]})"))
            page.close()
    return readings


def _body_size(pages: list[Page]) -> float:
    sizes: Counter[float] = Counter()
    for fragment in (fragment for page in pages for fragment in page.fragments):
        sizes[round(fragment.size, 1)] += len(fragment.text) + sum(map(len, fragment.cells))
    return sizes.most_common(1)[0][0] if sizes else 1


def _heading_style(block: Block, body_size: float, body_is_bold: bool) -> tuple[float, bool] | None:
    text = " ".join(line for _, line in block.lines)
    is_short = len(block.lines) <= 3 and len(text.split()) <= _MOST_HEADING_WORDS
    stands_out = block.size >= _LARGER * body_size or (
        block.bold and not body_is_bold and block.size >= 0.95 * body_size
    )
    is_a_sentence = text.endswith((",", ";", ":")) or (text.endswith(".") and len(text.split()) > 5)
    has_words = sum(map(str.isalpha, text)) > 1
    return (round(block.size), block.bold) if is_short and stands_out and has_words and not is_a_sentence else None


def _text(block: Block, joiner: Joiner, page: int) -> str:
    """`page` is the one that the document's text has reached."""
    text = ""
    for (own_page, line), (_, following) in pairwise([*block.lines, (0, "")]):
        text += NEW_PAGE * max(0, own_page - page) + (joiner.ending(line, following) if following else line)
        page = max(page, own_page)
    return with_a_plain_bullet(text)


def _joined_cells(block: Block, joiner: Joiner) -> list[list[Cell | None]]:
    def joined(cell: Cell) -> Cell:
        lines = cell.text.split("\n")
        return Cell("".join(joiner.ending(line, following) for line, following in pairwise(lines)) + lines[-1])

    cells = {cell: joined(cell) for row in block.cells for cell in row if cell}
    return [[cells[cell] if cell else None for cell in row] for row in block.cells]


def read_pdf(data: bytes, ocr_language: str) -> Document:
    readings = _readings(data, ocr_language)
    pages = [reading.page for reading in readings]
    body_size = _body_size(pages)
    remove_running_text(pages, body_size)
    blocks = blocks_of(pages)
    joiner = Joiner(line for block in blocks for _, line in block.lines)
    body_is_bold = 2 * sum(len(block.lines) for block in blocks if block.bold) > sum(len(b.lines) for b in blocks) + 1
    styles = [None if block.cells else _heading_style(block, body_size, body_is_bold) for block in blocks]
    ranks = sorted(set(filter(None, styles)), reverse=True)

    composer = Composer()
    composer.unread += [f"page {n} {reading.trouble}" for n, reading in enumerate(readings, 1) if reading.trouble]
    page = -1
    for block, style in zip(blocks, styles, strict=True):
        for _ in range(page, block.page):
            composer.new_page()
        page = max(page, block.page)
        if block.cells:
            header_is_merged = len(set(filter(None, block.cells[0]))) < sum(map(bool, block.cells[0]))
            composer.table(_joined_cells(block, joiner), 2 if header_is_merged else 1)
        elif style:
            numbered = _SECTION_NUMBER.match(block.lines[0][1])
            depth = min(numbered[1].count("."), _DEEPEST_NUMBER - 1) if numbered else 0
            composer.heading(1 + _DEEPEST_NUMBER * ranks.index(style) + depth, _text(block, joiner, page))
        else:
            composer.paragraph(_text(block, joiner, page))
        page = max(page, block.lines[-1][0])
    return replace(composer.document(), ocr_pages=[n for n, reading in enumerate(readings, 1) if reading.by_ocr])
