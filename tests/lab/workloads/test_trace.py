import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from leyden.errors import LeydenError
from leyden.lab.analysis.metrics import summary
from leyden.lab.workloads import Trace
from leyden.lab.workloads.traces.blocks import block_tokens_of
from leyden.lab.workloads.traces.files import read_trace
from leyden.lab.workloads.traces.line import TraceLine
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


@pytest.mark.parametrize("name", ["sharegpt", "batch", "prompt"])
@pytest.mark.parametrize("indent", ["lines", None, 2])
def test_the_samples_as_lines_and_as_an_array(shared, tmp_path, measured, name, indent):
    text = (shared / f"cases/traces/{name}.jsonl").read_text()
    (tmp_path / "t").write_text(text if indent == "lines" else json.dumps([json.loads(text)], indent=indent), "utf-16")
    (cell,) = measured(mock := Mock(), Trace(file=tmp_path / "t", warmup=0, run_id=False)).cells
    assert (len(cell.requests), cell.failures) == (1, [])
    assert mock.bodies[-1]["messages"] == [{"role": "user", "content": "hi"}]


def test_the_sample_with_blocks_of_16_shares_a_twentieth(shared, measured):
    (cell,) = measured(Mock(), Trace(file=shared / "cases/traces/block16.jsonl", warmup=0, concurrency=1)).cells
    assert {request.prompt_tokens for request in cell.requests} == {320}
    assert all(8 <= request.cached_tokens <= 16 for request in cell.requests[1:])  # less the template's own end


@given(st.sampled_from([16, 64, 256, 512]), st.lists(st.integers(1, 20_000), max_size=9), st.booleans())
def test_a_blocks_size_is_found_from_the_lengths(size, lengths, names_a_partial_block):
    count = math.ceil if names_a_partial_block else math.floor
    lines = [TraceLine(input_length=n, hash_ids=list(range(count(n / size)))) for n in [*lengths, 20 * size + 5]]
    assert block_tokens_of(lines, "t") == size


def test_an_unclear_size_is_refused_unless_it_is_given(tmp_path):
    line = {"input_length": 100, "hash_ids": [1, 2]}
    with pytest.raises(LeydenError, match=r"any size from 50 to 99 fits\. Give --block-tokens"):
        trace(tmp_path, line).check(False)
    assert trace(tmp_path, line, block_tokens=64).block == 64


def test_a_conversation_is_sent_turn_by_turn(tmp_path, measured):
    turns = [("system", "Be brief."), ("human", "One?"), ("gpt", "x" * 20), ("human", "Two?"), ("gpt", "y" * 8)]
    entry = {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}
    (cell,) = measured(mock := Mock(), trace(tmp_path, entry, run_id=False)).cells
    assert [request.output_tokens for request in cell.requests] == [5, 2]
    assert [message["content"] for message in mock.bodies[-1]["messages"]] == [text for _, text in turns[:4]]


def test_a_field_is_honoured_or_reported(tmp_path, measured):
    entry = {"prompt": "hi", "max_tokens": 3, "temperature": 0, "colour": "red"}
    (cell,) = measured(mock := Mock(), trace(tmp_path, entry)).cells
    assert (mock.bodies[-1]["max_tokens"], mock.bodies[-1]["temperature"]) == (3, 0)
    assert "These fields of the trace are not used: colour." in cell.notes
