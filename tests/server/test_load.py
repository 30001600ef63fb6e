"""Many clients, clients that leave, a full queue, and a long life."""

import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from benchmarks.agent import prose
from leyden import LLM, Sampling
from tests.running import engine_of, metrics, server, wait_for

LONG = {"prompt": "a", "max_tokens": 200_000, "ignore_eos": True}


def load(api):
    values = metrics(api)
    return values["vllm:num_requests_running"], values["vllm:num_requests_waiting"]


def sent(api, body):
    """An open connection whose request has been sent, and whose answer nobody reads."""
    connection, data = socket.create_connection(("127.0.0.1", api.http.base_url.port)), json.dumps(body).encode()
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_and_clients_that_leave_free_their_places(parrot, tmp_path, stream):
    with server(parrot, tmp_path / "log", "--max-num-seqs", 2, "--max-queue", 1) as api:
        with ExitStack() as clients:
            for _ in range(3):
                clients.enter_context(sent(api, LONG | {"stream": stream}))
            wait_for(lambda: load(api) == (2, 1))
            assert metrics(api)["vllm:kv_cache_usage_perc"] > 0
            refused = api.http.post("/v1/completions", json=LONG | {"stream": stream})
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
        wait_for(lambda: load(api) == (0, 0), seconds=20)
        assert metrics(api)["vllm:kv_cache_usage_perc"] == metrics(api)["vllm:request_success_total"] == 0
        assert api.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200


def test_64_clients_a_third_of_them_leaving_lose_nothing(hybrid, tmp_path):
    rng, llm = random.Random(0), LLM(hybrid, cache_bytes=0)
    starts = [rng.choices(range(2, 250), k=300) for _ in range(3)]
    prompts = [rng.choice(starts) + rng.choices(range(2, 250), k=rng.randint(1, 50)) for _ in range(64)]
    kept_alive = threading.Event()

    def client(n):
        leaves, received = n % 3 == 0, []
        body = {"prompt": prompts[n], "seed": n, "max_tokens": 7000 if leaves else 60, "ignore_eos": True}
        body |= {"stream": True, "logprobs": 0, "return_token_ids": True}
        with api.http.stream("POST", "/v1/completions", json=body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    (choice,) = json.loads(line[6:])["choices"]
                    if not choice["token_ids"]:
                        kept_alive.set()
                    received += zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
                if leaves and len(received) == 10:
                    break
        return received

    with server(hybrid, tmp_path / "log", "--cache-size", "256MiB") as api, ThreadPoolExecutor(64) as pool:
        engine_of(api).suspend()  # so that they arrive together: a snapshot cannot be taken in hindsight
        try:
            results = pool.map(client, range(64))
            wait_for(lambda: load(api) == (0, 64))
            wait_for(kept_alive.is_set)
        finally:
            engine_of(api).resume()
        results = list(results)
        wait_for(lambda: load(api) == (0, 0))
        values = metrics(api)
    for n, received in enumerate(results):
        deltas = llm.complete(prompts[n], Sampling(seed=n, max_tokens=60 if n % 3 else 10, ignore_eos=True, logprobs=0))
        assert received == [(delta.token_id, delta.logprob) for delta in deltas]
    assert (values["vllm:request_success_total"], values["vllm:request_generation_tokens_sum"]) == (42, 42 * 60)
    assert values["vllm:time_to_first_token_seconds_count"] == 64
    assert values["vllm:prompt_tokens_total"] == sum(map(len, prompts))
    assert values["vllm:prefix_cache_hits_total"] >= 61 * 256  # the whole blocks of the 300 tokens that they share
    assert values["vllm:kv_cache_usage_perc"] == 0


def test_memory_levels_off_over_300_turns(tiny_nvfp4, tmp_path):
    rng, resident, computed = random.Random(0), [], []
    with server(tiny_nvfp4, tmp_path / "log", "--cache-size", "256MiB") as api:
        processes = [psutil.Process(api.process.pid), engine_of(api)]
        for turn in range(300):
            if turn % 60 == 0:
                conversations = [[], [], []]
            messages = conversations[turn % 3]
            messages.append({"role": "user", "content": prose(rng, 40)})
            answer = api.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 4}).json()
            messages.append(answer["choices"][0]["message"])
            computed.append(answer["usage"]["prompt_tokens"] - answer["timings"]["cached_tokens"])
            resident.append(sum(p.memory_info().rss - p.memory_info().shared for p in processes) >> 20)
        assert 250 << 20 < metrics(api)["leyden:cache_bytes"] <= 256 << 20
    assert max(resident[225:]) - max(resident[150:225]) < 12
    assert max(resident) - resident[0] < 256 + 40
    assert max(computed) < 400  # evictions never cost a live conversation its history


def test_no_prefix_cache(hybrid, tmp_path):
    with server(hybrid, tmp_path / "log", "--no-prefix-cache") as api:
        for _ in range(2):
            answer = api.http.post("/v1/completions", json={"prompt": "word " * 50}).json()
            assert (answer["timings"]["cached_tokens"], answer["cache_miss"]["reason"]) == (0, "disabled")
        assert metrics(api)["leyden:cache_bytes"] == 0
