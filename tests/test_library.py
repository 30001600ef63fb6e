import gc
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice

import psutil
import pydantic
import pytest
import safetensors.torch
import torch
import transformers

from leyden import LLM, LeydenError, Sampling
from tests.server import scripts
from tests.server.faults.model_files import (
    FORMS,
    HARMLESS,
    OVERWRITES,
    copy_model,
    move_the_folder,
    write_and_put_the_time_back,
)

ENDLESS = Sampling(seed=0, ignore_eos=True, logprobs=0)


def test_greedy_chat_is_that_of_transformers(smollm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :].tolist()
    deltas = list(LLM(smollm).chat(messages, Sampling(temperature=0, max_tokens=20)))
    assert [delta.token_id for delta in deltas] == expected
    assert "".join(delta.text for delta in deltas) == tokenizer.decode(expected, skip_special_tokens=True)


def test_replies_open_together_are_the_same_as_alone(hybrid):
    llm, sampling = LLM(hybrid), Sampling(seed=3, max_tokens=30, ignore_eos=True, logprobs=2)
    prompts = ["a", "b" * 700, [5, 6, 7], "ab"]
    alone = [list(llm.complete(prompt, sampling)) for prompt in prompts]
    next(llm.complete("dropped half-way", sampling))
    assert list(zip(*(llm.complete(p, sampling) for p in prompts), strict=True)) == list(zip(*alone, strict=True))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: list(llm.complete(prompt, sampling)), prompts)) == alone


def test_a_whole_reply_with_its_usage_stops_and_schemas(parrot):
    class Legs(pydantic.BaseModel):
        total: int = pydantic.Field(ge=0, le=99)

    greedy = Sampling(temperature=0)
    with LLM(parrot) as llm:
        deltas = list(llm.chat([scripts.ASK], greedy, tools=scripts.TOOLS))
        call = llm.ask([scripts.ASK], greedy, tools=scripts.TOOLS)
        assert (call.reasoning, call.finish_reason) == (scripts.THOUGHT, "tool_calls")
        assert call.usage.completion_tokens == len(deltas) > call.usage.reasoning_tokens > 0
        assert call.usage.prompt_tokens > call.usage.cached_tokens > 0
        assert llm.ask([scripts.ASK, call.message, scripts.RESULT], greedy, tools=scripts.TOOLS).text == scripts.ANSWER

        assert llm.ask("Hello!", greedy, stop="can I").text == scripts.GREETING.partition("can I")[0]
        total = llm.ask([scripts.LEGS], greedy, schema=scripts.TOTAL).value["total"]
        assert llm.ask([scripts.LEGS], greedy, schema=Legs).value == Legs(total=total)
        with pytest.raises(LeydenError, match="cut off"):
            _ = llm.ask([scripts.LEGS], Sampling(max_tokens=2), schema=Legs).value
        for wrong in ({"schema": Legs(total=1)}, {"schema": {"enum": {1}}}, {"stop": [1]}):
            with pytest.raises(LeydenError, match=r"^(schema|stop) "):
                llm.chat("Hello!", **wrong)


def test_closing_gives_the_weights_back_and_ends_open_replies(hybrid, tmp_path):
    shutil.copytree(hybrid, tmp_path, dirs_exist_ok=True)

    def is_mapped():
        return any(mapping.path.startswith(str(tmp_path)) for mapping in psutil.Process().memory_maps())

    with LLM(tmp_path, speculate="off") as llm:
        read = []
        reply = llm.complete([2] * 3000, ENDLESS, on_progress=lambda done, total: read.append((done, total)))
        next(reply)
        assert is_mapped()
    assert (read[-1][1], read) == (3000, sorted(read))
    assert not is_mapped()
    llm.close()
    for use in (lambda: list(reply), lambda: llm.ask("a")):
        with pytest.raises(LeydenError, match="closed"):
            use()


def test_a_reply_ends_where_the_context_does(hybrid):
    llm = LLM(hybrid, max_model_len=10)
    deltas = list(llm.complete([2] * 7, Sampling(max_tokens=100, ignore_eos=True)))
    assert [delta.finish_reason for delta in deltas] == [None, None, "length"]
    with pytest.raises(LeydenError, match="10 tokens > 9 maximum"):
        llm.complete([2] * 10)
    with pytest.raises(LeydenError, match="this model's 8,192 tokens"):
        LLM(hybrid, max_model_len=9000)


def test_weights_that_give_nan_fail_that_request_alone(hybrid, tmp_path):
    shutil.copytree(hybrid, tmp_path, dirs_exist_ok=True)
    tensors = safetensors.torch.load_file(hybrid / "model.safetensors")
    tensors["backbone.embeddings.weight"][9] = torch.nan
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    llm, sampling = LLM(tmp_path), Sampling(seed=0, max_tokens=3, logprobs=0)
    with pytest.raises(LeydenError, match="not numbers"):
        list(llm.complete([4, 9, 4], sampling))
    assert list(llm.complete([5], sampling)) == list(LLM(hybrid).complete([5], sampling))


def first(count, reply):
    with closing(reply):
        return list(islice(reply, count))


def read_until_ctrl_c(reply, seconds):
    """Python's own handler for Ctrl-C is called after that much of this process's time."""
    deltas = []
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            deltas.extend(reply)
            pytest.fail("The interrupt was swallowed.")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
        reply.close()
    return deltas


@pytest.fixture
def no_foreign_finalisers():
    """Python drops an interrupt that comes in a finaliser of earlier garbage, or in Hypothesis's callback."""
    gc.collect()
    callbacks = gc.callbacks[:]
    gc.callbacks.clear()
    yield
    gc.callbacks.extend(callbacks)


@pytest.mark.usefixtures("no_foreign_finalisers")
def test_ctrl_c_changes_neither_a_later_answer_nor_another_open_reply(hybrid):
    rng = random.Random(0)
    llm = LLM(hybrid, threads=1)
    cold = LLM(hybrid, threads=1, cache_bytes=0)
    for _ in range(40):
        prompt = rng.choices(range(2, 250), k=rng.choice([20, 600]))
        other = llm.complete(prompt[::-1], ENDLESS)
        others_start = next(other)
        deltas = read_until_ctrl_c(llm.complete(prompt, ENDLESS), rng.uniform(0.001, 0.02))

        count = len(deltas) + 10  # past where the other had got to
        assert [others_start, *first(count, other)] == first(count + 1, cold.complete(prompt[::-1], ENDLESS))
        later = [*prompt, *(delta.token_id for delta in deltas), 7, 8]
        assert first(3, llm.complete(later, ENDLESS)) == first(3, cold.complete(later, ENDLESS))


@pytest.mark.parametrize("overwrite", OVERWRITES)
@pytest.mark.parametrize("form", FORMS)
def test_weights_that_are_overwritten_give_an_error_and_no_wrong_token(hybrid, tmp_path, form, overwrite):
    file = copy_model(hybrid, tmp_path / "model", form)
    llm = LLM(file.parent)
    prompt = "word " * 60
    expected = first(100, llm.complete(prompt, ENDLESS))
    reply = llm.complete(prompt, ENDLESS)
    deltas = [next(reply)]
    overwrite(file)
    with pytest.raises(LeydenError, match=f"{file.name} was changed"):
        deltas.extend(islice(reply, 99))
    assert deltas == expected[: len(deltas)]
    with suppress(LeydenError):  # or else the new weights were loaded, and no state of the old ones may be used
        later = first(3, llm.complete(prompt, ENDLESS))
        assert later == first(3, LLM(file.parent).complete(prompt, ENDLESS))


@pytest.mark.parametrize("change", HARMLESS)
@pytest.mark.parametrize("form", FORMS)
def test_a_model_that_is_moved_replaced_or_deleted_keeps_working(hybrid, tmp_path, form, change):
    def with_a_grammar(llm):
        tools = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": {"type": "object"}}}]
        return first(4, llm.chat([{"role": "user", "content": "a"}], Sampling(seed=0, logprobs=0), tools=tools))

    file = copy_model(hybrid, tmp_path / "model", form)
    untouched = LLM(shutil.copytree(file.parent, tmp_path / "untouched"))
    llm = LLM(file.parent)
    reply = llm.complete("a", ENDLESS)
    start = next(reply)
    change(file)
    assert [start, *first(9, reply)] == first(10, untouched.complete("a", ENDLESS))
    assert with_a_grammar(llm) == with_a_grammar(untouched)


@pytest.mark.parametrize("harmless", [move_the_folder, lambda file: file.chmod(0o640)], ids=["move", "chmod"])
@pytest.mark.parametrize("answer_between", [True, False])
def test_an_overwrite_after_a_harmless_change_is_noticed(hybrid, tmp_path, harmless, answer_between):
    file = copy_model(hybrid, tmp_path / "model", "safetensors")
    llm = LLM(file.parent)
    prompt = "word " * 60
    before = first(3, llm.complete(prompt, ENDLESS))
    file = harmless(file) or file
    if answer_between:
        assert first(3, llm.complete(prompt, ENDLESS)) == before
    write_and_put_the_time_back(file)
    after = first(3, LLM(file.parent).complete(prompt, ENDLESS))
    with suppress(LeydenError):
        assert first(3, llm.complete(prompt, ENDLESS)) in (before, after)
