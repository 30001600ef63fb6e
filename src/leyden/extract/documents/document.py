"""A file as text. Offsets count the characters of that text: without a BOM, and with each line ended by one \\n."""

from dataclasses import dataclass, field

from leyden.errors import LeydenError


class UnreadableError(LeydenError):
    """Its message says why, in words that can follow the file's name."""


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
