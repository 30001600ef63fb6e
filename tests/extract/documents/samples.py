"""Writes documents, and reads them back."""

import io

from reportlab.pdfgen.canvas import Canvas

from leyden.extract.documents.document import ReadingOptions
from leyden.extract.documents.files import read_document
from leyden.extract.documents.formats import read_bytes
from leyden.extract.documents.sections import sections


def read(name, content, **options):
    return read_bytes(name, content if isinstance(content, bytes) else content.encode(), ReadingOptions(**options))


def paragraphs(name, content):
    return read(name, content).text.strip().split("\n\n")


def split(path, content, most=1024):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    document = read_document(path, ReadingOptions())
    found = list(sections(document, most))
    assert all(document.text[s.start : s.start + len(s.text)] == s.text for s in found)
    return [(" > ".join(s.headings), s.text) for s in found]


def saved(document):
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def drawn(*pages, **settings):
    """A PDF. Each page is a function that draws it, or its lines of text, from the top."""
    canvas = Canvas(buffer := io.BytesIO(), **settings)
    for page in pages:
        canvas.setFont("Helvetica", 10)
        if callable(page):
            page(canvas)
        else:
            put(canvas, page)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


def put(canvas, lines, x=72, y=700, leading=12):
    for n, line in enumerate(lines):
        canvas.drawString(x, y - leading * n, line)
