"""Drives the tau2-bench program against an arm, and records the reward of each task."""

import json
import shutil
import tempfile
from collections import Counter, defaultdict
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import ClassVar, Literal

from pydantic import Field

from leyden.client.reply import Json, dig
from leyden.client.target import base_url
from leyden.errors import LeydenError
from leyden.lab.load.bench import Bench, RunError
from leyden.lab.settings import Name, OneOrMore, Tokens
from leyden.lab.workloads.base import Workload
from leyden.runtimes.process import running

_KEY_VARIABLE = "HOSTED_VLLM_API_KEY"  # LiteLLM reads it for hosted_vllm/ models, and leaves OpenAI's to the user's


class Tau2(Workload):
    kind = "tau2"
    small: ClassVar[Json] = {"tasks": ["0"], "max_steps": 12, "output_tokens": 256}

    program: str = "tau2"
    domain: Literal["airline", "retail", "telecom"] = "airline"
    tasks: OneOrMore[Name] | None = None  # all of the domain's
    trials: int = Field(1, ge=1, le=100)
    concurrency: int = Field(3, ge=1, le=256)
    max_steps: int = Field(200, ge=1, le=10_000)
    output_tokens: Tokens = 8192
    user_model: str | None = None  # at `user_url`, or else a name that LiteLLM knows. By default the arm itself
    user_url: str | None = None

    def record(self) -> Json:
        return super().record() | {"program": Path(self.program).name}

    def check(self, compared: bool) -> None:
        if not shutil.which(Path(self.program).expanduser()):
            raise LeydenError(
                f"{self.program} is not installed. It comes from the repository sierra-research/tau2-bench; "
                "the package that is called tau2 is something else."
            )
        if (compared or self.user_url) and not self.user_model:
            raise LeydenError("tau2 needs user_model, so that every arm meets the same simulated user.")
        if self.user_url:
            base_url(self.user_url)

    def _model_flags(self, role: str, name: str, url: str | None, keyed: bool, extra: Json) -> list[str]:
        arguments: Json = {"temperature": 0, "max_tokens": self.output_tokens} | (
            {"extra_body": extra} if extra else {}
        )
        if url:
            name = f"{'hosted_vllm' if keyed else 'openai'}/{name}"
            arguments |= {"api_base": f"{url}/v1"} | ({} if keyed else {"api_key": "none"})
        return [f"--{role}-llm", name, f"--{role}-llm-args", json.dumps(arguments)]

    async def run(self, bench: Bench) -> None:
        bench.progress.step(self.label)
        target, program, started = bench.client.target, str(Path(self.program).expanduser()), datetime.now(UTC)
        arm = (bench.runtime.model, target.url, bool(target.key), target.extra)
        user = (self.user_model, self.user_url and base_url(self.user_url), False, {}) if self.user_model else arm
        command = [program, "run", "--domain", self.domain, "--num-trials", str(self.trials)]
        command += ["--max-concurrency", str(self.concurrency), "--max-steps", str(self.max_steps)]
        command += [*self._model_flags("agent", *arm), *self._model_flags("user", *user)]
        command += ["--task-ids", *self.tasks] if self.tasks else []
        env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True"} | ({_KEY_VARIABLE: target.key} if target.key else {})
        log = bench.logs / f"tau2-{bench.run_id}.log"
        if target.key:  # NVIDIA's repackaging replaces the key unless it is told the variable
            async with running([program, "run", "--help"], log, env) as asked:
                await asked.ended()
            command += ["--agent-api-key", _KEY_VARIABLE] if "--agent-api-key" in log.read_text() else []
        with tempfile.TemporaryDirectory() as folder:
            async with running([*command, "--save-to", f"{folder}/results"], log, env) as tau2:
                status = await tau2.ended()
            simulations = _simulations(Path(folder))
        rewards = defaultdict(list)
        for simulation in simulations:
            if isinstance(reward := dig(simulation, "reward_info", "reward"), int | float):
                rewards[str(simulation.get("task_id"))].append(reward)
        endings = Counter(str(simulation.get("termination_reason")) for simulation in simulations)
        notes = [f"Conversations ended by {', '.join(f'{reason} ({n})' for reason, n in endings.items())}."]
        notes += [] if self.user_model else ["The arm played the user too."]
        if rewards:
            scores = {"reward": {task: fmean(values) for task, values in sorted(rewards.items())}}
            bench.cells.append(self.cell(started=started, scores=scores, notes=notes, cut_short=bool(status)))
        if status or not rewards:
            raise RunError(tau2.cause() if status else f"tau2 gave no reward; see {log.name} among the logs.")


def _simulations(folder: Path) -> list[Json]:
    """Releases before 1.0 write a file where later ones make a folder."""
    for path in (folder / "results.json", folder / "results/results.json"):
        try:
            return [dict(simulation) for simulation in json.loads(path.read_bytes())["simulations"]]
        except (OSError, ValueError, LookupError, TypeError):
            continue
    return []
