"""Server-sent events, from bytes that may be cut anywhere."""

import json
from contextlib import suppress

MOST_EVENT_MIB = 64


def _as_an_error(data: bytes) -> bytes:
    """For an event named `error`, and for the field of that name, in which llama.cpp's older releases fail."""
    content = data.decode(errors="replace").strip()
    with suppress(ValueError, RecursionError):
        content = json.loads(content)
    is_in_form = isinstance(content, dict) and content.get("error")
    return json.dumps(content if is_in_form else {"error": content or "the server reported an error"}).encode()


class EventSplitter:
    def __init__(self) -> None:
        self._rest = b""
        self._data: list[bytes] = []
        self._is_an_error = False
        self._size = 0
        self.done = False  # OpenAI's end marker has come

    def feed(self, received: bytes) -> list[bytes]:
        """The data of each event that these bytes complete."""
        *lines, self._rest = (self._rest + received).split(b"\n")
        self._size += len(received)
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line.removeprefix(b"data:").strip())
            elif line.startswith(b"error:"):
                events.append(_as_an_error(line.removeprefix(b"error:")))
            elif line.startswith(b"event:"):
                self._is_an_error = line.removeprefix(b"event:").strip() == b"error"
            elif line in (b"", b"\r"):
                data = b"\n".join(self._data)
                events.append(_as_an_error(data) if self._is_an_error else data)
                self._is_an_error = False
                self._data = []
                self._size = 0
        if self._size > MOST_EVENT_MIB << 20:
            raise ValueError(f"an event is larger than {MOST_EVENT_MIB} MiB")
        self.done |= b"[DONE]" in events
        return [event for event in events if event not in (b"", b"[DONE]")]

    def close(self) -> list[bytes]:
        return self.feed(b"\n\n")
