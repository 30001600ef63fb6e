"""Plans, traces and records, as people save and spoil them."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from pytest import approx

from leyden.errors import LeydenError
from leyden.lab.analysis.metrics import summary
from leyden.lab.arms import Arm
from leyden.lab.plan import read_plan
from leyden.lab.records.folder import RecordFolder
from leyden.lab.records.schema import Run
from leyden.lab.workloads import Depth, Trace
from leyden.lab.workloads.mooncake import read_trace
from leyden.runtimes.devices import named
from tests.checkpoint import ggufs
from tests.lab.mock import Mock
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


def trace(tmp_path, *lines, **settings):
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return Trace(file=path, warmup=0, **settings)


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


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"{oops", "line 3, column 2, is not JSON"),
        (b"[1]", "line 3 is not an object"),
        (b'{"output_length": 3}', "line 3: it needs exactly one of"),
        (b'{"input_length": 3, "text_input": "a"}', "has input_length and text_input"),
        (b'{"input_length": -3}', "input_length is -3"),
        (b'{"input_length": 3, "timestamp": NaN}', "timestamp is nan"),
        (b'{"input_length": 3, "timestamp": 1.7e12}', "span over 30 days"),
        (b'{"messages": [{"content": "a"}]}', "needs a role"),
        (b'{"payload": {}, "route": "/admin"}', "route must be one of"),
        (b'{"payload": {"a":' + b"[" * 300 + b"]" * 300 + b"}}", "limit of 200 levels"),
        (b"[" * 100_000, "limit of 200 levels"),
        (b'{"text_input": "caf\xe9"}', "save it as UTF-8"),
    ],
    ids=range(12),
)
def test_a_mistake_in_a_trace_is_named(tmp_path, line, words):
    (tmp_path / "t").write_bytes(b'{"input_length": 5, "timestamp": 0}\n\n' + line)
    with pytest.raises(LeydenError, match=words):
        read_trace(tmp_path / "t")


def test_hash_ids_share_what_they_say(tmp_path, measured):
    blocks = [(1100, [1, 2, 3]), (1300, [1, 2, 4]), (600, [1, 5]), (512, [6])]
    workload = trace(tmp_path, *({"input_length": n, "hash_ids": ids, "output_length": 3} for n, ids in blocks))
    mock = Mock(cache=16)
    for _ in range(2):  # the second run finds nothing of the first
        requests = measured(mock, workload).cells[0].requests
        assert [(r.prompt_tokens, r.output_tokens) for r in requests] == [(n, 3) for n, _ in blocks]
        assert [r.cached_tokens for r in requests] == approx([0, 1024, 512, 0], abs=16)


def test_timestamps_delays_and_live_history(tmp_path, measured):
    lines = [
        {"session_id": "s", "timestamp": 5000, "text_input": "first", "output_length": 2},
        {"timestamp": 5100, "payload": {"prompt": "raw", "max_tokens": 1, "model": "other"}},
        {"session_id": "s", "delay": 700, "text_input": "second", "output_length": 2, "extra": {"temperature": 0}},
    ]
    mock = Mock(wait=1)
    (cell,) = measured(mock, trace(tmp_path, *lines, run_id=False)).cells
    assert [r.due_s for r in cell.requests] == approx([0, 0.1, 1.7])
    assert [m["content"] for m in mock.bodies[-1]["messages"]] == ["first", " w0 w1", "second"]
    assert (mock.bodies[-1]["temperature"], mock.bodies[-2]["model"], "top_p" in mock.bodies[-2]) == (0, "m", False)
    assert summary(*measured(mock, trace(tmp_path, *lines, concurrency=1)).cells)["duration_s"] == approx(3.7)


def test_records_survive_git_and_show_tampering(tmp_path, measured):
    run, store = measured(Mock(decode=0.01), Depth(quick=True)), RecordFolder(tmp_path / "lab")
    path = store.path(run.id)
    path.write_bytes(SAVINGS["utf-16"](text := path.read_text()))
    assert store.all(Run) == [run]
    for changed, words in [
        (text.replace('"output_tokens":32', '"output_tokens":33'), "has been altered"),
        (text.replace('"version": 1', '"version": 2'), "a newer Leyden"),
        (text[:500], "is damaged"),
    ]:
        path.write_text(changed)
        with pytest.raises(LeydenError, match=words):
            store.all(Run)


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
    monkeypatch.setattr("leyden.runtimes.docker.trouble", lambda: None)
    assert [arm.name for arm in read_plan(path).arms] == [arm["name"] for arm in tomllib.loads(path.read_text())["arm"]]


@pytest.mark.parametrize(("gpu", "arms"), [("strix-halo", 2), ("rtx-5090", 4)])
def test_each_arm_of_a_published_plan_starts_another_server(gpu, arms, tmp_path, monkeypatch):
    monkeypatch.setattr("leyden.runtimes.devices.local_gpu", lambda: named(gpu))
    monkeypatch.setattr("leyden.runtimes.docker.trouble", lambda: None)
    hybrid = write_hybrid(tmp_path, max_position_embeddings=262144)
    gguf = ggufs.write(tmp_path / "toy.gguf", *ggufs.convert(hybrid))
    text = (Path(__file__).parents[2] / f"examples/published/{gpu}.toml").read_text()
    text = re.sub('model = ".*"', lambda line: f'model = "{gguf if "GGUF:" in line[0] else hybrid}"', text)
    (path := tmp_path / "plan.toml").write_text(text)
    assert len({tuple(arm.command) for arm in read_plan(path).arms}) == arms
