"""Every recipe on every card, against a hub with the real lists of files; and `fit` against `up`."""

import json
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from leyden.checkpoint.config import Config
from leyden.checkpoint.sizes import Sizes
from leyden.cli import app
from leyden.errors import LeydenError
from leyden.hub import manifest as hub_api
from leyden.hub.locate import Reference
from leyden.runtimes import devices, docker, hardware
from leyden.runtimes.choice import choose
from leyden.runtimes.launch import Site, server
from leyden.runtimes.options import HostingOptions
from leyden.runtimes.recipes import recipe_book
from tests.checkpoint import ggufs
from tests.checkpoint.gguf.test_model import apart
from tests.hub.mock_hub import Listed, hub_of, point_at
from tests.running import invoke

LIGHTNING = "NVIDIA-Nemotron-3.5-Lightning-30B-A3B"
LARGE_MACS = ["m1-ultra", "m2-ultra", "m3-ultra", "m3-max", "m4-max", "m5-max"]


def weights_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(shared, llama, qwen3_5, tmp_path, monkeypatch):
    """Where no list of a repository's files is published, a toy's stand in."""
    monkeypatch.setenv("LEYDEN_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(docker, "why_unavailable", lambda: None)
    bf16 = json.loads((shared / "models/Nemotron-3.5-Lightning-30B-A3B-BF16/manifest.json").read_text())
    in_bf16 = {file["path"]: Listed(file["bytes"], file["sha256"]) for file in bf16["files"]}
    del in_bf16["model.safetensors.index.json"]  # which would be read
    # As ggml-org's conversion script names them. The sizes and hashes of those in Q4_0 are the real ones.
    in_gguf = {
        f"{side}{LIGHTNING}-{quant}.gguf": Listed(1, "0" * 64) for side in ("", "mtp-") for quant in ("BF16", "Q8_0")
    }
    in_gguf[f"{LIGHTNING}-Q4_0.gguf"] = Listed(
        18_898_091_584, "61f87e75974e4b535dcdf9aad056541a9514f1dfa4538b463b081d19b7a00e3c"
    )
    in_gguf[f"mtp-{LIGHTNING}-Q4_0.gguf"] = Listed(
        1_155_907_520, "19f964207d5236dc88662686f00604a5494974c23fb04dd16a5ad7b2eebbd5b4"
    )
    qwen_gguf = ggufs.write(tmp_path / "qwen", *ggufs.convert(qwen3_5)).read_bytes()
    with hub_of(weights_of(llama)) as running:
        point_at(running, monkeypatch)
        running.others = {
            bf16["repository"]: (bf16["revision"], in_bf16),
            f"ggml-org/{LIGHTNING}-GGUF": ("9d425fe18d84ab04da6aabb757d2e2807083d054", in_gguf),
            f"nvidia/{LIGHTNING}-NVFP4": ("bee7596271d1495f6992ae224aefde4410e816b8", weights_of(llama)),
            f"nvidia/{LIGHTNING}-NVFP4-DSpark": ("d10c6ff40d6e69d1f92e407e027de3eafdb77645", weights_of(llama)),
            "nvidia/Qwen3.6-27B-NVFP4": ("1" * 40, weights_of(qwen3_5)),
            "unsloth/Qwen3.6-27B-MTP-GGUF": ("2" * 40, {"Qwen3.6-27B-Q4_K_M.gguf": qwen_gguf, "mmproj-F16.gguf": b""}),
        }
        yield running


def dry_run(model, **options):
    choice = choose(options := HostingOptions(str(model), dry=True, **options))
    return choice, server(choice, options, Site("s", Path("/key")), 0, "127.0.0.1", 8000)


def files_named(member):
    """On the host, for each path of a model in the command."""
    mounts = member.container.mounts if member.container else {}
    for path in re.findall(r'/[^"\s]*/snapshots/[^"\s]+', " ".join(member.arguments)):
        inside = next((inside for inside in mounts if path.startswith(f"{inside}/")), None)
        yield Path(mounts[inside] + path.removeprefix(inside) if inside else path)


def model_for(recipe, card):
    named = {"qwen3.6-27b": "unsloth/Qwen3.6-27B-MTP-GGUF:Q4_K_M", "*": "lightning", "": "owner/toy"}
    model = (recipe.models or [""])[0]
    too_small = card.vendor == "apple" and card.id not in LARGE_MACS
    if model == "*" and (too_small or recipe.runtime == "leyden"):
        return "unsloth/Qwen3.6-27B-MTP-GGUF:Q4_K_M"
    return named.get(model, "nvidia/Qwen3.6-27B-NVFP4" if "qwen" in model else model)


@pytest.mark.parametrize("recipe", [r for r in recipe_book().recipe if not r.on_cpu], ids=lambda recipe: recipe.name)
def test_a_recipe_plans_on_every_card_that_it_claims_and_names_only_files_that_exist(hub, recipe, monkeypatch):
    listed = {"owner/toy": (hub.commit, hub.revisions[hub.commit])} | hub.others
    references, find = {}, Reference.of
    monkeypatch.setattr(Reference, "of", lambda name: references.get(name) or references.setdefault(name, find(name)))
    cards = [card for card in devices.known().values() if card.tags & set(recipe.hardware)]
    assert cards
    for card in cards:
        for speculate in (None, "mtp") if card is cards[0] and recipe.models else (None,):
            _, member = dry_run(model_for(recipe, card), recipe=recipe.name, gpu=card.id, speculate=speculate)
            named = list(files_named(member))
            assert named
            for path in named:
                before, _, after = str(path).partition("/snapshots/")
                commit, _, file = after.partition("/")
                known_commit, files = listed[Path(before).name.removeprefix("models--").replace("--", "/")]
                assert commit == known_commit
                assert not file or file in files


def test_the_pinned_gguf_is_what_the_hub_lists(hub):
    manifest = hub_api.manifest(Reference.of("lightning-gguf").source)
    assert [entry.path for entry in manifest.entries] == [f"{LIGHTNING}-Q4_0.gguf", f"mtp-{LIGHTNING}-Q4_0.gguf"]
    assert sum(entry.bytes for entry in manifest.entries) == Reference.of("lightning-gguf").described[1].weights


def fitted(*arguments):
    result = CliRunner().invoke(app, ["fit", *map(str, arguments), "--json"], catch_exceptions=False)
    found = json.loads(result.stdout)
    assert result.exit_code == (not found["fits"])
    return found


def started(*arguments):
    result = invoke("up", "--dry-run", *arguments)
    return shlex.split(result.stdout.replace("\\\n", ""), comments=True), result.stderr


def after(words, *flags):
    return next((int(words[words.index(flag) + 1]) for flag in flags if flag in words), None)


@pytest.mark.parametrize("gpu", ["h100", "a100-40gb", "rtx-5090", "rtx-3060", "8GB", "rx-9070-xt", "m4-max", "m2"])
@pytest.mark.parametrize(
    "asked",
    [
        "lightning",
        "lightning --speculate mtp --max-model-len 1000000",
        "lightning-bf16 --recipe vllm/h100-bf16",
        "lightning --runtime llama.cpp --max-num-seqs 8 --max-model-len 500000",
    ],
)
def test_fit_describes_what_up_would_start_and_up_takes_its_advice(hub, gpu, asked):
    arguments = [*asked.split(), "--gpu", gpu]
    found = fitted(*arguments)
    if not found["fits"]:
        with pytest.raises(LeydenError, match="--force tries anyway"):
            started(*arguments)
    for advice in [""] if found["fits"] else found["advice"]:
        described = fitted(*arguments, *advice.split())
        words, remarks = started(*arguments, *advice.split())
        assert described["fits"]
        assert f"Recipe {described['recipe']}," in remarks
        assert str(Reference.of(described["weights"]).destination().name) in " ".join(words)
        streams = described["concurrency"]
        assert (after(words, "--max-model-len", "--ctx-size") or 1 << 20) == streams * described["context"]
        assert (after(words, "--n-cpu-moe") or 0) == described["cpu_blocks"]


@pytest.mark.parametrize(("gpu", "layers"), [("8GB", 18), ("rtx-3060", 12), ("rtx-4080", 6), ("rtx-3090", 0)])
def test_a_small_card_leaves_experts_to_the_cpu(hub, gpu, layers):
    found = fitted("lightning", "--gpu", gpu)
    a_layer = 128 * 2 * 2688 * 1856 * 18 // 32
    pattern = Reference.of("lightning").described[0].get("hybrid_override_pattern")
    assert (found["host_weights_bytes"], pattern[: found["cpu_blocks"]].count("E")) == (layers * a_layer, layers)
    spare = found["memory_bytes"] - found["reserve_bytes"] - found["total_bytes"]
    assert 0 <= spare < a_layer or not layers


def test_vllm_gets_no_more_streams_than_a_hybrid_has_room_for(hub, shared, tmp_path, monkeypatch):
    config = Config.read(shared / "models/Qwen3.6-27B-NVFP4-modelopt/config.json")
    monkeypatch.setattr(Reference, "described", (config, Sizes(20 << 30)))
    for recipe in ("vllm/qwen", "vllm/gpu"):
        choice, _ = dry_run("nvidia/Qwen3.6-27B-NVFP4", gpu="rtx-5090", recipe=recipe)
        blocks = (0.92 * 32 - 20 - 3) * 1024 // 49  # of 49 MiB, by vLLM's own sums
        assert 16 <= int(choice.flags["--max-num-seqs"][0]) <= blocks


def test_llama_cpp_is_given_an_mtp_in_a_file_of_its_own_and_no_more_context_than_the_model_has(hub, hybrid, tmp_path):
    trunk, side = apart(hybrid)
    file, mtp = ggufs.write(tmp_path / "t.gguf", *trunk), ggufs.write(tmp_path / "mtp-t.gguf", *side)
    _, member = dry_run(file, gpu="rtx-4060", speculate="mtp")
    words, mounts = member.arguments, member.container.mounts
    assert [mounts[words[words.index(flag) + 1]] for flag in ("--model", "--model-draft")] == [str(file), str(mtp)]
    assert after(words, "--ctx-size") == 8192


def on_a_machine_with(monkeypatch, cpu="x", gpus=()):
    machine = hardware.Hardware(system="s", cpu=cpu, cpus=8, memory_bytes=64 << 30, gpus=list(gpus))
    monkeypatch.setattr(devices, "hardware", lambda: machine)


@pytest.mark.parametrize(
    ("name", "id"),
    [
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx-4070-ti-super"),
        ("NVIDIA GeForce RTX 4070 Ti", "rtx-4070-ti"),
        ("NVIDIA GeForce RTX 3060", "rtx-3060"),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", "nvidia"),
        ("NVIDIA GeForce RTX 5070 Ti Laptop GPU", "nvidia"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000"),
    ],
)
def test_a_card_is_known_by_its_drivers_name(monkeypatch, name, id):
    on_a_machine_with(monkeypatch, gpus=[hardware.Gpu(name=name, memory_bytes=9 << 30)])
    assert (devices.local_gpu().id, devices.local_gpu().memory_bytes) == (id, 9 << 30)


def test_a_radeon_is_found_beside_the_cpus_own_graphics(monkeypatch, tmp_path):
    for node, (device, size) in {"renderD128": ("0x164e", 512 << 20), "renderD129": ("0x744c", 24 << 30)}.items():
        (folder := tmp_path / node / "device").mkdir(parents=True)
        for name, text in {"device": device, "revision": "0xc8", "mem_info_vram_total": size}.items():
            (folder / name).write_text(f"{text}\n")
    (tmp_path / "ids").write_text(
        "# List\n1.0.0\n744C,\tC8,\tAMD Radeon RX 7900 XTX\n744C,\tCC,\tAMD Radeon RX 7900 XT\n"
    )
    monkeypatch.setattr(hardware, "_DRM", tmp_path)
    monkeypatch.setattr(hardware, "_RADEON_NAMES", tmp_path / "ids")
    on_a_machine_with(monkeypatch)
    assert (devices.local_gpu().id, devices.local_gpu().count) == ("rx-7900-xtx", 1)


@pytest.mark.parametrize(
    ("listing", "recipe"),
    [("  MTL0: Apple M4 Max (49152 MiB, 49151 MiB free)", "llama.cpp/metal"), ("", "leyden/cpu"), (None, "leyden/cpu")],
)
def test_a_mac_takes_llama_cpp_if_it_has_a_metal_build(hub, hybrid, tmp_path, monkeypatch, listing, recipe):
    on_a_machine_with(monkeypatch, cpu="Apple M4 Max")
    monkeypatch.setenv("PATH", str(tmp_path))
    if listing is not None:
        (tmp_path / "llama-server").write_text(f"#!/bin/sh\necho 'Available devices:\n{listing}'\n")
        (tmp_path / "llama-server").chmod(0o755)
    file = ggufs.write(tmp_path / "t.gguf", *ggufs.convert(hybrid))
    assert choose(HostingOptions(str(file), speculate="off")).recipe.name == recipe
    assert choose(HostingOptions(str(hybrid), speculate="off")).recipe.name == "leyden/cpu"
