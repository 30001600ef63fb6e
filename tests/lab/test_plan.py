"""Plans, as people save and spoil them."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from leyden.errors import LeydenError
from leyden.lab.arms import Arm
from leyden.lab.plan import read_plan
from leyden.runtimes.devices import named
from tests.checkpoint import ggufs
from tests.toys import write_hybrid

PLAN = """title = "Café"
[[arm]]
name = "a"
command = '''serve --port {port} \\
  --name "x y"'''
[[workload]]
kind = "trace"
file = "t.jsonl"
"""
TRACE = '{"text_input": "caf\u00e9\u2028", "output_length": 4}\n{"input_length": 30, "session_id": 7, "note": 1}\n'
SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: ("\n \n" + text.replace("}\n", "}\n\t\n\n") + "\n\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVINGS.values(), ids=SAVINGS)
def test_however_they_are_saved(tmp_path, saved):
    found = []
    for encode in (str.encode, saved):
        (tmp_path / "p.toml").write_bytes(encode(PLAN))
        (tmp_path / "t.jsonl").write_bytes(encode(TRACE))
        plan = read_plan(tmp_path / "p.toml")
        found.append((plan.id(), plan.title, plan.arms[0].command, plan.workloads[0].lines[0].text_input))
    assert found[0] == found[1]
    assert found[1][1:] == ("Café", ["serve", "--port", "{port}", "--name", "x y"], "café\u2028")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('name = "a"', 'nmae = "a"', "arm 1: nmae is not a setting; did you mean name?"),
        ("{port}", "80", "needs {port}"),
        ('"trace"', '"race"', "kind must be one of depth, sweep"),
        ('title = "Café"', "starts = 0", "starts is 0: input should be greater than or equal to 1"),
        ('title = "Café"', "title = ", r"not TOML.*line 1"),
        ('name = "a"', 'name = "a"\nextra = {when = 2026-01-01}', "JSON cannot carry"),
        ('name = "a"', 'name = "a"\nurl = "ftp://x"', "not an address"),
        ('"x y"', '"x y', "no closing quotation"),
        ("[[workload]]", '[[arm]]\nname = "a"\nurl = "h"\n[[workload]]', "Two arms are called a"),
        ("[[workload]]", "[other]", r"at least one \[\[workload"),
    ],
)
def test_a_mistake_in_a_plan_is_named(tmp_path, old, new, words):
    (tmp_path / "p.toml").write_text(PLAN.replace(old, new))
    with pytest.raises(LeydenError, match=words):
        read_plan(tmp_path / "p.toml")


def test_no_secret_reaches_a_record():
    command = f"{Path.home()}/bin/s {{port}} --api-key sk-1 --hf-token=sk-2 --batched-tokens 64 --api-key-file k"
    arm = Arm(name="a", command=command, env={"VLLM_API_KEY": "sk-3", "THREADS": "2"})
    public = arm.public()
    assert "sk-" not in json.dumps(public) + arm.without_secrets("bad key sk-1, sk-3")
    assert (public["command"][0], public["command"][-4:]) == ("~/bin/s", command.split()[-4:])
    assert public["env"]["THREADS"] == "2"


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "examples").glob("*.toml")), ids=lambda p: p.name)
def test_the_example_plans_are_sound(path, monkeypatch):
    monkeypatch.setattr("leyden.runtimes.devices.local_gpu", lambda: named("h100"))
    monkeypatch.setattr("leyden.runtimes.docker.why_unavailable", lambda: None)
    assert [arm.name for arm in read_plan(path).arms] == [arm["name"] for arm in tomllib.loads(path.read_text())["arm"]]


@pytest.mark.parametrize(("gpu", "arms"), [("strix-halo", 2), ("rtx-5090", 4)])
def test_each_arm_of_a_published_plan_starts_another_server(gpu, arms, tmp_path, monkeypatch):
    monkeypatch.setattr("leyden.runtimes.devices.local_gpu", lambda: named(gpu))
    monkeypatch.setattr("leyden.runtimes.docker.why_unavailable", lambda: None)
    hybrid = write_hybrid(tmp_path, max_position_embeddings=262144)
    gguf = ggufs.write(tmp_path / "toy.gguf", *ggufs.convert(hybrid))
    text = (Path(__file__).parents[2] / f"examples/published/{gpu}.toml").read_text()
    text = re.sub('model = ".*"', lambda line: f'model = "{gguf if "GGUF:" in line[0] else hybrid}"', text)
    (path := tmp_path / "plan.toml").write_text(text)
    assert len({tuple(arm.command) for arm in read_plan(path).arms}) == arms
