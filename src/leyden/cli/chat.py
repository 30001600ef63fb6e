"""leyden chat"""

from __future__ import annotations

import re
import sys
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from leyden.cli.options import BlockDrafter, Device, Force, MaxModelLen, Model, Speculate, Threads, speculation
from leyden.errors import RequestError

if TYPE_CHECKING:
    from leyden.library import LLM, Sampling

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _show(text: str, stream: TextIO) -> None:
    """A model's text must not drive the terminal."""
    if stream.isatty():
        text = _CONTROLS.sub("", text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)


def _answer(llm: LLM, messages: list[dict[str, str]], sampling: Sampling) -> dict[str, str]:
    from leyden.chat.prompting.encoding import checked

    checked(messages[-1]["content"])  # bytes in another encoding are the user's to put right, and not a cut emoji
    start = time.perf_counter()
    times = []  # of each token
    reasoning = content = ""
    with closing(llm.chat(messages, sampling)) as deltas:
        for delta in deltas:
            times.append(time.perf_counter())
            _show(delta.reasoning, sys.stderr)
            reasoning += delta.reasoning
            thinking_ends = reasoning and not content and (delta.text or delta.finish_reason)
            if thinking_ends:
                print(file=sys.stderr)
            _show(delta.text, sys.stdout)
            content += delta.text
    print(flush=True)
    rate = f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if len(times) > 1 else ""
    cut = ", cut off at the limit" if delta.finish_reason == "length" else ""
    print(f"[first token in {times[0] - start:.2f} s; {len(times)} tokens{rate}{cut}; {llm.place}]", file=sys.stderr)
    return {"role": "assistant", "content": content, "reasoning_content": reasoning}


def _converse(llm: LLM, sampling: Sampling) -> None:
    terminal = sys.stdin.isatty()
    if terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        print("Ctrl-C drops a reply, /clear starts afresh, and Ctrl-D leaves.", file=sys.stderr)
    messages: list[dict[str, str]] = []
    while True:
        try:
            line = input("> " if terminal and sys.stdout.isatty() else "").strip("\ufeff\r")
        except EOFError:
            return
        if line.strip() == "/clear":
            messages = []
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, _answer(llm, asked, sampling)]
            except (KeyboardInterrupt, RequestError) as error:
                if not terminal:
                    raise
                print(f"\n{error}", file=sys.stderr)


def chat(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(help="One question. Without it, the chat is interactive.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.", show_default="the model's")] = None,
    seed: Annotated[int | None, typer.Option(help="Repeat a sampled reply.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
    max_model_len: MaxModelLen = None,
    device: Device = "auto",
    threads: Threads = None,
    speculate: Speculate = "auto",
    drafter: BlockDrafter = None,
    force: Force = False,
) -> None:
    """Talk to a model. The answer streams to stdout; its thinking and its speed go to stderr."""
    from leyden.library import LLM, Sampling
    from leyden.runtimes.sizing import demand_for, require_room

    sampling = Sampling(temperature=temperature, seed=seed, max_tokens=max_tokens)
    drafts = speculation(speculate)
    if not force:
        require_room(model, device, demand_for(max_model_len, drafts, drafter), ("--max-model-len", "--speculate"))
    llm = LLM(model, device=device, threads=threads, max_model_len=max_model_len, speculate=drafts, drafter=drafter)
    if prompt is None:
        _converse(llm, sampling)
    else:
        _answer(llm, [{"role": "user", "content": prompt}], sampling)
