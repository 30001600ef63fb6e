import json

import llguidance
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance.gbnf_to_lark import gbnf_to_lark

from leyden.checkpoint.tokenizer import Tokenizer
from leyden.engine.sampling.grammars import _Compiler
from leyden.extract import grammars
from tests.extract.documents.test_sections import PROSE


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


@pytest.mark.parametrize("length", [3000, 60_000])
def test_the_engine_can_follow_the_spans_of_a_long_section(smollm, length):
    tokenizer = Tokenizer(smollm)
    matcher = _Compiler(smollm, 49152).compile(grammars.lark(["A"], PROSE[:length], True), frozenset([2]), "")
    for token in tokenizer.encode('{"facts":[{"evidence":"Assert statements are a convenient way'):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()
