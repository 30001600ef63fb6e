"""What a JSON schema costs in decode, on `slice`. Random weights stay inside its strings, where a mask costs most."""

import random

from benchmarks.materials import Materials
from benchmarks.paired import Lane, race, random_ids
from benchmarks.residence import read_through
from benchmarks.tables import target
from leyden.chat.grammars.reply import answer_grammar
from leyden.chat.grammars.structure import Structure
from leyden.engine.engine import Engine
from leyden.engine.types import EngineOptions, Request, Sampling

MOST_LOSS = 0.05


def _facts(text: dict[str, object]) -> dict[str, object]:
    fields = {
        "statement": text,
        "kind": {"enum": ["rule", "date", "amount"]},
        "page": {"type": "integer", "maximum": 999, "minimum": 1},
    }
    fact = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": fact, "minItems": 50}


def compare(materials: Materials, threads: int) -> bool:
    folder, options = materials.checkpoint("slice"), EngineOptions(threads=threads, cache_bytes=0, speculate="off")
    prompt, sampling = random_ids(random.Random(0), 8), Sampling(seed=0, max_tokens=384, ignore_eos=True)
    schemas = {
        "Free strings": {"type": "string"},
        "Strings of up to 80 characters": {"type": "string", "maxLength": 80},
    }
    grammars = [None, *(answer_grammar(Structure("json", _facts(text), "schema")).source for text in schemas.values())]
    read_through(folder)
    free, *lanes = (Lane(Engine(folder, options), [Request(0, prompt, sampling, grammar=one)]) for one in grammars)
    for lane in lanes:
        lane.engine.prepare_grammars()
    race(free, *lanes)
    print(f"\n| Schema | Tokens/s | Cost |\n|---|---|---|\n| None | {free.rate:.1f} | |")
    for name, lane in zip(schemas, lanes, strict=True):
        print(f"| {name} | {lane.rate:.1f} | {1 - lane.rate / free.rate:.1%} |")
    slowest = min(lane.rate for lane in lanes)
    return target(f"a schema costs under {MOST_LOSS:.0%}", slowest > (1 - MOST_LOSS) * free.rate)
