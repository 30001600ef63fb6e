"""What the user types or pipes in, turn by turn."""

import re
import select
import sys
from collections.abc import Callable
from contextlib import suppress

from leyden.chat.prompting.encoding import checked
from leyden.cli.chatting.display import Display
from leyden.errors import LeydenError, RequestError
from leyden.files import NotTextError, decoded

MOST_PIPED_MIB = 32
_PATIENCE_SECONDS = 3
_HELP = """\
/clear        Start afresh
/system TEXT  Set the system prompt, or with no text remove it
/help         Show this
/exit         Leave, as Ctrl-D does
\"""           Begin and end a message of several lines
Ctrl-C        Drop the reply that is being written"""
_COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?")
_LINES = '"""'
Answerer = Callable[[list[dict[str, str]], Display], None]


def with_piped_input(prompt: str) -> str:
    """The input comes first, so that several questions about it share the cache."""
    if sys.stdin is None or sys.stdin.isatty():
        return prompt
    with suppress(OSError, ValueError):  # not every stream has a descriptor
        if not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
            print("Waiting for piped input to end. `< /dev/null` says that there is none.", file=sys.stderr)
    data = sys.stdin.buffer.read((MOST_PIPED_MIB << 20) + 1)
    if len(data) > MOST_PIPED_MIB << 20:
        raise LeydenError(f"The piped input is larger than the limit of {MOST_PIPED_MIB} MiB.")
    try:
        piped, _ = decoded(data)
    except NotTextError as error:
        raise LeydenError(f"The piped input {error}.") from None
    return "\n\n".join(filter(None, (piped.rstrip(), prompt)))


class Dialogue:
    def __init__(self, answer: Answerer, system: str | None) -> None:
        self._answer = answer
        self._system = system
        self._history: list[dict[str, str]] = []
        self._terminal = sys.stdin is not None and sys.stdin.isatty()

    def say(self, text: str) -> None:
        """The turn is remembered only if it has been answered."""
        # Bytes in another encoding are the user's to put right, and not a cut emoji.
        system = [{"role": "system", "content": checked(self._system)}] if self._system else []
        asked = [*self._history, {"role": "user", "content": checked(text)}]
        display = Display()
        try:
            self._answer([*system, *asked], display)
        finally:
            display.end_progress()
        thinking = {"reasoning_content": display.reasoning} if display.reasoning else {}
        self._history = [*asked, {"role": "assistant", "content": display.content} | thinking]

    def converse(self) -> None:
        if self._terminal:
            with suppress(ImportError):
                import readline  # noqa: F401  (gives input() editing and history)
            print("/help lists the commands, and Ctrl-D leaves.", file=sys.stderr)
        with suppress(EOFError):
            while True:
                line = self._line("> ")
                try:
                    self._take(line)
                except (KeyboardInterrupt, RequestError) as error:
                    if not self._terminal:
                        raise
                    print(f"\n{error}", file=sys.stderr)

    def _line(self, mark: str) -> str:
        return input(mark if self._terminal and sys.stdout.isatty() else "").strip("\ufeff\r")

    def _take(self, line: str) -> None:
        command = _COMMAND.fullmatch(line.strip())
        name, argument = command.groups() if command else (None, None)
        if name == "system":
            self._system = argument
        elif name == "clear" and not argument:
            self._history = []
        elif name in ("help", "?") and not argument:
            print(_HELP, file=sys.stderr)
        elif name in ("exit", "bye", "quit") and not argument:
            raise EOFError
        elif name and not argument and self._terminal:
            print(f"There is no command /{name}; /help lists them.", file=sys.stderr)
        elif line.strip() == _LINES and self._terminal:
            self.say("\n".join(iter(lambda: self._line(". "), _LINES)))
        elif line.strip():
            self.say(line)
