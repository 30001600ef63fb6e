"""The `leyden` command with an engine that says what a script tells it to, since random weights write noise.

LEYDEN_BENCH_SCRIPT names a JSON object of replies, as token ids, by the seed of the request that gets each.
Everything else is real: the model runs, a token is sampled, and only then is it replaced.
"""

import json
import os
import sys
from pathlib import Path

from leyden import cli
from leyden.engine import job
from leyden.engine.process import client as process
from leyden.engine.process import worker
from leyden.engine.sampler import Sampler

REPLIES = json.loads(Path(os.environ["LEYDEN_BENCH_SCRIPT"]).read_text())


class ScriptedSampler(Sampler):
    def __init__(self, sampling, *others):
        super().__init__(sampling, *others)
        self._script = iter(REPLIES.get(str(sampling.seed), ()))

    def draw(self, *arguments):
        return next(self._script, super().draw(*arguments))


if sys.argv[1] == "serve":
    process.WORKER = "benchmarks.scripted"
    cli.main()
else:
    job.Sampler = ScriptedSampler
    worker.main()
