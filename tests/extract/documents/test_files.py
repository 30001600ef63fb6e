import pytest

from leyden.extract.documents.document import UnreadableError
from leyden.extract.documents.files import read_document
from tests.extract.documents.samples import split, write_pdf


def test_markdown(tmp_path):
    text = "---\ntitle: x\n---\n# One\n## Two\nA.\n```sh\n# no heading\n```\n\nThree\n-----\nB.\n# Alone\n# Four\nC."
    assert split(tmp_path / "a.md", text) == [
        ("", "---\ntitle: x\n---"),
        ("One > Two", "A.\n```sh\n# no heading\n```"),
        ("One > Three", "B."),
        ("Alone", "# Alone"),
        ("Four", "C."),
    ]


def test_plain_text_goes_by_convention(tmp_path):
    text = "  TERMS OF USE\n\n  1. Scope.\n\n  It applies, as section\n7. This is no heading.\n\n1.1 Limits\n\nNone.\n"
    assert split(tmp_path / "a.txt", text) == [
        ("TERMS OF USE > 1. Scope.", "1. Scope.\n\n  It applies, as section\n7. This is no heading."),
        ("TERMS OF USE > 1. Scope. > 1.1 Limits", "1.1 Limits\n\nNone."),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_html(tmp_path, encoding):
    html = (
        '<meta charset="utf-8"><title>T</title><script>no()</script><nav>Menu</nav><h1>Caf<b>é</b></h1><p>A &amp;\r\n'
        " <i>“B”</i><!-- no --><p>C<br>D<h2>Sub</h2><table><tr><td>1<td>2</table><pre>a\n  b</pre>"
        + "<div>" * 3000
        + "end"
    )
    assert split(tmp_path / "a.html", html.encode(encoding)) == [
        ("Café", "A & “B”\n\nC\nD"),
        ("Café > Sub", "| 1 | 2\n\na\n  b\n\nend"),
    ]


def test_one_stray_byte_does_not_change_the_encoding(tmp_path):
    assert split(tmp_path / "a.txt", "“é” ".encode() + b"\xff") == [("", "“é” \ufffd")]


def test_pdf(tmp_path):
    write_pdf(path := tmp_path / "a.pdf", ["1. Scope", "Dogs must sit."], ["2. Rest", "Cats sleep."])
    assert split(path, path.read_bytes()) == [
        ("1. Scope", "1. Scope\nDogs must sit."),
        ("2. Rest", "2. Rest\nCats sleep."),
    ]
    write_pdf(tmp_path / "scan.pdf", [])
    with pytest.raises(UnreadableError, match="needs OCR"):
        read_document(tmp_path / "scan.pdf")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.pdf", b"%PDF-1.4 cut", "not a sound PDF"),
        ("a.txt", b"\x89PNG\r\n\0\0", "not text"),
        ("a.docx", b"PK", "not Markdown"),
    ],
)
def test_unreadable_files(tmp_path, name, content, words):
    with pytest.raises(UnreadableError, match=words):
        split(tmp_path / name, content)
