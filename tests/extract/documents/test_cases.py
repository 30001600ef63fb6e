"""The shared sample documents, and one contract in four formats."""

import io
import re

import docx
import pytest
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

from leyden.extract.documents.sections import sections
from leyden.extract.quotes import Quotable
from tests.conftest import program
from tests.extract.documents.samples import read, saved

# Patterns that the text of the sections must have, and one that it must not.
SAMPLES = {
    "table.html": (["10³ litres", "is 40 euros", r"\| Nut \|  \| 7 \|"], "103|50"),
    "marked_up.html": (["Fee: 75", "5,000²", r"7\. Pay", r"8\. Clause", r"Gold \| 800", "☐ Auto", "☑ No"], "Refunds"),
    "policy.html": (["is 5 euros", r"US \| 30"], "cookies|Old policy|Home|10"),
    "shy.html": (["warehouse"], "\u00ad"),
    "ligature.pdf": (["office must file"], "[ﬁﬃ]"),
    "msa.pdf": ([r"Silver \|  \| 4 hours", "terminate this agreement, unless an order is still open, with"], "Page|-"),
    "signed.pdf": (["1 March 2027", "penalty is 5000"], "\ufffd"),
    "filled_form.pdf": (["berth: C-17", "fee is: 1,240", "on: 31 March 2028"], ":\n"),
    "no_copy_aes128.pdf": (["two months of rent"], "\ufffd"),
    "lease.docx": (["1,200 euros"], "<"),
    "prices.xlsx": ([r"Desk \| 300"], "<"),
    "mail.eml": (["Subject: Delay", "late by two weeks"], "="),
    "ru.txt": (["500 рублей"], "[À-ÿ]"),
    "sjis.txt": (["午後六時"], "[À-ÿ]"),
    "capitals.txt": (["IS NOT LIABLE", "FOR LOSS OF PROFIT", "NO REFUNDS"], "\ufffd"),
}
CLAUSES = {
    "Payment": "The Customer shall pay each invoice within 30 days of its date, by a transfer to the account that the "
    "Supplier names, and late payments bear interest at 4% a year until they are made.",
    "Termination": "Either party may end this agreement with 90 days of written notice.",
}
ROWS = [["Tier", "Fee", "Response"], ["Gold", "900", "1 hour"], ["Silver", "", "4 hours"]]


def sample(shared, name):
    return read(name, (shared / "cases/documents" / name).read_bytes())


@pytest.mark.parametrize("name", SAMPLES)
def test_samples(shared, name):
    if name == "signed.pdf":
        program("tesseract")
    document = sample(shared, name)
    text = "\n".join(section.text for section in sections(document, 1024))
    present, absent = SAMPLES[name]
    assert [pattern for pattern in present if not re.search(pattern, text)] == []
    assert (re.findall(absent, text), document.unread) == ([], [])


def test_a_pdfs_headings_and_a_quote_as_it_is_typed(shared):
    last = list(sections(sample(shared, "msa.pdf"), 1024))[-1]
    assert last.headings == ("Master Services Agreement", "Termination")
    assert Quotable(sample(shared, "shy.html").text).locate("The warehouse closes") == (0, 20)


@pytest.mark.parametrize("most", [64, 256, 1024])
def test_each_piece_of_a_list_or_a_table_has_what_governs_it(shared, most):
    document = sample(shared, "long_list.md")
    header = re.search(r"\|.*", document.text)[0]
    found = list(sections(document, most))
    assert len(found) > 2
    for section in found:
        governor = {"Rules": "The Tenant shall not", "Prices": header}[section.headings[0]]
        assert governor in " ".join([*section.context, section.text])


def contract_as_markdown():
    table = "\n".join("|" + "|".join(row) + "|" for row in [ROWS[0], ["---"] * 3, *ROWS[1:]])
    return "# Agreement\n\n" + "".join(f"## {title}\n\n{text}\n\n" for title, text in CLAUSES.items()) + table


def contract_as_html():
    table = "".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in ROWS)
    return (
        "<h1>Agreement</h1>" + "".join(f"<h2>{t}</h2><p>{text}</p>" for t, text in CLAUSES.items()) + f"<table>{table}"
    )


def contract_as_docx():
    document = docx.Document()
    document.add_heading("Agreement", 1)
    for title, text in CLAUSES.items():
        document.add_heading(title, 2)
        document.add_paragraph(text)
    for row, texts in zip(document.add_table(3, 3).rows, ROWS, strict=True):
        for cell, text in zip(row.cells, texts, strict=True):
            cell.text = text
    return saved(document)


def contract_as_pdf():
    styles = getSampleStyleSheet()
    story = [Paragraph("Agreement", styles["h1"])]
    for title, text in CLAUSES.items():
        story += [Paragraph(title, styles["h2"]), Paragraph(text, styles["BodyText"])]
    SimpleDocTemplate(buffer := io.BytesIO()).build([*story, Table(ROWS, colWidths=90, spaceBefore=20)])
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("a.md", contract_as_markdown),
        ("a.html", contract_as_html),
        ("a.docx", contract_as_docx),
        ("a.pdf", contract_as_pdf),
    ],
)
def test_a_contract_gives_the_same_clauses_in_each_format(name, make):
    payment, termination = sections(read(name, make()), 1024)
    clause, table = termination.text.split("\n\n")
    assert (payment.headings, termination.headings) == (("Agreement", "Payment"), ("Agreement", "Termination"))
    assert [payment.text, clause] == list(CLAUSES.values())
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.split("\n") if "---" not in line] == ROWS
