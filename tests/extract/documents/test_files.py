import io
import zipfile
from email.message import EmailMessage

import pytest

from leyden.extract.documents.document import UnreadableError
from leyden.extract.documents.office import archive
from tests.extract.documents.samples import drawn, paragraphs, read, split

LEGACY = {
    "cp1251": "Арендатор обязан вносить плату не позднее пятого числа каждого месяца.",
    "koi8-r": "Покупатель вправе вернуть товар в течение четырнадцати дней.",
    "cp1250": "Najemca zobowiązuje się płacić czynsz do piątego dnia każdego miesiąca.",
    "euc-jp": "借主は毎月五日までに家賃を支払わなければならない。",
    "gbk": "承租人应当在每月五日之前支付租金。逾期支付的应当承担违约责任。",
    "cp1252": "The deposit is £500, and the tenant pays it before moving in.",
}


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


def test_markdown_is_read_as_it_is_shown():
    text = "The fee is ~~50~~ 40.<!-- or 30 -->\n\n1. Pay.\n1. Leave.\n"
    assert paragraphs("a.md", text) == ["The fee is 40.", "1. Pay.", "2. Leave."]


@pytest.mark.parametrize("encoding", LEGACY)
def test_a_legacy_encoding_is_found_and_named(encoding):
    data = LEGACY[encoding].encode(encoding)
    document = read("a.txt", data)
    assert document.text == data.decode(document.encoding) == LEGACY[encoding]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_stated_encoding_overrules_only_a_guess(encoding):
    document = read("a.txt", LEGACY["cp1250"].encode(encoding), encoding="cp1251")
    assert (document.text, document.encoding) == (LEGACY["cp1250"], None)
    assert read("a.txt", "5 €".encode("iso8859-15"), encoding="iso8859-15").text == "5 €"


@pytest.mark.parametrize("stray", [b"\xff", b"\xa3500", b"it\x92s", "é".encode()[:1]])
@pytest.mark.parametrize("text", [*LEGACY.values(), "The “café” is open."])
def test_unicode_with_a_stray_byte_is_never_misread(text, stray):
    data = f"{text}\r\n".encode() + stray + b" more"
    with pytest.raises(UnreadableError, match="UTF-8 with bytes of another encoding, the first on line 2"):
        read("a.txt", data)
    with pytest.raises(UnreadableError, match="not text in utf-8"):
        read("a.txt", data, encoding="utf-8")
    assert read("a.txt", data, encoding="cp437").encoding == "cp437"


def test_a_terminals_colours_are_text():
    assert "é failed" in read("a.txt", "\x1b[31merror\x1b[0m: é failed".encode()).text


def test_mail_with_its_attachments():
    mail = EmailMessage()
    mail["From"], mail["Subject"] = "a@example.org", "Café"
    mail.set_content("Plain.")
    mail.add_alternative("<p>It costs <s>9</s>5 €.</p>", subtype="html", cte="quoted-printable")
    mail.add_attachment(drawn(["Pay by May."]), "application", "pdf", filename="bill.pdf")
    mail.add_attachment(b"\0\1", "audio", "mpeg", filename="call.mp3")
    for data in (mail.as_bytes(), mail.as_string().encode("utf-16")):
        document = read("a.eml", data)
        body = ["From: a@example.org\nSubject: Café", "It costs 5 €.", "Attachment: bill.pdf", "Pay by May."]
        assert document.text.split("\n\n") == body
        assert [part[:23] for part in document.unread] == ["the attachment call.mp3"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.pdf", b"%PDF-1.4 cut", "not a sound PDF"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0", "not text"),
        ("a.docx", b"PK", "not a sound Office file"),
        ("a.txt", b"{\\rtf1 The fee is 5.}", "not Markdown"),
        ("a.csv", b"a,b\n1,2\n", "not Markdown"),
        ("a.doc", b"\xd0\xcf\x11\xe0\0", "old formats"),
        ("a.html", b"<p hidden>x", "no text"),
    ],
)
def test_unreadable_files(name, content, words):
    with pytest.raises(UnreadableError, match=words):
        read(name, content)


def test_an_archive_that_unpacks_past_the_limit_is_not_unpacked(monkeypatch):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as bomb:
        bomb.writestr("word/document.xml", bytes(3 << 20))
    monkeypatch.setattr(archive, "MOST_UNPACKED_MIB", 2)
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with pytest.raises(UnreadableError, match="more than the limit of 2 MiB"):
        read("a.docx", buffer.getvalue())
