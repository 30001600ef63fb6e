"""The words of a scanned page, by Tesseract."""

import csv
import io
import os
import shutil
import subprocess
from itertools import groupby
from statistics import fmean, median
from typing import Any

from leyden.extract.documents.document import UnreadableError
from leyden.extract.documents.pdf.marks import Glyph

_DOTS_AN_INCH = 300
_MOST_PIXELS_A_SIDE = 6000
_POINTS_AN_INCH = 72
_PAGE_SECONDS = 300
_LEAST_CONFIDENCE = 60  # of 100, over a page's words


def _words(picture: bytes, language: str) -> list[dict[str, str]]:
    command = ["tesseract", "stdin", "stdout", "-l", language, "tsv"]
    env = os.environ | {"OMP_THREAD_LIMIT": "1"}  # its threads spin, and are slower than one
    try:
        result = subprocess.run(command, input=picture, capture_output=True, timeout=_PAGE_SECONDS, env=env)
    except subprocess.TimeoutExpired:
        raise UnreadableError(f"OCR took over {_PAGE_SECONDS} seconds") from None
    complaints = result.stderr.decode(errors="replace")
    if "Failed loading language" in complaints:
        raise UnreadableError(f"Tesseract lacks the language {language}")
    if result.returncode:
        raise UnreadableError(f"Tesseract failed: {' '.join(complaints.split())[-200:]}")
    lines = io.StringIO(result.stdout.decode(errors="replace"))
    return [row for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE) if (row["text"] or "").strip()]


def recognised(page: Any, language: str) -> list[Glyph]:
    """Every word gets the same size, since the height of a line of a scan says little about its font."""
    if not shutil.which("tesseract"):
        raise UnreadableError("it needs OCR, and Tesseract is not installed")
    scale = min(_DOTS_AN_INCH / _POINTS_AN_INCH, _MOST_PIXELS_A_SIDE / max(page.width, page.height))
    picture = io.BytesIO()
    rendered = page.to_image(resolution=scale * _POINTS_AN_INCH, antialias=True, force_mediabox=True).original
    rendered.convert("L").save(picture, "PPM")
    words = _words(picture.getvalue(), language)
    if not words:
        return []
    if fmean(float(word["conf"]) for word in words) < _LEAST_CONFIDENCE:
        raise UnreadableError(f"OCR in the language {language} is unsure of its words")
    lines = [
        list(line) for _, line in groupby(words, lambda word: [word[f"{n}_num"] for n in ("block", "par", "line")])
    ]
    size = median(max(int(word["height"]) for word in line) for line in lines) / scale * 1.15
    x, y = page.mediabox[:2]
    glyphs = []
    for line in lines:
        baseline = y + median(int(word["top"]) + int(word["height"]) for word in line) / scale
        for word in line:
            left = x + int(word["left"]) / scale
            glyphs.append(Glyph(f"{word['text']} ", left, left + int(word["width"]) / scale, baseline, size))
    return glyphs
