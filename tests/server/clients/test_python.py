"""Programs that others wrote, against a real server."""

import json
import os
import subprocess
import sys

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.messages import ThinkingPart
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.running import server
from tests.server.scripts import ANSWER, ASK, GREETING, HELLO, LEGS, RESULT, THOUGHT


def pydantic_model(api, kind):
    if kind is AnthropicModel:
        return kind("m", provider=AnthropicProvider(base_url=api.url, api_key="none"))
    return kind("m", provider=OpenAIProvider(base_url=api.url + "/v1", api_key="none"))


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
def test_pydantic_ai_thinks_calls_a_tool_answers_and_goes_on(api, kind):
    agent, asked = Agent(pydantic_model(api, kind)), []

    @agent.tool_plain
    def get_weather(city: str) -> str:
        asked.append(city)
        return RESULT["content"]

    result = agent.run_sync(ASK["content"])
    assert (asked, result.output) == (["Porto"], ANSWER)
    thought = result.all_messages()[1].parts[0]
    assert isinstance(thought, ThinkingPart)
    assert THOUGHT in (thought.content or thought.provider_details["raw_content"])
    assert agent.run_sync(HELLO["content"], message_history=result.all_messages()).output == GREETING


class Legs(BaseModel):
    total: int = Field(ge=0, le=99)


@pytest.mark.parametrize("output", [Legs, NativeOutput(Legs)])
def test_pydantic_ai_gets_its_output_type_at_the_first_try(api, output):
    agent = Agent(pydantic_model(api, OpenAIChatModel), output_type=output, retries=0)
    assert isinstance(agent.run_sync(LEGS["content"], model_settings={"seed": 0}).output, Legs)


def test_schemathesis_finds_no_server_error(hybrid, tmp_path):
    with server(hybrid, tmp_path / "log", "--max-model-len", 128) as api:
        flags = "--checks not_a_server_error --max-examples 25 --seed 1 --phases examples,fuzzing --no-color"
        # A random model's name would stop every request at the 404, and of many random settings one is nearly
        # always out of range. So every other request keeps only three, and is given a prompt if it has none.
        (tmp_path / "hooks.py").write_text(
            "import itertools, schemathesis\n"
            "calls = itertools.count()\n"
            "@schemathesis.hook\n"
            "def before_call(context, case, kwargs):\n"
            "    if isinstance(case.body, dict):\n"
            "        case.body.pop('model', None)\n"
            "        if next(calls) % 2:\n"
            "            texts = {name: case.body.get(name) or 'a' for name in ('prompt', 'input')}\n"
            "            names = {*list(case.body)[:3], 'messages'}\n"
            "            kept = {name: value for name, value in case.body.items() if name in names}\n"
            "            kept |= {} if 'messages' in kept else texts\n"
            "            case.body = kept if 'completions' in case.path else kept | {'prompt': None}\n"
        )
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{api.url}/openapi.json", *flags.split()]
        environment = os.environ | {"SCHEMATHESIS_HOOKS": "hooks"}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]
        assert all(f" {kind}" in api.log.read_text() for kind in ("cmpl-", "chatcmpl-", "resp_", "msg_"))


QUESTIONS = [
    ("The capital of France is", ["Paris", "a banana", "Berlin"], 0),
    ("Water freezes at zero degrees", ["of freedom", "Celsius"], 1),
    ("Two plus two makes", ["nine hundred", "four"], 1),
    ("Der Hund ist groß, die Maus ist", ["klein", "größer 🙂"], 0),
]


def test_lm_eval_scores_a_task_as_its_transformers_back_end_does(smollm, tmp_path):
    rows = [json.dumps({"text": text, "choices": choices, "label": label}) for text, choices, label in QUESTIONS]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "small", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test", "output_type": "multiple_choice", "doc_to_text": "text", "doc_to_choice": "choices",
        "doc_to_target": "label", "metric_list": [{"metric": "acc"}],
    }  # fmt: skip
    (tmp_path / "small.yaml").write_text(json.dumps(task))

    def scores(model, arguments):
        flags = f"--model {model} --include_path . --tasks small --device cpu --log_samples --output_path {model}"
        command = [sys.executable, "-m", "lm_eval", *flags.split(), "--model_args", arguments]
        environment = os.environ | {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        (samples,) = (tmp_path / model).rglob("samples_*.jsonl")
        samples = [json.loads(line) for line in samples.read_text().splitlines()]
        pairs = [pair for sample in samples for pair in sample["filtered_resps"]]
        return [float(pair[0]) for pair in pairs], [pair[1] for pair in pairs], [sample["acc"] for sample in samples]

    with server(smollm, tmp_path / "log") as api:
        logprobs, *ours = scores("local-completions", f"model=m,base_url={api.url}/v1/completions")
    expected, *theirs = scores("hf", f"pretrained={smollm},dtype=float32")
    assert (len(logprobs), logprobs, ours) == (9, pytest.approx(expected, abs=0.02), theirs)
