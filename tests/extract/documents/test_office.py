import io
from datetime import date

import docx
import openpyxl
import pptx
import pytest
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.package import OpcPackage
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from openpyxl.styles import Font

from leyden.extract.documents.office.number_formats import shown
from tests.extract.documents.samples import paragraphs, read, saved

W = nsdecls("w")


def run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def word(*contents):
    document = docx.Document()
    for content in contents:
        document.element.body.insert(-1, parse_xml(f"<w:p {W}>{content}</w:p>"))
    return document


def test_tracked_changes_are_read_as_accepted():
    changed = f"{run('The fee is ')}<w:del><w:r><w:delText>50</w:delText></w:r></w:del><w:ins>{run('40')}</w:ins>"
    styled = run("10") + run("3", '<w:vertAlign w:val="superscript"/>') + run("9", "<w:strike/>")
    moved = f"<w:moveFrom>{run('Old place.')}</w:moveFrom>{run('Secret.', '<w:vanish/>')}"
    assert paragraphs("a.docx", saved(word(changed, styled, moved))) == ["The fee is 40", "10³"]


def test_words_numbers_and_footnotes():
    def item(level, content):
        return f'<w:pPr><w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="90"/></w:numPr></w:pPr>{content}'

    noted = run("pay 5") + '<w:r><w:footnoteReference w:id="7"/></w:r>'
    document = word(item(0, run("do:")), item(1, noted), item(1, run("go")), item(0, run("or:")), item(1, run("stay")))
    levels = "".join(
        f'<w:lvl w:ilvl="{n}"><w:start w:val="{start}"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for n, (start, form, text) in enumerate([(3, "decimal", "%1."), (1, "lowerLetter", "%1(%2)")])
    )
    numbering = document.part.numbering_part.element
    numbering.append(parse_xml(f'<w:abstractNum {W} w:abstractNumId="90">{levels}</w:abstractNum>'))
    numbering.append(parse_xml(f'<w:num {W} w:numId="90"><w:abstractNumId w:val="90"/></w:num>'))
    notes = f'<w:footnotes {W}><w:footnote w:id="7"><w:p>{run("Net.")}</w:p></w:footnote></w:footnotes>'
    part = Part(PackURI("/word/footnotes.xml"), CONTENT_TYPE.WML_FOOTNOTES, notes.encode(), document.part.package)
    document.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    expected = ["3. do:", "  3(a) pay 5[1]", "  [1] Net.", "  3(b) go", "4. or:", "  4(a) stay"]
    assert paragraphs("a.docx", saved(document)) == expected


@pytest.mark.parametrize(
    ("value", "form", "text"),
    [
        (0.075, "0.0%", "7.5%"),
        (0.1 + 0.2, "General", "0.3"),
        (-1234.5, "#,##0.00;(#,##0.00)", "(1,234.50)"),
        (2.5, "0", "3"),
        (1250000, '0.0,, "m"', "1.3 m"),
        (-5, "[$€-407] #,##0", "-€ 5"),
        (501, "00000", "00501"),
        (5551234, "000-0000", "555-1234"),
    ],
)
def test_number_formats(value, form, text):
    assert shown(value, form) == text


def test_a_workbook_is_read_as_it_is_shown():
    book = openpyxl.Workbook()
    sheet = book.active
    for row in (["Tier", "Cost", "Rate", "From"], ["Gold", 1, 0.075, date(2027, 3, 1)], [None, 2, 9, "=1+1"], ["Old"]):
        sheet.append(row)
    sheet.merge_cells("A2:A3")
    sheet["C2"].number_format = "0.0%"
    sheet["C3"].font = Font(strike=True)
    sheet.column_dimensions["B"].hidden = sheet.row_dimensions[4].hidden = True
    book.create_sheet("Secret").sheet_state = "hidden"
    book["Secret"]["A1"] = "No."
    document = read("a.xlsx", saved(book))
    assert document.text == "Sheet\n\n| Tier | Rate | From |\n| Gold | 7.5% | 2027-03-01 |\n| Gold |  |  |"
    assert "formulas without results (1)" in document.unread[0]


def test_a_sheets_text_box():
    package = OpcPackage.open(io.BytesIO(saved(openpyxl.Workbook())))
    sheet = next(part for part in package.parts if "worksheets" in part.partname)
    box = f"<wsDr {nsdecls('a')}><sp><cNvPr/><txBody><a:p><a:r><a:t>Unaudited.</a:t></a:r></a:p></txBody></sp></wsDr>"
    drawing = Part(PackURI("/xl/drawings/drawing1.xml"), CONTENT_TYPE.OFC_DRAWING, box.encode(), package)
    sheet.relate_to(drawing, RELATIONSHIP_TYPE.DRAWING)
    assert paragraphs("a.xlsx", saved(package)) == ["Sheet", "Unaudited."]


def test_slides():
    deck = pptx.Presentation()
    for title in ("Plan", "Hidden", "Costs"):
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = title, f"About {title}"
    deck.slides[1].element.set("show", "0")
    slide.notes_slide.notes_text_frame.text = "Say it slowly."
    document = read("a.pptx", saved(deck))
    assert [heading.title for heading in document.headings if heading.level == 1] == ["Plan", "Costs"]
    assert "Hidden" not in document.text
    third = document.text[document.page_starts[2] :]
    assert third.startswith("Costs\n\n- About Costs")
    assert third.endswith("Say it slowly.")
