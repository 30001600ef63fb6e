"""Where the next prompts of a conversation will part from this one, so that the cache should keep a snapshot."""

from collections.abc import Sequence

from leyden.chat.parsing.parser import THINK_END, THINK_START


def hints(
    pieces: Sequence[tuple[str, str]], starts: Sequence[int], end_of_turn: str | None, opened: bool, drops_tag: bool
) -> list[int]:
    """Each lies next to a control token, where no later text can change the tokens before it.

    History spells the generation prompt in another way, and the next user message rewrites all from the first
    thinking that is kept. With `drops_tag` those changes take <think> with them; otherwise they come just after it.
    """
    last = len(pieces) - 1
    turn = next(n for n in range(last, -1, -1) if pieces[n][0] not in (THINK_START, THINK_END))
    tags = [n + 1 for n in range(last) if pieces[n + 1][0] == THINK_START and pieces[n] == pieces[turn]]
    before: list[int]  # the pieces that get a hint before their control token, and those that get one after it
    if opened and turn == last:  # the tag is not a token, and lies within the turn's first piece
        start, text = pieces[last]
        before, after = [], [last, next(n for n, p in enumerate(pieces) if p[0] == start and p[1].startswith(text))]
    elif not drops_tag:
        before, after = [], [last, *[n for n in tags if pieces[n][1]][:1]]
    elif turn + 1 in tags:
        before, after = [tags[0], turn + 1], []
    else:
        before, after = tags[:1], [last]
    if ends := [n for n, (control, _) in enumerate(pieces[:-1]) if control == end_of_turn]:
        after.append(ends[0] + 1)  # the system turn and the tools, which conversations share
    return [starts[n] for n in before] + [starts[n] + 1 for n in after if n]
