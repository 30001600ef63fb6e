"""The commands that take `--device`, in the interpreter."""

import json

import pytest
from scipy.special import log_softmax

from leyden.checkpoint.tokenizer import Tokenizer
from tests.backends.gpu.test_one_answer import MODELS
from tests.running import events, invoke, logits, server

pytestmark = pytest.mark.usefixtures("triton")


def test_serve_streams_from_tiny_lightning_what_the_reference_finds_likely(tiny_nvfp4, tmp_path):
    flags = "--device", "interpreter", "--max-num-seqs", 1, "--speculate", "off"
    # Not every prompt would do: where two experts all but tie, any rounding may choose the other.
    request = {"prompt": "The", "max_tokens": 2, "temperature": 0, "logprobs": 0}
    with server(tiny_nvfp4, tmp_path / "log", *flags) as api:
        with api.http.stream("POST", "/v1/completions", json=request | {"stream": True}, timeout=600) as stream:
            choices = [choice for event in events(stream.iter_lines()) for choice in event["choices"]]
        assert api.http.get("/health").status_code == 200
        assert "(on the GPU interpreter: interpreted" in api.log.read_text()
    found = [value for choice in choices if choice["logprobs"] for value in choice["logprobs"]["token_logprobs"]]

    tokens, expected = Tokenizer(tiny_nvfp4).encode(request["prompt"]), []
    for _ in range(2):
        logprobs = log_softmax(logits(tiny_nvfp4, tokens, kernels="reference")[-1])
        tokens.append(int(logprobs.argmax()))
        expected.append(logprobs.max())
    assert found == pytest.approx(expected, abs=0.2)


def test_profile_names_each_kernels_limit(tmp_path):
    flags = "--device", "interpreter", "--prompt-tokens", 3, "--steps", 1, "--json"
    report = json.loads(invoke("profile", MODELS["lightning"](tmp_path), *flags).stdout)
    assert report["device"] == "GPU interpreter"
    for phase in (report["prefill"], report["decode"]):
        limits = {row["op"].split()[0]: row.get("limit") for row in phase["ops"]}
        assert {limits[op] for op in ("linear", "moe", "scan")} <= set(report["ceilings"])
        assert limits["attend"] is None
