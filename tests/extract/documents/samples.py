"""Writes documents, and reads them back in sections."""

from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from leyden.extract.documents.files import read_document
from leyden.extract.documents.sections import sections


def split(path, content, most=1024):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    document = read_document(path)
    found = list(sections(document, most))
    assert all(document.text[s.start : s.start + len(s.text)] == s.text for s in found)
    return [(" > ".join(s.headings), s.text) for s in found]


def write_pdf(path, *pages):
    with PdfPages(path) as pdf:
        for lines in pages:
            figure = Figure()
            for n, line in enumerate(lines):
                figure.text(0.1, 0.9 - 0.1 * n, line)
            pdf.savefig(figure)
