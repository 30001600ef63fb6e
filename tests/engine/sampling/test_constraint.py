"""The rules for a step's drafts are those that single steps would have, and looking ahead at them changes nothing."""

import json
import math
import random
import threading

import numpy as np
import pytest

from leyden.checkpoint.tokenizer import TokenizerSource
from leyden.engine.sampling import grammars
from leyden.engine.sampling.constraint import Constraint
from leyden.engine.sampling.grammars import Grammars
from leyden.engine.types import Request, Sampling

ENDS = frozenset([1])


def vocab_size(folder):
    return json.loads((folder / "config.json").read_text())["vocab_size"]


def plain(rule):
    return None if rule.mask is None else rule.mask.tobytes(), rule.substitute, rule.replaced


@pytest.mark.parametrize(
    "grammar",
    [
        'start: ("same: " /[a-c]{1,5}/)+',
        'start: %json {"type": "array", "items": {"enum": ["one", "two"]}, "minItems": 9}',
        'start: (word "!")+\nword[stop="b"]: /[ab]+/',  # which llguidance cannot roll back
    ],
)
@pytest.mark.parametrize("seed", range(5))
def test_rules_for_drafts_are_those_of_single_steps(llama, grammar, seed):
    rng, size = random.Random(seed), vocab_size(llama)
    compiled = Grammars(TokenizerSource(llama), size).compiled(grammar, ENDS).result()
    request = Request(0, [5], Sampling(min_tokens=30, thinking_token_budget=3), thinking_end=13, grammar=grammar)
    stepping, drafting = (Constraint(request, ENDS, size, compiled) for _ in range(2))
    tokens, rules = [], []
    for _ in range(30):
        (rule,) = stepping.rules([], math.inf)
        rules.append(plain(rule))
        tokens.append(rng.choice([token for token in range(size) if rule.allows(token)]))
        assert tokens[-1] == 13 or np.unpackbits(rule.mask, bitorder="little")[tokens[-1]]
        stepping.accept(tokens[-1])
    for at in range(24):
        right = rng.randint(0, 5)
        found = drafting.rules([*tokens[at : at + right], rng.randrange(2, size)], math.inf)[: right + 1]
        assert list(map(plain, found)) == rules[at : at + len(found)]
        assert len(found) == right + 1 or "stop=" in grammar
        drafting.accept(tokens[at])


def test_a_grammar_is_compiled_once_and_not_by_the_caller(llama, monkeypatch):
    threads, matcher = [], grammars.LLMatcher
    monkeypatch.setattr(
        grammars,
        "LLMatcher",
        lambda *args, **options: threads.append(threading.get_ident()) or matcher(*args, **options),
    )
    compiler = Grammars(TokenizerSource(llama), vocab_size(llama))
    for future in [compiler.compiled('start: "a"', ENDS) for _ in range(128)]:
        future.result()
    assert len(threads) == 1
    assert threads != [threading.get_ident()]
