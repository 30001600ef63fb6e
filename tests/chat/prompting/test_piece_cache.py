import itertools
import sys
from array import array

import cachetools

from leyden.chat.prompting.piece_cache import PieceCache

THREE_ENTRIES = 3 * (32 + 1)


def key(letter):
    return ("", "", letter)


def ids(letter):
    return array("i", [ord(letter)])


def fill(cache, letters):
    for letter in letters:
        found = cache.get(key(letter))
        assert found in (None, ids(letter))
        if found is None:
            cache.put(key(letter), ids(letter))


def held(cache):
    return "".join(letter for letter in "abcdefgh" if cache.get(key(letter)) == ids(letter))


def test_the_least_recently_used_goes_and_an_oversized_piece_displaces_nothing():
    cache = PieceCache(THREE_ENTRIES)
    fill(cache, "abcad")
    cache.put(key("x" * THREE_ENTRIES), ids("x"))
    assert held(cache) == "acd"


def interrupted(line_number, work):
    """Whether Ctrl-C, at that one of the lines that cachetools runs, came before the work ended."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_filename == cachetools.__file__ and next(lines) == line_number:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


def test_it_works_as_before_after_an_interrupt_at_any_line_of_an_update():
    for line_number in itertools.count():
        cache = PieceCache(THREE_ENTRIES)
        if not interrupted(line_number, lambda cache=cache: fill(cache, "abcade")):
            break
        fill(cache, "abcdefgh")
        assert held(cache) == "fgh"
    assert line_number > 20
