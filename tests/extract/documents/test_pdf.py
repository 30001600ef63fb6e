import textwrap

import pytest
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.lib.utils import ImageReader

from leyden.extract.documents.document import UnreadableError
from leyden.extract.documents.pdf.marks import Glyph, fragments_of
from tests.conftest import program
from tests.extract.documents.samples import drawn, paragraphs, put, read, split

LEFT = "The tenant shall keep the premises in good repair and shall return them at the end of the term as they were."
RIGHT = "The landlord may enter on any working day after giving notice in writing of no less than two whole days."


def test_headings_by_convention(tmp_path):
    data = drawn(["1. Scope", "", "Dogs must sit."], ["2. Rest", "", "Cats sleep."])
    assert split(tmp_path / "a.pdf", data) == [
        ("1. Scope", "1. Scope\n\nDogs must sit."),
        ("2. Rest", "2. Rest\n\nCats sleep."),
    ]


def test_columns_are_read_one_after_the_other():
    def page(canvas):
        for left, right, y in zip(textwrap.wrap(LEFT, 32), textwrap.wrap(RIGHT, 32), range(700, 0, -12), strict=False):
            canvas.drawString(72, y, left)
            canvas.drawString(300, y, right)

    assert paragraphs("a.pdf", drawn(page)) == [LEFT, RIGHT]


def test_a_clause_runs_over_pages_without_what_runs_on_each():
    lines = ["The supplier shall make each deliv-", "ery to a place that no third-", "party controls."]

    def page(n):
        def draw(canvas):
            put(canvas, ["Acme, confidential"], y=810)
            put(canvas, [lines[n]])
            put(canvas, [f"Page {n + 1} of 3"], y=30)

        return draw

    document = read("a.pdf", drawn(*map(page, range(3))))
    assert document.text == "The supplier shall make each delivery to a place that no third-party controls."
    assert [document.text[start:][:5] for start in document.page_starts] == ["The s", "ery t", "party"]


def test_struck_out_raised_and_white_text():
    def page(canvas):
        text = canvas.beginText(72, 700)
        text.textOut("Fee 5040 for 10")
        text.setRise(4)
        text.setFont("Helvetica", 7)
        text.textOut("3")
        canvas.drawText(text)
        start = 72 + canvas.stringWidth("Fee ", "Helvetica", 10)
        canvas.line(start, 703, start + canvas.stringWidth("50", "Helvetica", 10), 703)
        canvas.setFillGray(1)
        canvas.drawString(72, 600, "Unseen.")

    assert paragraphs("a.pdf", drawn(page)) == ["Fee 40 for 10³"]


@pytest.mark.parametrize("rules", [[], [712, 696, 682, 668, 654], [712, 696, 654]], ids=["none", "all", "some"])
def test_each_row_of_a_table_stays_a_row(rules):
    rows = [["Tier", "Fee", "Due"], ["Gold" + " " * 60, "900", "1/2"], ["Iron", "", "3/4"], ["Tin", "200", "5/6"]]

    def page(canvas):
        for x, column in zip((72, 150, 220), zip(*rows, strict=True), strict=True):
            put(canvas, column, x, leading=14)
        if rules:
            canvas.grid([70, 145, 215, 290], rules)

    table = "\n".join(f"| {' | '.join(cell.strip() for cell in row)} |" for row in rows)
    assert paragraphs("a.pdf", drawn(page)) == [table]


def test_texts_that_overlap_are_not_shuffled_together():
    def page(canvas):
        canvas.drawString(72, 700, "Bills 133, 132, 139, 138")
        canvas.drawString(140, 700, "26406576")

    text = read("a.pdf", drawn(page)).text
    assert "Bills 133, 132, 139, 138" in text
    assert "26406576" in text.split()


def test_a_soft_hyphen_that_is_drawn_parts_two_numbers():
    glyphs = [Glyph(letter, 5 * n, 5 * n + 5, 100, 10) for n, letter in enumerate("35\u00ad40 mil\u00ad")]
    assert [fragment.text for fragment in fragments_of(glyphs)] == ["35-40 mil\u00ad"]


def test_a_form():
    def page(canvas):
        put(canvas, ["Fee:", "Renew:", "Insure:"], leading=30)
        canvas.acroForm.textfield(value="1,240", x=120, y=695, height=18)
        canvas.acroForm.checkbox(checked=True, x=120, y=666, size=14)
        canvas.acroForm.checkbox(checked=False, x=120, y=636, size=14)

    assert paragraphs("a.pdf", drawn(page)) == ["Fee: 1,240", "Renew: ☑", "Insure: ☐"]


def test_only_a_password_for_opening_keeps_us_out():
    assert paragraphs("a.pdf", drawn(["Open."], encrypt=StandardEncryption("", "owner", canCopy=0))) == ["Open."]
    with pytest.raises(UnreadableError, match="needs a password"):
        read("a.pdf", drawn(["Shut."], encrypt="user"))


def test_a_scan_is_read_or_reported(monkeypatch):
    import pypdfium2

    program("tesseract")
    picture = pypdfium2.PdfDocument(drawn(["The penalty is 750 euros a day."]))[0].render(scale=3).to_pil()
    data = drawn(["Typed."], lambda canvas: canvas.drawImage(ImageReader(picture), 0, 0, 595, 842), [])
    document = read("a.pdf", data)
    assert (document.text, document.ocr_pages) == ("Typed.\n\nThe penalty is 750 euros a day.", [2])
    assert document.unread == []
    monkeypatch.setenv("PATH", "")
    assert read("a.pdf", data).unread == ["page 2 is a scan or a picture: it needs OCR, and Tesseract is not installed"]
