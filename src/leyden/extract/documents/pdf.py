"""The text of a PDF, and where its pages begin."""

import io
import logging
from itertools import accumulate

from leyden.extract.documents.document import Document, UnreadableError
from leyden.extract.documents.encoding import normalised
from leyden.extract.documents.plain import find_headings


def read_pdf(data: bytes) -> Document:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)
    try:
        texts = [page.extract_text() for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError:
        raise UnreadableError("it needs a password") from None
    except Exception as error:  # a damaged PDF raises errors of every kind
        raise UnreadableError(f"it is not a sound PDF ({error})") from None
    pages = [normalised(text).replace("\0", "").strip() + "\n\n" for text in texts]
    text = "".join(pages)
    if not text.strip():
        raise UnreadableError("it holds no text; a scan needs OCR first")
    page_starts = list(accumulate(map(len, pages[:-1]), initial=0))
    return Document(text, find_headings(text, has_blank_lines=False), page_starts, converted=True)
