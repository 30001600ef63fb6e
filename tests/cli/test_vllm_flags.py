"""`leyden serve` in the place of `vllm serve`."""

import os
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

import leyden
from leyden.cli import app
from leyden.engine.loading import LoadedModel
from leyden.engine.types import EngineOptions
from leyden.errors import DeviceMemoryError
from leyden.server import run
from tests.drafters import drafter_for
from tests.running import invoke, server
from tests.server.scripts import HELLO
from tests.toys import TEMPLATE


@pytest.fixture
def options_for(hybrid, monkeypatch, tmp_path):
    """Those that a command line would start the engine with."""
    started, drafter = [], drafter_for(hybrid, tmp_path / "drafter", "dspark")
    monkeypatch.setattr(run, "serve", lambda listener, engine, folder, name, options, *_: started.append(options))

    def parse(line):
        invoke("serve", *shlex.split(line.replace("{draft}", str(drafter))), "--port", 0, "--force", hybrid)
        return started.pop()

    return parse


def test_every_recipe_for_one_gpu_is_taken(options_for):
    book = tomllib.loads((Path(leyden.__file__).parent / "runtimes/recipes.toml").read_text())
    lines = re.findall(r'flags\.vllm = "(.*)"', (Path(leyden.__file__).parent / "runtimes/recipes.toml").read_text())
    lines += book["runtime"]["vllm"]["speculate"].values()
    for recipe in book["recipe"]:
        if recipe["name"].startswith("vllm/") and "--tensor-parallel-size" not in recipe.get("flags", ""):
            lines += [recipe.get("flags", ""), *recipe.get("drafters", {}).values()]
    assert len(lines) > 15
    for line in lines:
        assert options_for(line).cache_bytes == (0 if "--no-enable-prefix-caching" in line else None)


def test_the_flags_that_have_a_meaning_set_it(options_for):
    options = options_for(
        "--max_num_batched_tokens=64 --gpu-memory-utilization 0.5 --kv-cache-dtype fp8 -tp 1 --no-async-scheduling "
        "--speculative-config.method mtp --speculative_config.num_speculative_tokens 2 --dtype bfloat16"
    )
    assert (options.most_step_tokens, options.gpu_share, options.narrow_kv, options.drafts) == (64, 0.5, True, 2)
    assert options_for("""--speculative-config '{"method":"eagle3","model":"a/b"}'""").speculate == "auto"
    options = options_for("""--speculative-config '{"method":"dspark","model":"{draft}","num_speculative_tokens":5}'""")
    assert (options.drafts, options.drafter.name) == (5, "drafter")


def test_yarn_is_taken_as_qwens_cards_give_it(options_for):
    yarn = '{"rope_type": "yarn", "factor": 4.0}'
    overrides = f"""--hf-overrides '{{"text_config": {{"rope_parameters": {yarn}}}}}'"""
    for line in (f"--rope-scaling '{yarn}'", overrides):
        assert options_for(line).rope_scaling == {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('--hf-overrides {"num_hidden_layers":2}', "with no other setting"),
        ("--rope-scaling yarn", "not JSON"),
        ("--tensor-parallel-size 2", "one device"),
        ("--speculative-config [", "not JSON"),
        ("--speculative-config {} --speculate 2", "contradicts"),
        ("--kv-cache-dtype fp4", "is not auto"),
        ("--moe-backend --port 0", "needs a value"),
        ("--enable-lora", "No such option"),
    ],
)
def test_what_would_change_the_meaning_is_refused(hybrid, line, words):
    result = CliRunner().invoke(app, ["serve", str(hybrid), *line.split()], env={"COLUMNS": "200"})
    assert (result.exit_code, words in result.output) == (2, True)


def test_a_published_line_serves_with_its_key_and_its_template(hybrid, tmp_path):
    (tmp_path / "own.jinja").write_text("OWN" + TEMPLATE)
    flags = ["--mamba-backend", "flashinfer", "--reasoning-parser", "nemotron_v3", "--enforce-eager"]
    flags += ["--chat-template", tmp_path / "own.jinja"]
    with server(hybrid, tmp_path / "log", *flags, env=os.environ | {"VLLM_API_KEY": "k1"}) as api:
        body = {"messages": [HELLO], "return_token_strs": True}
        assert api.http.post("/tokenize", json=body).status_code == 401
        assert api.http.post("/tokenize", json=body, headers={"x-api-key": "k1"}).json()["token_strs"][:3] == [*"OWN"]
    (line,) = (line for line in api.log.read_text().splitlines() if "--mamba-backend" in line)
    assert line.endswith("--mamba-backend --reasoning-parser --enforce-eager")


def test_batched_tokens_only_bound_a_step(hybrid):
    steps = [LoadedModel(hybrid, EngineOptions(most_step_tokens=most)).capacity.step_tokens for most in (64, 16384)]
    assert steps == [64, 1024]


def test_a_share_of_a_gpu_bounds_what_is_taken_of_it(hybrid, triton):
    def capacity(share):
        return LoadedModel(hybrid, EngineOptions(device="interpreter", gpu_share=share, most_step_tokens=128)).capacity

    assert capacity(1.0).step_tokens == 128
    with pytest.raises(DeviceMemoryError, match="raise --gpu-memory-utilization"):
        capacity(0.0001)
