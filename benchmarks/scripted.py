"""The `leyden` command with an engine that says what a script tells it to, since random weights write noise.

LEYDEN_BENCH_SCRIPT names a JSON object of replies, as token ids, by the seed of the request that gets each.
Everything else is real: the model runs, a token is sampled, and only then is it replaced.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from leyden import cli
from leyden.engine import sequences
from leyden.engine.process import client, worker
from leyden.engine.sampling.constraint import Constraint

REPLIES = json.loads(Path(os.environ["LEYDEN_BENCH_SCRIPT"]).read_text())


class ScriptedConstraint(Constraint):
    def __init__(self, request, *others):
        super().__init__(request, *others)
        self._script = REPLIES.get(str(request.sampling.seed), ())

    def _rule(self):
        rule = super()._rule()
        if self._written >= len(self._script):
            return rule
        return replace(rule, substitute=self._script[self._written], replaced=frozenset())


if sys.argv[1] == "serve":
    client.WORKER = "benchmarks.scripted"
    cli.main()
else:
    sequences.Constraint = ScriptedConstraint
    worker.main()
