"""Replies from a model in this process."""

from contextlib import closing

from leyden.cli.chatting.display import Display
from leyden.library import LLM, Sampling


def answer(llm: LLM, sampling: Sampling, messages: list[dict[str, str]], display: Display) -> None:
    tokens = 0
    with closing(llm.chat(messages, sampling, on_progress=display.progress)) as deltas:
        for delta in deltas:
            tokens += 1
            display.add(delta.reasoning, delta.text)
    display.finish(tokens, delta.finish_reason, llm.place)
