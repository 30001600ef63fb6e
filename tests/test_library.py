import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers

from leyden import LLM, LeydenError, Sampling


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
