"""Reads a file's bytes in their own format. Content tells that better than a name does."""

import re
import warnings
from dataclasses import replace
from pathlib import PurePath

from leyden.extract.documents.document import Document, ReadingOptions, UnreadableError
from leyden.extract.documents.encoding import decode
from leyden.extract.documents.plain import find_headings

_BY_SUFFIX = {
    **dict.fromkeys((".md", ".markdown"), "Markdown"),
    **dict.fromkeys((".txt", ".text", ".rst", ".log", ""), "text"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "HTML"),
    **dict.fromkeys((".docx", ".docm", ".xlsx", ".xlsm", ".pptx", ".pptm"), "Office file"),
    ".pdf": "PDF",
    ".eml": "e-mail",
}
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_HTML = re.compile(r"\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)?<(?:!doctype html|html|head|body)\b", re.I | re.DOTALL)
_MAIL = re.compile(rb"(?:[\w-]+:.*\n(?:[ \t].*\n)*){0,200}?(?:MIME-Version|Message-ID|Content-Type):", re.IGNORECASE)
_OTHER_MARKUP = re.compile(r"\s*(?:\{\\rtf|%!PS|<\?xml|<svg\b|\\documentclass)")
_MOST_NESTED_MAILS = 8
_UNKNOWN = "it is not Markdown, text, HTML, PDF, DOCX, XLSX, PPTX or e-mail"


def _format_of(name: str, data: bytes) -> str:
    suffix = PurePath(name).suffix.lower()
    named = "text" if suffix[1:].isdigit() else _BY_SUFFIX.get(suffix)  # as GPL-3.0 is
    if data.startswith(_OLD_OFFICE):
        raise UnreadableError("it needs a password, or is in one of Office's old formats")
    if data.startswith(b"PK\3\4"):
        return "Office file"
    if data.lstrip().startswith(b"%PDF-"):
        return "PDF"
    if named == "text" and _MAIL.match(data):
        return "e-mail"
    if named is None:
        raise UnreadableError(_UNKNOWN)
    return named


def _read_office(data: bytes) -> Document:
    from leyden.extract.documents.office import archive

    form = archive.format_of(data)
    if form == "docx":
        from leyden.extract.documents.office.word import read_word

        return read_word(data)
    if form == "xlsx":
        from leyden.extract.documents.office.excel import read_excel

        return read_excel(data)
    from leyden.extract.documents.office.powerpoint import read_powerpoint

    return read_powerpoint(data)


def _read_text(form: str, text: str) -> Document:
    from leyden.extract.documents.html.reader import read_html
    from leyden.extract.documents.markdown import read_markdown

    if form == "HTML" or _HTML.match(text[:4096]):
        return read_html(text)
    if _OTHER_MARKUP.match(text[:4096]):
        raise UnreadableError(_UNKNOWN)
    return read_markdown(text) if form == "Markdown" else Document(text, find_headings(text))


def _read(form: str, data: bytes, options: ReadingOptions, depth: int) -> Document:
    """Each library is imported only for its own files."""
    if form == "PDF":
        from leyden.extract.documents.pdf.reader import read_pdf

        return read_pdf(data, options.ocr_language)
    if form == "Office file":
        return _read_office(data)
    if form == "e-mail":
        from leyden.extract.documents.mail import read_mail

        if depth > _MOST_NESTED_MAILS:
            raise UnreadableError(f"it lies deeper than the limit of {_MOST_NESTED_MAILS} mails")
        return read_mail(data, options.encoding, lambda name, content: read_bytes(name, content, options, depth + 1))
    text, encoding = decode(data, options.encoding)
    return replace(_read_text(form, text), encoding=encoding)


def read_bytes(name: str, data: bytes, options: ReadingOptions, depth: int = 0) -> Document:
    form = _format_of(name, data)
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that a library does not know
            return _read(form, data, options, depth)
    except UnreadableError:
        raise
    except MemoryError:
        raise UnreadableError("it takes more than the limit of memory to read") from None
    except RecursionError:
        raise UnreadableError("it nests too deeply") from None
    except Exception as error:  # a damaged file raises errors of every kind
        raise UnreadableError(f"it is not a sound {form} ({str(error)[:200] or type(error).__name__})") from error
