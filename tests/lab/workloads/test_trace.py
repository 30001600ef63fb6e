import json

import pytest
from pytest import approx

from leyden.errors import LeydenError
from leyden.lab.analysis.metrics import summary
from leyden.lab.workloads import Trace
from leyden.lab.workloads.mooncake import read_trace
from tests.lab.mock import Mock


def trace(tmp_path, *lines, **settings):
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return Trace(file=path, warmup=0, **settings)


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
