import shutil

import pytest
import transformers

from leyden.chat.conversation import Conversation
from leyden.chat.prompts import Prompter
from leyden.errors import RequestError

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "  Où est <b>Leiden</b>? {{ 7 * 7 }}\n"},
    {"role": "assistant", "content": "In Holland."},
    {"role": "user", "content": "\n\nThanks 🙂"},
]


def ids(prompter, messages, **fields):
    return list(prompter.chat(Conversation.parse(messages=messages, **fields)).ids)


@pytest.mark.parametrize("model", ["smollm", "parrot"])
def test_prompt_ids_are_those_of_transformers(request, model):
    folder = request.getfixturevalue(model)
    theirs, prompter = transformers.AutoTokenizer.from_pretrained(folder), Prompter(folder)
    for messages in (MESSAGES, MESSAGES[1:], MESSAGES[1:2]):
        assert ids(prompter, messages) == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_other_spellings_of_a_message_give_the_same_prompt(hybrid):
    prompter = Prompter(hybrid)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    spelled = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None}]
    plain = [{"role": "system", "content": "a\nb"}, {"role": "assistant", "content": ""}]
    assert ids(prompter, spelled) == ids(prompter, plain)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate"),
        (None, "no chat template"),
    ],
)
def test_a_template_is_sandboxed_and_its_refusals_are_passed_on(hybrid, tmp_path, template, words):
    shutil.copy(hybrid / "tokenizer.json", tmp_path)
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(RequestError, match=words):
        ids(Prompter(tmp_path), MESSAGES)
