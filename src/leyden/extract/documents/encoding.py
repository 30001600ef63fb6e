"""A document's bytes as text."""

from leyden.extract.documents.document import UnreadableError
from leyden.files import NotTextError, decoded


def valid_unicode(text: str) -> str:
    """Without lone surrogates, which JSON's escapes and PDFs can hold but UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def decode(data: bytes, legacy_encoding: str | None) -> tuple[str, str | None]:
    """The text, and its encoding unless that is Unicode."""
    try:
        text, encoding = decoded(data, legacy_encoding)
    except NotTextError as error:
        raise UnreadableError(f"it {error}") from None
    return text, None if encoding.lower().startswith("utf") else encoding
