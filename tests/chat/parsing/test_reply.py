from hypothesis import given
from hypothesis import strategies as st

from leyden.chat.conversation import Conversation
from leyden.chat.parsing.reply import Reply
from leyden.chat.parsing.stops import StopStrings
from leyden.chat.prompting.prompts import Prompter
from leyden.engine.types import Token


@given(st.lists(st.text("ab", max_size=4), min_size=1), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_stop_strings_do_not_depend_on_how_text_is_split(pieces, stops):
    expected = text = "".join(pieces)
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, ending))]
            break
    finder, shown = StopStrings(stops), ""
    for n, piece in enumerate(pieces, 1):
        if finder.found is None:
            shown += finder.feed(piece, final=n == len(pieces))
    assert shown == expected


def test_half_a_character_is_held_back_and_the_end_token_is_silent(hybrid):
    prompter = Prompter(hybrid)
    prompt = prompter.raw("é🙂")
    reply = Reply(prompter.tokenizer, prompt)
    tokens = [*(Token(0, id) for id in prompt.ids[:-1]), Token(0, 1, finish="stop")]
    assert [reply.add(token).text for token in tokens] == ["", "é", "", "", "", "\ufffd"]


def test_thinking_that_only_spells_its_closing_tag_goes_on(parrot):
    prompter = Prompter(parrot)
    reply = Reply(prompter.tokenizer, prompter.chat(Conversation.parse(messages=[{"role": "user", "content": "a"}])))
    spelled = prompter.tokenizer.encode("Is </think> a tag?", literal=True)
    for id in [*spelled, *prompter.tokenizer.encode("</think>Yes: </think>")]:
        reply.add(Token(0, id))
    assert (reply.reasoning(), reply.text()) == ("Is </think> a tag?", "Yes: </think>")
    assert reply.reasoning_tokens == len(spelled)
