import os
import re

from tests.running import leyden


def test_an_answer_goes_to_stdout_and_its_speed_to_stderr(smollm):
    result = leyden("chat", smollm, "What is the capital of France?", "--temperature", 0)
    assert result.stdout.startswith("The capital of France is Paris.")
    assert re.fullmatch(r"\[first token in [\d.]+ s; \d+ tokens at [\d.]+ tokens/s; .*\]\n", result.stderr)


def test_without_a_prompt_the_conversation_goes_on(smollm):
    lines = "My name is Zelda.\r\n\nWhat is my name?\n/clear\nWhat is my name?\n"
    result = leyden("chat", smollm, "--temperature", 0, "--max-tokens", 12, input=lines)
    _, remembered, forgotten = result.stdout.splitlines()
    assert "Zelda" in remembered
    assert "Zelda" not in forgotten


def test_a_fault_is_one_line_and_no_traceback(hybrid, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    for arguments, words in (
        ([tmp_path, "hi"], "config.json is missing"),
        (["nobody/nothing", "hi"], "nobody/nothing is not a folder and cannot be downloaded"),
        ([hybrid, "hi", "--temperature", -1], "temperature must be"),
        ([hybrid, os.fsdecode(b"\xff")], "not valid Unicode"),
    ):
        result = leyden("chat", *arguments, env=offline)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert words in result.stderr
