"""What `up` would run. No GPU and no Docker engine take part."""

import json
import os
import shlex
import subprocess
import sys

import pytest
import yaml

from leyden.errors import LeydenError
from leyden.runtimes import docker
from leyden.runtimes.choice import choose
from leyden.runtimes.hardware import Gpu, Hardware
from leyden.runtimes.launch import Site, server
from leyden.runtimes.options import HostingOptions
from leyden.runtimes.preflight import preflight
from leyden.runtimes.recipes import recipe_book
from tests.conftest import program
from tests.running import invoke


@pytest.fixture(autouse=True)
def nothing_outside(tmp_path, monkeypatch):
    monkeypatch.setenv("LEYDEN_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "a, $b 'c"))
    monkeypatch.setattr(docker, "ask", lambda *_, **__: None)
    monkeypatch.setattr(docker, "why_unavailable", lambda: "Docker is not installed")


def planned(*arguments):
    result = invoke("up", "--dry-run", *arguments)
    return shlex.split(result.stdout.replace("\\\n", ""), comments=True), result.stderr


def value(words, flag):
    assert words.count(flag) == 1
    return words[words.index(flag) + 1]


def test_an_h100_needs_neither_the_hardware_nor_the_download(tmp_path):
    words, remarks = planned("lightning", "--gpu", "h100", "--speculate", "dspark")
    assert (words[:2], value(words, "--publish")) == (["docker", "run"], "127.0.0.1:8000:8000")
    assert any(word.startswith("vllm/vllm-openai:v0.27.1@sha256:") for word in words)
    draft = json.loads(value(words, "--speculative-config"))
    assert (draft["method"], draft["model"]) == (
        "dspark",
        "/models/1/snapshots/d10c6ff40d6e69d1f92e407e027de3eafdb77645",
    )
    assert value(words, "--reasoning-parser") == "nemotron_v3"
    assert "vllm/h100-latency" in remarks
    assert "never started" in remarks
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("model", "gpu", "recipe"),
    [
        ("lightning-bf16", "h100", "vllm/h100-bf16"),
        ("lightning", "b200", "vllm/b200"),
        ("lightning", "a100", "vllm/a100"),
        ("lightning", "dgx-spark", "vllm/dgx-spark"),
        ("lightning", "rtx5090", "llama.cpp/cuda"),
        ("lightning", "strix-halo", "llama.cpp/strix-halo-vulkan"),
        ("lightning", "GeForce RTX 4070 Ti SUPER", "llama.cpp/cuda"),
        ("lightning", "Radeon RX 7900 XTX", "llama.cpp/vulkan"),
        ("lightning", "m4-pro-48gb", "llama.cpp/metal"),
        ("owner/other", "a100", "vllm/gpu"),
    ],
)
def test_auto_picks_for_the_hardware(model, gpu, recipe):
    assert f"Recipe {recipe}," in planned(model, "--gpu", gpu)[1]


@pytest.mark.parametrize("gpu", ["h100", "h200", "b200", "a100", "dgx-spark"])
def test_by_default_a_thinking_budget_is_heeded(gpu):
    words, remarks = planned("lightning", "--gpu", gpu)
    assert "dspark" not in " ".join(words)
    assert "thinking budget" not in remarks
    assert (
        "refuses requests that have a thinking budget" in planned("lightning", "--gpu", gpu, "--speculate", "dspark")[1]
    )
    if gpu != "a100":
        words, _ = planned("lightning", "--gpu", gpu, "--runtime", "sglang")
        assert {"--enable-strict-thinking", "SGLANG_MAX_THINK_TOKENS=1048576"} <= set(words)


def test_leydens_own_gpu_recipe_is_taken_when_it_is_asked_for():
    words, remarks = planned("lightning", "--gpu", "h100", "--runtime", "leyden")
    assert "Recipe leyden/gpu," in remarks
    assert ("serve" in words, value(words, "--device")) == (True, "auto")


def test_options_replace_a_recipes_flags():
    flags = ["--speculate", "mtp", "--max-model-len", 4096, "--tp", 4, "--nodes", 2, "--node-rank", 1, "--head", "h"]
    words, _ = planned("lightning", "--gpu", "b200", *flags, "--", "--seed", "{x}")
    assert json.loads(value(words, "--speculative-config"))["moe_backend"] == "triton"
    expected = {"--max-model-len": "4096", "--tensor-parallel-size": "4", "--gpus": '"device=0,1"', "--seed": "{x}"}
    assert {flag: value(words, flag) for flag in expected} == expected
    assert (value(words, "--network"), value(words, "--host"), "--headless" in words) == ("host", "127.0.0.1", True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("lightning --gpu h100 -- --trust_remote", "no remote code"),
        ("lightning --gpu h100 -- --api-key=x", "does not belong in a command"),
        ("lightning --gpu rtx-5090 --runtime vllm", "No recipe is published"),
        ("lightning-bf16 --gpu a100-40gb --recipe h100-bf16", "It would fit with --tp 2"),
        ("lightning --recipe strix-halo-rocm --speculate dflash", "takes --speculate off or mtp"),
        ("lightning --gpu h100 -- -tp 2", "give --tp before"),
        ("lightning-bf16 --gpu rtx-5090", "needs a GGUF"),
        ("lightning --program llama-server", "needs --runtime or --recipe"),
        ("lightning --gpu voodoo", "there are h100"),
        ("lightning --name ../x", "cannot be a name"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(LeydenError, match=words):
        planned(*arguments.split())


@pytest.mark.parametrize("recipe", [r for r in recipe_book().recipe if r.pinned_image], ids=lambda recipe: recipe.name)
def test_docker_compose_reads_the_file(recipe, tmp_path):
    model = "owner/other" if not recipe.models else recipe.models[0].replace("*", "owner/other:Q4_0")
    if model in recipe_book().kind:
        model = f"owner/{model}" + ":Q4_0" * recipe.runtime_spec.gguf
    choice = choose(options := HostingOptions(model, recipe=recipe.name, image=recipe.pinned_image, dry=True))
    member = server(choice, options, Site("s", tmp_path / "key"), 0, "127.0.0.1", 8000)
    flags = ["--recipe", recipe.name, "--image", recipe.pinned_image, "--name", "s", "--api-key-file", tmp_path / "key"]
    text = invoke("up", model, "--compose", *flags).stdout
    read = subprocess.run([program("docker-compose"), "-f", "-", "config"], input=text, capture_output=True, text=True)
    assert (read.returncode, read.stderr) == (0, "")
    service = yaml.safe_load(read.stdout.replace("$$", "$"))["services"]["server"]
    assert service["entrypoint"] + service["command"] == member.arguments
    assert service["ports"][0]["host_ip"] == "127.0.0.1"
    assert service["volumes"][0]["source"] == member.container.mounts["/models/0"]


@pytest.mark.parametrize("runtime", ["vllm", "sglang"])
def test_the_key_reaches_the_program_outside_its_command(runtime, tmp_path):
    (tmp_path / "key").write_text(key := """a:b#'"$(x)""")
    show = (
        "import os, sys, yaml; print(os.environ.get('VLLM_API_KEY') or yaml.safe_load(open(sys.argv[-1]))['api-key'])"
    )
    options = HostingOptions(
        "lightning", runtime, gpu="h100", program=shlex.join([sys.executable, "-c", show]), dry=True
    )
    member = server(choose(options), options, Site("s", tmp_path / "key"), 0, "127.0.0.1", 1)
    assert key not in member.for_a_shell()
    printed = subprocess.check_output(
        member.for_a_shell(), shell=True, text=True, env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    assert printed.strip() == key


@pytest.mark.parametrize(
    ("driver", "free", "toolkit", "words"),
    [
        ("575.51", 79, True, "driver 580 or later"),
        ("580.9", 9, True, "GPU 0 has 9.0 GiB free"),
        ("580.9", 79, False, "Toolkit"),
    ],
)
def test_a_gpu_host_is_checked_first(monkeypatch, driver, free, toolkit, words):
    card = Gpu(name="NVIDIA H100 80GB HBM3", memory_bytes=80 << 30, driver=driver)
    for module in ("devices", "preflight"):
        machine = Hardware(system="Linux", cpu="x", cpus=8, memory_bytes=1 << 37, gpus=[card])
        monkeypatch.setattr(f"leyden.runtimes.{module}.hardware", lambda machine=machine: machine)
    monkeypatch.setattr("leyden.runtimes.preflight.free_gpu_bytes", lambda: [free << 30])
    monkeypatch.setattr(docker, "why_unavailable", lambda: None)
    monkeypatch.setattr(docker, "has_nvidia", lambda: toolkit)
    with pytest.raises(LeydenError, match=words):
        preflight(choose(HostingOptions("lightning")), ["0"], force=False)
    with pytest.raises(LeydenError, match="would take 2 GPUs, and this machine has 1"):
        choose(HostingOptions("lightning", "vllm", replicas=2))
