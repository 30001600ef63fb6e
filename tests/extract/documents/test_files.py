"""Documents, sections, the validator and the grammars."""

import json
import pydoc_data.topics
import random

import llguidance
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance.gbnf_to_lark import gbnf_to_lark
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from leyden.checkpoint.tokenizer import Tokenizer
from leyden.extract import grammars
from leyden.extract.documents.files import UnreadableError, read
from leyden.extract.documents.sections import estimated_tokens, sections
from leyden.extract.facts import KINDS, validate

PROSE = "\n\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))[:60_000]


def split(path, content, most=1024):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    document = read(path)
    found = list(sections(document, most))
    assert all(document.text[s.start : s.start + len(s.text)] == s.text for s in found)
    return [(" > ".join(s.headings), s.text) for s in found]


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


def write_pdf(path, *pages):
    with PdfPages(path) as pdf:
        for lines in pages:
            figure = Figure()
            for n, line in enumerate(lines):
                figure.text(0.1, 0.9 - 0.1 * n, line)
            pdf.savefig(figure)


def test_pdf(tmp_path):
    write_pdf(path := tmp_path / "a.pdf", ["1. Scope", "Dogs must sit."], ["2. Rest", "Cats sleep."])
    assert split(path, path.read_bytes()) == [
        ("1. Scope", "1. Scope\nDogs must sit."),
        ("2. Rest", "2. Rest\nCats sleep."),
    ]
    write_pdf(tmp_path / "scan.pdf", [])
    with pytest.raises(UnreadableError, match="needs OCR"):
        read(tmp_path / "scan.pdf")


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


@given(
    st.lists(st.sampled_from(["word ", "End. ", "\n", "\n\n", "\n# H\n", "日本語。", "x" * 90, " " * 9]), max_size=200)
)
def test_sections_keep_every_word_within_the_limit(tmp_path_factory, parts):
    found = split(tmp_path_factory.getbasetemp() / "any.md", text := "".join(parts), 64)
    assert all(estimated_tokens(piece) <= 64 for _, piece in found)
    assert "".join("".join(piece for _, piece in found).replace("# H", "").split()) == "".join(
        text.replace("# H", "").split()
    )


def test_an_edit_changes_few_sections_of_a_text_without_headings(tmp_path):
    rng, text, changed = (
        random.Random(0),
        PROSE.lower().replace("#", "").replace("=", "").replace("-", "").replace("~", ""),
        [],
    )
    before = set(split(tmp_path / "a.md", text, 256))
    for _ in range(9):
        at = text.index(" ", rng.randrange(len(text) - 99))
        changed.append(len(set(split(tmp_path / "a.md", f"{text[:at]} some new words{text[at:]}", 256)) - before))
    assert len(before) > 60
    assert sorted(changed)[4] == 1


@pytest.mark.parametrize("model", ["smollm", "parrot"])
def test_the_estimate_is_not_below_a_real_count(request, model, tmp_path):
    tokenizer = Tokenizer(request.getfixturevalue(model))
    for _, text in [
        *split(tmp_path / "a.txt", PROSE),
        ("", "日本語の文章です。" * 30),
        ("", "3.14159, 2026-12-25; " * 30),
    ]:
        assert len(tokenizer.encode(text)) <= estimated_tokens(text) + 4


def test_the_validator():
    text, fact = "The cat\n  sat. A catalog (x+y) lies.", {"statement": "S", "kind": "Observation"}
    given = [
        fact | {"evidence": "cat sat."},
        fact | {"evidence": " cat  sat. ", "statement": "s"},
        fact | {"evidence": "(x+y)"},
        fact | {"evidence": "the cat"},
        fact | {"evidence": "."},
        fact | {"evidence": "lies", "kind": "Wish"},
        "nonsense",
    ]
    reply = json.dumps({"facts": [*given, fact | {"evidence": "catalog"}]}, indent=1)[:-12]  # cut off in the last
    found = [f.rejected or (f.evidence, f.start) for f in validate(reply, text, KINDS)]
    assert found == [("cat\n  sat.", 4), "duplicate", ("(x+y)", 25), "not found", "empty", "bad kind", "empty"]


class Bytes:
    eos_token_id, bos_token_id, tokens, special_token_ids = (
        256,
        None,
        (*(bytes([n]) for n in range(256)), b"<end>"),
        (256,),
    )

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


BYTES = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes()))
WORDS = st.lists(st.sampled_from(["a", "bé", '"q"', "x\\y", "日本", "c-d.", "\x07z"]), min_size=1, max_size=8)


@pytest.mark.parametrize(
    "write", [grammars.lark, lambda *given: gbnf_to_lark(grammars.gbnf(*given))], ids=["lark", "gbnf"]
)
@given(words=WORDS, others=WORDS, cut=st.slices(8), compact=st.booleans())
def test_a_grammar_takes_the_spans_of_its_text_and_nothing_else(write, words, others, cut, compact):
    grammar = write(['A "b"'], "\n ".join(words), compact)

    def takes(evidence, **layout):
        reply = json.dumps(
            {"facts": [{"evidence": evidence, "statement": "é\n", "kind": 'A "b"'}] * 2}, ensure_ascii=False, **layout
        )
        matcher = llguidance.LLMatcher(BYTES, grammar, log_level=0)
        return matcher.consume_tokens(list(reply.encode())) and matcher.is_accepting()

    def long_enough(text):
        return len(json.dumps(text, ensure_ascii=False)) >= min(14, len(json.dumps(whole, ensure_ascii=False)))

    whole, span, other = " ".join(words), " ".join(words[cut.start : cut.stop]), " ".join(others)
    assert takes(span, separators=",:") == long_enough(span)
    assert takes(other, separators=",:") == (other in whole and long_enough(other))
    assert takes(whole, indent=2) != compact
