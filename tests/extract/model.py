"""A model that quotes each sentence of a section, and a judge that goes by a statement's words.

`python -m tests.extract.model PORT FOLDER` logs to FOLDER/calls, and holds its replies once FOLDER/gate says that
enough have begun.
"""

import asyncio
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from tests.lab.mock import Mock


def facts_of(section, constrained):
    for sentence in re.findall(r"[^\s.][^.]*\.", " ".join(section.split())):
        evidence = sentence.upper() if "paraphrase" in sentence and not constrained else sentence
        yield {
            "evidence": evidence,
            "statement": sentence,
            "kind": "Constraint" if "must" in sentence else "Observation",
        }


def records_of(section):
    for fact in facts_of(section, constrained=True):
        sentence = fact["evidence"]
        amount = int(re.search(r"\d+", sentence)[0]) + ("misread" in sentence)
        yield {"evidence": sentence, "record": {"amount": amount, "terms": {"payer": sentence.split()[0]}}}


def verdicts_on(text):
    facts = [json.loads(line) for line in re.findall(r"^\d+\. (\{.*)", text.rpartition("Facts:\n")[2], re.MULTILINE)]
    for n, fact in enumerate(facts, 1):
        words = fact["statement"]
        if "never judged" not in words and not ("shy" in words and len(facts) > 1):
            axes = {"supported": "false" not in words, "faithful": True, "atomic": " and " not in words}
            yield {"fact": n, **axes, "kind": fact["kind"], "clean": all(axes.values()) != ("torn" in words)}


@dataclass
class Reader(Mock):
    folder: Path | None = None

    def script(self, body, tokens, hit):
        grammar, text = body.get("structured_outputs", {}).get("grammar", ""), body["messages"][-1]["content"]
        if "zq7" in grammar:
            return ["zq7"], None
        if "\n\nFacts:\n" in text:
            reply = {"verdicts": list(verdicts_on(text)), "missed": ["Something."] * ("missed" in text)}
        elif "You draw records" in body["messages"][0]["content"]:
            reply = {"facts": list(records_of(text.partition("Section:\n")[2]))}
        else:
            reply = {"facts": list(facts_of(text.partition("Section:\n")[2], "evidence ::=" in grammar))}
        return re.findall(".{1,100}", json.dumps(reply)), None

    async def generate(self, request, body):
        del self.bodies[:-1000]
        text = body["messages"][-1]["content"]
        if "poison" in text:
            return web.json_response({"error": {"message": "too long"}}, status=400)
        if not self.folder or "Section:" not in text:
            return await super().generate(request, body)
        calls, gate = self.folder / "calls", self.folder / "gate"

        def log(event):
            with calls.open("a") as file:
                print(json.dumps([event, text]), file=file)

        log("asked")
        try:
            while calls.read_text().count('["begun"') >= int(gate.read_text() or 0):
                await asyncio.sleep(0.02)
        except asyncio.CancelledError:
            log("dropped")
            raise
        log("begun")
        response = await super().generate(request, body)
        log("done")
        return response


if __name__ == "__main__":
    reader = Reader(cache=0, folder=Path(sys.argv[2]) if sys.argv[2:] else None)
    web.run_app(
        reader.application(),
        host="127.0.0.1",
        port=int(sys.argv[1]),
        print=None,
        handler_cancellation=True,
        shutdown_timeout=0.1,
    )
