import json

import pytest

from leyden.chat.grammars.compile_check import compile_error
from leyden.child_process import Channel


def grammar(lark):
    return json.dumps({"grammars": [{"lark_grammar": lark}]})


def test_a_grammar_that_ends_the_compiler_is_refused_and_the_next_is_checked():
    chain = "\n".join(f"T{n}: T{n + 1}" for n in range(30_000))
    assert compile_error(grammar(f'start: T0\n{chain}\nT30000: "a"')) == "it is nested too deeply"
    assert compile_error(grammar('start: "after a crash"')) is None


def test_an_interrupted_check_leaves_no_answer_for_the_next(monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Channel, "receive", interrupted)
        with pytest.raises(KeyboardInterrupt):
            compile_error(grammar('start: "interrupted"'))
    assert "undefined_rule" in compile_error(grammar("start: undefined_rule"))
