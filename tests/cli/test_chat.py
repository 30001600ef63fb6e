import os
import re

import pytest
from typer.testing import CliRunner

from leyden.cli import app
from leyden.errors import LeydenError
from leyden.library import LLM
from tests.running import invoke, leyden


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


@pytest.fixture
def chatted(hybrid, monkeypatch):
    """The messages that the model is given in each turn, and the command's result."""
    turns, chat = [], LLM.chat
    monkeypatch.setattr(
        LLM, "chat", lambda llm, sent, *rest, **more: turns.append(sent) or chat(llm, sent, *rest, **more)
    )

    def run(*arguments, stdin):
        turns.clear()
        line = ["chat", str(hybrid), "--max-tokens", "1", *arguments]
        result = CliRunner().invoke(app, line, input=stdin, catch_exceptions=False)
        return [[(message["role"], message["content"]) for message in turn] for turn in turns], result

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_piped_input_joins_the_prompt(chatted, encoding):
    turns, _ = chatted("Sum it up.", "--system", "Be brief.", stdin="Die Größe ist gut.\r\n/clear\r\n".encode(encoding))
    assert turns == [[("system", "Be brief."), ("user", "Die Größe ist gut.\n/clear\n\nSum it up.")]]


def test_piped_bytes_that_are_no_text_are_refused(chatted):
    with pytest.raises(LeydenError, match="is not text"):
        chatted("Sum it up.", stdin=b"PK\3\4\0\0")


def test_commands_do_not_reach_the_model(chatted):
    turns, result = chatted(stdin="/help\n/system Rhyme.\n/usr/bin is what?\n/exit\nnever\n")
    assert turns == [[("system", "Rhyme."), ("user", "/usr/bin is what?")]]
    assert "/clear " in result.stderr


def test_a_shell_completes_commands_and_models():
    def completions(words):
        env = {"_LEYDEN_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return CliRunner().invoke(app, [], prog_name="leyden", env=env).stdout.split()

    assert completions("leyden res") == ["restart"]
    assert completions("leyden chat smollm2-3") == completions("leyden serve smollm2-3") == ["smollm2-360m"]


@pytest.mark.parametrize("line", ["", "--url http://127.0.0.1:9 --threads 2", "model --api-key-file key"])
def test_options_keep_to_a_model_or_to_a_server(line):
    assert "Invalid value" in invoke("chat", *line.split(), status=2).stderr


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
