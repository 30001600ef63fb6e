"""Where the next prompts of a conversation will part from this one, so that the cache should keep a snapshot there.

A template does not write a turn in the history as it wrote it when that turn was new:

    now    ... <|im_start|>assistant\\n<think>\\n
    later  ... <|im_start|>assistant\\n<think></think>It is sunny.<|im_end|>

So a later prompt may part from this one in the generation prompt at its end. It may also part at the first thinking
that this one still holds, since a new message from the user makes the template drop the thinking of earlier turns.

Each hint lies right before or right after a control token, where no later text can change the tokens before it.
"""

from collections.abc import Sequence

from leyden.chat.parsing.parser import THINK_END, THINK_START
from leyden.chat.prompting.encoding import Piece


def hints(
    pieces: Sequence[Piece], starts: Sequence[int], end_of_turn: str | None, opened: bool, drops_tag: bool
) -> list[int]:
    """Positions in the prompt's ids, in no order.

    `starts` has the position of each piece. `opened` says that the prompt ends in <think>, and `drops_tag` that the
    template drops that tag together with the thinking.
    """
    last = len(pieces) - 1
    header = _header_of_last_turn(pieces)
    think_tags = _think_tags_after(pieces[header], pieces)

    before: list[int] = []  # the pieces that get a hint before their control token
    after: list[int] = []  # and those that get one after it
    if opened and header == last:
        # <think> is not a token here, but text within a turn's header, so the hints go to the start of such headers.
        after = [last, _first_that_starts_like(pieces[last], pieces)]
    elif not drops_tag:
        # The tags stay, and what follows them changes.
        with_thinking = [index for index in think_tags if pieces[index].text]
        after = [last, *with_thinking[:1]]
    else:
        # The change starts at the tags themselves.
        before = think_tags[:1]
        if header + 1 in think_tags:
            before.append(header + 1)
        else:  # the last turn has no tag to lose
            after = [last]

    second_turn = _start_of_second_turn(pieces, end_of_turn)
    if second_turn is not None:
        after.append(second_turn)  # other conversations share the first: the system message and the tools

    # The first piece has no control token for a hint to follow.
    return [starts[index] for index in before] + [starts[index] + 1 for index in after if index > 0]


def _header_of_last_turn(pieces: Sequence[Piece]) -> int:
    """The index of the piece that says whose turn it is, such as <|im_start|>assistant. Only think tags follow it."""
    index = len(pieces) - 1
    while pieces[index].control in (THINK_START, THINK_END):
        index -= 1
    return index


def _think_tags_after(header: Piece, pieces: Sequence[Piece]) -> list[int]:
    """The index of each <think> that comes right after such a header, and so opens a turn of the assistant."""
    return [
        index for index in range(1, len(pieces)) if pieces[index].control == THINK_START and pieces[index - 1] == header
    ]


def _first_that_starts_like(start: Piece, pieces: Sequence[Piece]) -> int:
    return next(
        index
        for index, piece in enumerate(pieces)
        if piece.control == start.control and piece.text.startswith(start.text)
    )


def _start_of_second_turn(pieces: Sequence[Piece], end_of_turn: str | None) -> int | None:
    for index in range(1, len(pieces)):
        if pieces[index - 1].control == end_of_turn:
            return index
    return None
