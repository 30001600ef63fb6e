"""A file as text. Offsets count the characters of that text: without a BOM, and with each line ended by one \\n."""

from dataclasses import dataclass, field

from leyden.errors import LeydenError


class UnreadableError(LeydenError):
    """Its message says why, in words that can follow the file's name."""


@dataclass(frozen=True)
class ReadingOptions:
    encoding: str | None = None  # of the files that are not Unicode
    ocr_language: str = "eng"  # as Tesseract names it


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
    encoding: str | None = None  # if the file is text, and not Unicode
    unread: list[str] = field(default_factory=list)  # parts that its reader sees and the text lacks, each with why
    ocr_pages: list[int] = field(default_factory=list)
