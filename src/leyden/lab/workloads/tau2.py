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
    quick_settings: ClassVar[Json] = {"tasks": ["0"], "max_steps": 12, "output_tokens": 256}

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
        """For the agent or the user, in LiteLLM's terms."""
        arguments: Json = {"temperature": 0, "max_tokens": self.output_tokens}
        if extra:
            arguments["extra_body"] = extra
        if url:
            name = f"hosted_vllm/{name}" if keyed else f"openai/{name}"
            arguments["api_base"] = f"{url}/v1"
            if not keyed:
                arguments["api_key"] = "none"
        return [f"--{role}-llm", name, f"--{role}-llm-args", json.dumps(arguments)]

    def _arguments(self, bench: Bench) -> list[str]:
        target = bench.client.target

        def played_by_arm(role: str) -> list[str]:
            return self._model_flags(role, bench.runtime.model, target.url, bool(target.key), target.extra)

        arguments = ["--domain", self.domain, "--num-trials", str(self.trials)]
        arguments += ["--max-concurrency", str(self.concurrency), "--max-steps", str(self.max_steps)]
        arguments += played_by_arm("agent")
        if self.user_model:
            user_url = self.user_url and base_url(self.user_url)
            arguments += self._model_flags("user", self.user_model, user_url, keyed=False, extra={})
        else:
            arguments += played_by_arm("user")
        if self.tasks:
            arguments += ["--task-ids", *self.tasks]
        return arguments

    def _notes(self, simulations: list[Json]) -> list[str]:
        endings = Counter(str(simulation.get("termination_reason")) for simulation in simulations)
        listed = ", ".join(f"{reason} ({times})" for reason, times in endings.items())
        notes = [f"Conversations ended by {listed}."]
        if not self.user_model:
            notes.append("The arm played the user too.")
        return notes

    async def run(self, bench: Bench) -> None:
        bench.progress.step(self.label)
        started = datetime.now(UTC)
        program = str(Path(self.program).expanduser())
        command = [program, "run", *self._arguments(bench)]
        env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        log = bench.logs / f"tau2-{bench.run_id}.log"
        if key := bench.client.target.key:
            env[_KEY_VARIABLE] = key
            async with running([program, "run", "--help"], log, env) as asked:
                await asked.ended()
            if "--agent-api-key" in log.read_text():  # NVIDIA's repackaging replaces the key unless it is told this
                command += ["--agent-api-key", _KEY_VARIABLE]
        with tempfile.TemporaryDirectory() as folder:
            async with running([*command, "--save-to", f"{folder}/results"], log, env) as tau2:
                status = await tau2.ended()
            simulations = _simulations(Path(folder))
        rewards = _mean_rewards(simulations)
        if rewards:
            notes = self._notes(simulations)
            bench.cells.append(
                self.cell(started=started, scores={"reward": rewards}, notes=notes, cut_short=bool(status))
            )
        if status:
            raise RunError(tau2.cause())
        if not rewards:
            raise RunError(f"tau2 gave no reward; see {log.name} among the logs.")


def _mean_rewards(simulations: list[Json]) -> dict[str, float]:
    """By task, over its trials."""
    rewards = defaultdict(list)
    for simulation in simulations:
        reward = dig(simulation, "reward_info", "reward")
        if isinstance(reward, int | float):
            rewards[str(simulation.get("task_id"))].append(reward)
    return {task: fmean(values) for task, values in sorted(rewards.items())}


def _simulations(folder: Path) -> list[Json]:
    """Releases before 1.0 write a file where later ones make a folder."""
    for path in (folder / "results.json", folder / "results/results.json"):
        try:
            return [dict(simulation) for simulation in json.loads(path.read_bytes())["simulations"]]
        except (OSError, ValueError, LookupError, TypeError):
            continue
    return []
