"""Speculation: what a step costs by its drafts, what copying gains on real weights, and what useless drafts lose."""

import heapq
import inspect
import random
import statistics
import sys
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.materials import SMOLLM_360M, Materials
from benchmarks.paired import Lane, race, random_ids
from benchmarks.residence import resident
from benchmarks.tables import spread, target, verdict
from leyden.chat.conversation import Conversation
from leyden.chat.prompting.prompts import Prompter
from leyden.engine.engine import Engine
from leyden.engine.loading import find_model
from leyden.engine.types import EngineOptions, Request, Sampling

PUBLISHED_TOKENS_A_STEP = {3: 2.87, 5: 3.42, 7: 3.69}  # NVIDIA's, for Lightning's MTP
MOST_VERIFY, MOST_DRAFT, LEAST_COPY_GAIN, MOST_LOSS = 2.0, 0.4, 2, 0.03


def engine_of(folder: Path, threads: int, speculate: int | str, drafter: Path | None = None) -> Engine:
    return Engine(folder, EngineOptions(threads=threads, cache_bytes=0, speculate=speculate, drafter=drafter))


def random_requests(streams: int, tokens: int) -> list[Request]:
    rng = random.Random(streams)
    return [
        Request(n, random_ids(rng, 8), Sampling(seed=n, max_tokens=tokens, ignore_eos=True)) for n in range(streams)
    ]


def step_costs(
    folder: Path, threads: int, lengths: Sequence[int], published: dict[int, float], drafter: Path | None = None
) -> tuple[dict[int, float], dict[int, float]]:
    """The medians of verifying and of drafting, in plain steps, by length."""
    engines = {length: engine_of(folder, threads, length, drafter) for length in (0, *lengths)}
    verify, draft = {n: [] for n in engines}, {n: [] for n in engines}

    def timed_step(engine: Engine) -> float:
        start = time.perf_counter()
        engine.step()
        return time.perf_counter() - start

    while engines[1].warm():
        pass
    for engine in engines.values():
        reply = engine.submit(random_requests(1, 1000)[0])
        while len(reply.outputs) < 2:
            engine.step()
    for _ in range(40):
        for length, engine in engines.items():
            time.sleep(0.003)
            drafting = timed_step(engine) if length else 0  # a draft model has a step of its own
            verifying = timed_step(engine)
            if length == 0:
                plain = verifying
            verify[length].append(verifying / plain)
            draft[length].append(drafting / plain)
    print("\n| Drafts | Verifying, in plain steps | Drafting | Projected speed-up |\n|---|---|---|---|")
    for length in list(engines)[1:]:
        cost, tokens = (
            statistics.median(verify[length]) + statistics.median(draft[length]),
            published.get(length),
        )
        projected = f"{tokens / cost:.2f}x at {tokens} tokens a step" if tokens else ""
        print(f"| {length} | {spread(verify[length], 2)} | {spread(draft[length], 2)} | {projected} |")
    verifying, drafting = ({n: statistics.median(costs[n]) for n in lengths} for costs in (verify, draft))
    return verifying, drafting


def against_off(
    name: str,
    folder: Path,
    threads: int,
    requests: list[Request],
    rounds: int,
    least: float,
    drafter: Path | None = None,
) -> bool:
    speeds, ratios = [], []
    for round in range(rounds):
        off, auto = lanes = [
            Lane(engine_of(folder, threads, setting, drafter), requests) for setting in ("off", "auto")
        ]
        race(*lanes[:: -1 if round % 2 else 1])
        if off.ids != auto.ids:
            sys.exit(f"{name}: drafts changed the answer.")
        speeds.append(off.rate)
        ratios.append(auto.rate / off.rate)
        load = auto.engine.load()
        del off, auto, lanes  # so that the next pair has their memory
    accepted = f"{load.accepted_tokens} of {load.draft_tokens}"
    holds = statistics.median(ratios) >= least
    print(f"| {name} | {spread(speeds)} | {spread(ratios, 3)} | {accepted} | {least:g}x{verdict(holds)} |", flush=True)
    return holds


def compare(materials: Materials, threads: int, rounds: int) -> bool:
    full, small = materials.checkpoint("full"), find_model(SMOLLM_360M)
    with resident(full):
        verifying, drafting = step_costs(full, threads, (1, 2, 3, 5, 7), PUBLISHED_TOKENS_A_STEP)
    holds = [
        target(f"verifying 3 drafts takes at most {MOST_VERIFY} steps", verifying[3] <= MOST_VERIFY),
        target(f"making 3 drafts takes at most {MOST_DRAFT} steps", drafting[3] <= MOST_DRAFT),
    ]
    print("\n| Task | Off, tokens/s | Auto against off | Drafts accepted | Target |\n|---|---|---|---|---|")
    with resident(full):
        for name, streams, tokens in ("full, 1 stream", 1, 256), ("full, 16 streams", 16, 40):
            holds.append(against_off(name, full, threads, random_requests(streams, tokens), rounds, 1 - MOST_LOSS))

    code, prompter = inspect.getsource(textwrap.indent), Prompter(small)
    paragraph = " ".join(heapq.__about__.split("\n\n")[2].split() + heapq.__about__.split("\n\n")[9].split())
    for name, text, least in (
        (
            "edit code",
            f"```python\n{code}```\n\nRewrite this function with `prefix` renamed to `margin`.",
            LEAST_COPY_GAIN,
        ),
        (
            "proofread",
            f"Correct any spelling mistakes in this text, and give the whole text back.\n\n{paragraph}",
            LEAST_COPY_GAIN,
        ),
        ("write a story", "Write a story about a lighthouse.", 1 - MOST_LOSS),
    ):
        prompt = prompter.chat(Conversation.parse(messages=[{"role": "user", "content": text}]))
        request = prompt.request(0, Sampling(temperature=0, max_tokens=256))
        holds.append(against_off(f"SmolLM2-360M, {name}", small, threads, [request], rounds, least))
    return all(holds)
