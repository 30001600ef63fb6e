"""No request holds up the others or takes their memory. Progress is told by counts and by order, not by a clock."""

import random
from contextlib import ExitStack, contextmanager

import pytest

from benchmarks.agent import prose
from tests.running import engine_of, metrics, server, wait_for
from tests.server.faults.calls import complete, streaming, unfinished_replies
from tests.toys import write_dense_hybrid

ENDLESS = {"prompt": "a", "max_tokens": 200_000, "ignore_eos": True}
ONE_STEP = [5 + n % 200 for n in range(1000)]  # a prompt that fits in one step
MIB = 1 << 20


@pytest.fixture(scope="module")
def api(parrot, tmp_path_factory):
    """With Lightning's vocabulary, in which a row of logits takes half a MiB."""
    with server(parrot, tmp_path_factory.mktemp("log") / "log", "--threads", 1) as running:
        yield running


@pytest.fixture(scope="module")
def slow_api(tmp_path_factory):
    """One step of a prompt takes this server many seconds. No test waits for its end."""
    layers = ["mamba", "attention"] + ["mlp"] * 16
    folder = tmp_path_factory.mktemp("slow")
    write_dense_hybrid(folder, hidden_size=512, intermediate_size=1024, layers_block_type=layers)
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("LEYDEN_KERNELS", "portable")
        running = stack.enter_context(server(folder, folder / "log", "--threads", 1))
        patch.undo()
        yield running


def own_memory(process):
    memory = process.memory_info()
    return memory.rss - memory.shared


def computed_tokens(api):
    return metrics(api)["leyden:computed_tokens_total"]


@contextmanager
def under_way(api, **body):
    """A request on which an engine with nothing else to do has begun to work."""
    wait_for(lambda: not unfinished_replies(api))
    engine = engine_of(api)
    idle = engine.cpu_times().user
    with streaming(api, **body) as stream:
        wait_for(lambda: engine.cpu_times().user > idle + 0.1)
        yield stream


def test_the_first_grammar_finds_the_vocabulary_indexed(api):
    """To index it stops every stream for a second, and takes far more memory than this."""
    engine = engine_of(api)
    with streaming(api, **ENDLESS) as stream:
        assert stream.goes_on()
        before = own_memory(engine)
        answer = complete(api, prompt="a", max_tokens=5, structured_outputs={"choice": ["yes"]})
        assert own_memory(engine) - before < 30 * MIB
        assert stream.goes_on()
    assert answer["choices"][0]["text"] == "yes"


def test_a_choice_of_3000_words_takes_little_memory(api):
    text = prose(random.Random(0), 3000)
    engine = engine_of(api)
    complete(api, prompt="a", structured_outputs={"choice": ["yes"]})
    with streaming(api, **ENDLESS) as other:
        assert other.goes_on()
        before = peak = own_memory(engine)
        with streaming(api, prompt="a", max_tokens=1000, structured_outputs={"choice": [text]}) as forced:

            def far_enough():
                nonlocal peak
                peak = max(peak, own_memory(engine))
                return forced.ended or len(forced.choices) >= 100

            wait_for(far_enough)  # forced tokens are drafted from the start
        assert other.goes_on()
    assert peak - before < 200 * MIB
    assert len(forced.choices) >= 100
    assert text.startswith("".join(choice["text"] for choice in forced.choices))


def test_a_grammar_that_fails_half_way_fails_only_its_own_request(api):
    # After the digits, more rules are possible at once than llguidance will follow.
    rules = [f"r{n}" for n in range(3000)]
    grammar = f"start: /[0-9]/ /[0-9]/ /[0-9]/ /[0-9]/ wide\nwide: {' | '.join(rules)}\n"
    grammar += "".join(f'{rule}: "x" "{rule}" | "y" {rule}\n' for rule in rules)
    with streaming(api, **ENDLESS) as other:
        assert other.goes_on()
        with streaming(api, prompt="a", max_tokens=20, structured_outputs={"grammar": grammar}) as failing:
            wait_for(lambda: failing.ended)
        assert other.goes_on()
    assert "could not be followed" in str(failing.error)
    assert failing.choices


def slow_schema(size):
    """Each property makes the compiler fold the case of all of Unicode."""
    properties = {f"p{n}": {"type": "string", "pattern": rf"^(?i:[\p{{Any}}&&a]){n}$"} for n in range(size)}
    return {"json": {"type": "object", "properties": properties, "required": list(properties)}}


def test_a_slow_schema_is_compiled_beside_other_work_and_once_for_all_its_replies(api):
    """If each of the 32 replies had it compiled, they would take longer than the one with the larger schema."""
    wait_for(lambda: not unfinished_replies(api))
    engine = engine_of(api)
    with ExitStack() as stack:
        engine.suspend()  # so that the requests reach it together, however long the server takes to check them
        try:
            larger = stack.enter_context(streaming(api, prompt="a", max_tokens=1, structured_outputs=slow_schema(60)))
            wait_for(lambda: unfinished_replies(api) == 1)
            many = stack.enter_context(
                streaming(api, prompt="a", max_tokens=1, n=32, structured_outputs=slow_schema(5))
            )
            wait_for(lambda: unfinished_replies(api) == 33)
        finally:
            engine.resume()
        wait_for(lambda: many.ended)
        assert (len(many.choices), len(larger.choices)) == (32, 0)
        wait_for(lambda: larger.ended)
        assert len(larger.choices) == 1


def test_short_requests_are_answered_while_a_prompt_is_scored(api):
    with under_way(api, prompt=ONE_STEP, echo=True, logprobs=1, max_tokens=1):
        before = computed_tokens(api)
        for prompt in "abc":
            complete(api, prompt=prompt)
        assert computed_tokens(api) - before < len(ONE_STEP) / 2
        assert unfinished_replies(api) >= 1


def test_a_short_request_does_not_wait_for_128_replies_to_another(api):
    with streaming(api, prompt="a", n=128, max_tokens=40, ignore_eos=True) as many:
        wait_for(lambda: many.choices)
        complete(api, prompt="b")
        assert len(many.choices) < 128 * 40 / 4


def test_short_requests_are_answered_during_one_long_step(slow_api):
    before = computed_tokens(slow_api)
    with under_way(slow_api, prompt=ONE_STEP, max_tokens=1, cache_salt="overtaken"):
        for prompt in "ab":
            complete(slow_api, prompt=prompt)
        assert computed_tokens(slow_api) - before == 2


def test_a_cancellation_takes_effect_during_one_long_step(slow_api):
    before = computed_tokens(slow_api)
    with under_way(slow_api, prompt=ONE_STEP, max_tokens=1, cache_salt="cancelled"):
        pass
    complete(slow_api, prompt="c")  # after which the metrics are the engine's latest
    wait_for(lambda: not unfinished_replies(slow_api))
    assert computed_tokens(slow_api) - before == 1
