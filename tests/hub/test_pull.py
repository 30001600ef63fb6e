import hashlib
import json
import os
import shutil
from pathlib import Path, PurePosixPath
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from leyden.checkpoint.weights import Weights
from leyden.engine.loading import find_model
from leyden.errors import LeydenError
from leyden.hub import download, receipts
from leyden.hub import remote_gguf as remote
from leyden.hub.locate import Reference
from leyden.hub.sources import Source, pins
from leyden.runtimes.mounts import mount
from tests.checkpoint import ggufs
from tests.checkpoint.gguf.test_model import IQ2_XS, apart
from tests.hub.mock_hub import hub_of, point_at
from tests.running import invoke

WEIGHTS = "model.safetensors"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("LEYDEN_HOME", str(tmp_path / "home"))
    return tmp_path / "hub"


@pytest.fixture
def hub(llama, cache, monkeypatch):
    files = {path.name: path.read_bytes() for path in llama.iterdir()}
    files |= dict.fromkeys(("modeling_toy.py", "pytorch_model.bin", "onnx/model.safetensors"), b"unwanted")
    with hub_of(files) as running:
        point_at(running, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
        monkeypatch.setattr(download, "FIRST_PAUSE_SECONDS", 0)
        running.files, running.folder = files, cache / "models--owner--toy/snapshots" / running.commit
        running.wanted = {name: data for name, data in files.items() if data != b"unwanted"}
        yield running


def held(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_what_is_needed_lands_in_the_hubs_own_cache(hub, cache):
    result = invoke("pull", "owner/toy")
    assert (result.stdout.strip(), held(hub.folder)) == (str(hub.folder), hub.wanted)
    assert "licence is mit" in result.stderr
    assert huggingface_hub.try_to_load_from_cache("owner/toy", WEIGHTS, cache) == str(hub.folder / WEIGHTS)
    assert huggingface_hub.scan_cache_dir(cache).warnings == []
    (listed,) = (entry for entry in json.loads(invoke("models", "--json").stdout) if entry["path"])
    assert (listed["name"], listed["state"], listed["bytes"]) == (
        "owner/toy",
        "verified",
        sum(map(len, hub.wanted.values())),
    )


@pytest.mark.parametrize(
    ("faults", "extra"), [(["cut", "503", "stall", "cut"], 0), (["corrupt"], 1), (["cut", "no ranges"], 0.25)]
)
def test_a_troubled_download_goes_on_from_where_it_was(hub, faults, extra):
    hub.faults = faults
    invoke("pull", "owner/toy")
    assert held(hub.folder) == hub.wanted
    assert hub.sent == sum(map(len, hub.wanted.values())) + int(extra * len(hub.files[WEIGHTS]))


@pytest.mark.parametrize("asking", ["/revision/", "/tree/", "HEAD /owner", "GET /owner"])
def test_a_rate_limit_is_waited_out_until_its_reset(hub, monkeypatch, asking):
    def sleep(seconds):
        if seconds >= 77:
            hub.limited = None

    monkeypatch.setattr("time.sleep", sleep)
    hub.limited = asking
    assert held(find_model("owner/toy")) == hub.wanted
    assert hub.limited is None


def shared_with_a_copy(hub, cache):
    """Two repositories with one commit, whose weights the hub's client has moved to the folder that models share."""
    hub.others["owner/copy"] = hub.commit, hub.files
    for name in ("owner/toy", "owner/copy"):
        link = Path(invoke("pull", name).stdout.strip(), WEIGHTS)
        assert publish_blob_to_shared_store(
            blob_path=str(link.resolve()), xet_hash="ab" * 32, cache_dir=cache, expected_size=link.stat().st_size
        )
    return cache / "blobs/ab" / ("ab" * 32)


def test_a_file_that_models_share_goes_with_the_last_of_them(hub, cache):
    shared = shared_with_a_copy(hub, cache)
    invoke("remove", "owner/copy")
    assert [path.name for path in cache.glob("models--*")] == ["models--owner--toy"]
    assert held(find_model("owner/toy")) == hub.wanted
    invoke("remove", "owner/toy")
    assert not shared.exists()
    assert not list(cache.glob("models--*"))


def test_a_container_can_follow_links_into_the_folder_that_models_share(hub, cache, tmp_path):
    shared_with_a_copy(hub, cache)
    mounts = {}
    inside = mount(find_model("owner/toy"), PurePosixPath("/models/0"), mounts)
    for target, source in mounts.items():
        shutil.copytree(source, tmp_path / f"container{target}", symlinks=True)
    shutil.rmtree(cache)
    assert held(tmp_path / f"container{inside}") == hub.wanted


def test_a_model_with_a_dangling_link_can_be_removed(hub, cache):
    (find_model("owner/toy") / WEIGHTS).resolve().unlink()
    invoke("remove", "owner/toy")
    assert not list(cache.glob("models--*"))


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("hf.co/owner/toy:q4_k_m", Source("owner/toy", quant="Q4_K_M")),
        ("https://huggingface.co/owner/toy/", Source("owner/toy")),
        ("huggingface.co/owner/toy/tree/main", Source("owner/toy")),
        ("https://hf.co/owner/toy/tree/refs%2Fpr%2F3?x=y#z", Source("owner/toy", "refs/pr/3")),
        ("https://huggingface.co/owner/toy/blob/v2/a/t-UD-Q4_K_XL.gguf", Source("owner/toy", "v2", "UD-Q4_K_XL")),
        ("https://huggingface.co/owner/toy/resolve/main/t.Q3_K.gguf?download=true", Source("owner/toy", quant="Q3_K")),
        ("https://huggingface.co/owner/toy/blob/main/t-Q8_0.gguf", Source("owner/toy", quant="Q8_0")),
    ],
)  # fmt: skip
def test_addresses_on_the_hub_are_names(name, source):
    assert Reference.of(name).source == source


def test_a_mirror_that_lists_only_branches(hub):
    hub.lists_commits = False
    assert held(find_model("owner/toy")) == hub.wanted


def test_a_part_is_never_served_and_the_next_command_resumes(hub):
    hub.faults = ["cut"] + ["503"] * 10
    for attempt in (lambda: invoke("pull", "owner/toy"), lambda: find_model("owner/toy")):
        with pytest.raises(LeydenError, match=r"answered 503.*the same command resumes"):
            attempt()
        assert not (hub.folder / WEIGHTS).exists()
    assert find_model("owner/toy") == hub.folder
    assert hub.sent < sum(map(len, hub.wanted.values())) + len(hub.files[WEIGHTS]) / 8  # and its header, twice


def test_a_file_that_is_always_wrong_is_refused(hub, cache):
    hub.faults = ["corrupt"] * 2
    with pytest.raises(LeydenError, match="arrived twice with the wrong hash"):
        invoke("pull", "owner/toy")
    assert not (hub.folder / WEIGHTS).exists()
    invoke("remove", "owner/toy")
    assert not list(cache.glob("models--*"))


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
def test_an_altered_file_is_never_served_and_pull_repairs_it(hub, name, monkeypatch):
    find_model("owner/toy")
    hashed, real, requests = [], receipts.sha256_if_right, len(hub.requests)
    monkeypatch.setattr(receipts, "sha256_if_right", lambda path, *rest: hashed.append(path.name) or real(path, *rest))
    assert (find_model("owner/toy"), hashed, len(hub.requests)) == (hub.folder, [], requests)
    os.utime(path := hub.folder / name, (5, 5))
    assert (find_model("owner/toy"), find_model("owner/toy"), hashed) == (hub.folder, hub.folder, [name])
    path.write_bytes(hub.files[name][:-1] + b" ")
    os.utime(path, (5, 5))
    for attempt in (lambda: find_model("owner/toy"), lambda: find_model(hub.folder), lambda: invoke("verify")):
        with pytest.raises(LeydenError, match="`leyden pull owner/toy` repairs"):
            attempt()
    invoke("pull", "owner/toy")
    assert held(hub.folder) == hub.wanted
    assert "files are right" in invoke("verify", "owner/toy").stdout


def test_the_disk_and_the_memory_are_checked_before_any_weights_come(hub, monkeypatch):
    found = json.loads(invoke("fit", "owner/toy", "--gpu", "h100", "--json").stdout)
    header = int.from_bytes(hub.files[WEIGHTS][:8], "little")
    assert found["weights_bytes"] == len(hub.files[WEIGHTS]) - 8 - header
    with monkeypatch.context() as small:
        small.setattr("leyden.backends.machine.memory_limit", lambda: 50 << 20)
        with pytest.raises(LeydenError, match=r"this machine has 50 MiB. Choose a smaller"):
            invoke("serve", "owner/toy", "--port", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    with pytest.raises(LeydenError, match=r"needs 0\.3 GB of disk"):
        invoke("pull", "owner/toy")
    assert hub.sent <= 2 * (8 + header + len(hub.files["config.json"]))


def test_revisions_share_files_and_are_removed_apart(hub, cache):
    first = hub.commit
    invoke("pull", f"owner/toy@{first}")
    hub.publish(hub.files | {"LICENSE": b"new"})
    hub.sent = 0
    invoke("pull", "owner/toy")
    invoke("remove", f"owner/toy@{first}")
    assert (hub.sent, hub.folder.exists(), find_model("owner/toy").name) == (3, False, hub.commit)
    invoke("verify")
    invoke("remove", "owner/toy")
    assert not list(cache.glob("models--*"))


def test_a_pin_overrules_the_hub(hub, monkeypatch):
    files = {name: [len(data), hashlib.sha256(data).hexdigest()] for name, data in hub.wanted.items()}
    monkeypatch.setitem(pins(), "toy", {"repository": "owner/toy", "revision": hub.commit, "files": files})
    for name, words in ((WEIGHTS, "not the one that is pinned"), ("config.json", "wrong hash")):
        with monkeypatch.context() as wrong:
            wrong.setitem(files, name, [files[name][0], "0" * 64])
            with pytest.raises(LeydenError, match=words):
                invoke("pull", "toy")
    assert invoke("pull", "toy").stdout.strip() == str(hub.folder)


def test_what_another_program_downloaded_is_verified_without_the_hub(hub, monkeypatch):
    invoke("pull", "owner/toy")
    shutil.rmtree(hub.folder.parents[1] / "leyden")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (hub.folder / "config.json").write_bytes(hub.files["config.json"] + b" ")
    with pytest.raises(LeydenError, match=r"config.json is altered"):
        find_model("owner/toy")
    (hub.folder / "config.json").write_bytes(hub.files["config.json"])
    assert find_model("owner/toy") == hub.folder


def test_every_shard_of_the_index_is_needed(hub, monkeypatch):
    index = json.dumps({"weight_map": {"a": WEIGHTS, "b": "mtp.safetensors"}}).encode()
    hub.publish(hub.files | {"model.safetensors.index.json": index, "mtp.safetensors": b"mtp"})
    folder = Path(invoke("pull", "owner/toy").stdout.strip())
    assert (folder / "mtp.safetensors").read_bytes() == b"mtp"
    (folder / "mtp.safetensors").unlink()
    shutil.rmtree(folder.parents[1] / "leyden")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LeydenError, match="cannot be downloaded"):
        find_model("owner/toy")


def test_one_gguf_of_many(hub):
    names = ["t-Q8_0.gguf", "mmproj-t-Q4_K_M.gguf", *(f"UD/t-UD-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2))]
    hub.publish({name: name.encode() for name in names})
    assert invoke("pull", "owner/toy:q4_k_m").stdout.strip().endswith(names[2])
    assert hub.sent == len(names[2] + names[3])
    with pytest.raises(LeydenError, match=r"one of its GGUFs \(Q8_0, UD-Q4_K_M\)"):
        invoke("pull", "owner/toy")


def test_a_gguf_is_judged_by_its_header_and_pulled_with_its_mtp(hub, hybrid, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_BYTES", 1000)
    (metadata, tensors), side = apart(hybrid)
    files = {"t-Q8_0": (metadata, tensors), "t-Q4_K_M": (metadata, tensors | IQ2_XS), "mtp-t-Q8_0": side}
    files = {f"{name}.gguf": ggufs.write(tmp_path / name, *parts).read_bytes() for name, parts in files.items()}
    hub.publish(files | {"mtp-t-BF16.gguf": b"unwanted"})
    with pytest.raises(LeydenError, match="IQ2_XS"):
        find_model("owner/toy:Q4_K_M")
    assert hub.sent < len(files["t-Q4_K_M.gguf"]) / 4
    before = invoke("fit", "owner/toy:Q8_0", "--gpu", "h100", "--json").stdout
    model = find_model("owner/toy:Q8_0")
    assert (model.name, held(model.parent).keys()) == ("t-Q8_0.gguf", {"t-Q8_0.gguf", "mtp-t-Q8_0.gguf"})
    assert "mtp.layers.0.eh_proj.weight" in Weights(model)
    assert json.loads(before)["weights_bytes"] == Weights(model).mapped_bytes


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("owner/none", "no such model"),
        ("owner/toy@v9", "no revision v9"),
        ("a/../b", "nor a hub name"),
        ("toy", "lightning"),
    ],
)
def test_wrong_names(hub, name, words):
    with pytest.raises(LeydenError, match=words):
        invoke("pull", name)


def test_a_listing_cannot_lead_out_of_the_cache(hub):
    hub.publish({"../../x-Q4_0.gguf": b"x"})
    with pytest.raises(LeydenError, match="malformed"):
        invoke("pull", "owner/toy:Q4_0")


def test_the_pin_is_the_published_manifest(shared):
    manifest = json.loads((shared / "models/Nemotron-3.5-Lightning-30B-A3B-BF16/manifest.json").read_text())
    source = Source.parse("lightning-bf16")
    assert (source.repository, source.revision) == (manifest["repository"], manifest["revision"])
    assert source.pin["files"] == {file["path"]: [file["bytes"], file["sha256"]] for file in manifest["files"]}


def test_the_real_hub(smollm, cache):
    result = invoke("pull", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "licence is apache-2.0" in result.stderr
    with (next(cache.rglob(WEIGHTS))).open("rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest().startswith("5af571cbf074e6d21a03528d")
    assert "frees 271 MB" in invoke("remove", "HuggingFaceTB/SmolLM2-135M-Instruct").stdout
