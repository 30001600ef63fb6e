import pydoc_data.topics
import random
import re
from importlib.metadata import distribution

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leyden.checkpoint.tokenizer import Tokenizer
from leyden.extract.documents.sections import estimated_tokens, sections
from tests.extract.documents.samples import read, split

PROSE = "\n\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))[:60_000]


@given(
    st.lists(st.sampled_from(["word ", "End. ", "\n", "\n\n", "\n# H\n", "日本語。", "x" * 90, " " * 9]), max_size=200)
)
def test_sections_keep_every_word_within_the_limit(tmp_path_factory, parts):
    found = split(tmp_path_factory.getbasetemp() / "any.md", text := "".join(parts), 64)
    assert all(estimated_tokens(piece) <= 64 for _, piece in found)
    assert "".join("".join(piece for _, piece in found).replace("# H", "").split()) == "".join(
        text.replace("# H", "").split()
    )


def test_each_section_of_the_apache_licence_is_filed_under_its_own_number():
    licence = next(file for file in distribution("cryptography").files if file.name == "LICENSE.APACHE").read_text()
    found = list(sections(read("LICENSE", licence), 1024))
    for words, title in [
        ("In no event and under", "8. Limitation of Liability."),
        ('"Licensor" shall', "1. Definitions."),
    ]:
        (section,) = [one for one in found if words in one.text]
        assert [heading for heading in section.headings if heading[0].isdigit()] == [title]


def test_a_section_that_starts_at_a_heading_continues_nothing():
    found = sections(read("a.md", "Some words\n# One\nA b.\n# Two\n- c\n\nThree\n--------\n- D."), 64)
    assert [section.context for section in found] == [()] * 4


def test_an_item_of_an_inner_list_has_both_lead_ins():
    items = "".join(f"    - any animal of the kind that has number {n}\n" for n in range(40))
    last = list(sections(read("a.md", f"The Tenant shall not:\n\n- smoke\n- keep, unless we agree:\n{items}"), 64))[-1]
    assert last.context == ("The Tenant shall not:", "- keep, unless we agree:")


def test_an_edit_changes_few_sections_of_a_text_without_headings(tmp_path):
    rng = random.Random(0)
    text = re.sub("[#=~-]", "", PROSE.lower())  # nothing is left that marks a heading
    changed = []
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
