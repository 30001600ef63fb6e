"""Bytes as text, in whichever of the usual encodings they were saved."""

import json
import re

from leyden.extract.documents.document import UnreadableError

_REPLACEMENT = "\ufffd"  # what a decoder puts for bytes that it cannot read


def valid_unicode(text: str) -> str:
    """Without lone surrogates, which JSON's escapes and PDFs can hold but UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def normalised(text: str) -> str:
    return re.sub(r"\r\n?", "\n", valid_unicode(text)).removeprefix("\ufeff")


def decode(data: bytes, fallback: str = "cp1252") -> str:
    """As UTF-8, -16 or -32; or in `fallback`, if most of what lies beyond ASCII is not UTF-8."""
    encoding = json.detect_encoding(data)
    text = data.decode(encoding, "replace")
    undecoded = text.count(_REPLACEMENT)
    decoded = len(re.findall(f"[^\0-\x7f{_REPLACEMENT}]", text)) + data.count(_REPLACEMENT.encode())
    if encoding == "utf-8" and undecoded > decoded:
        text = data.decode(fallback, "replace")
    if "\0" in text:
        raise UnreadableError("it is not text")
    return normalised(text)
