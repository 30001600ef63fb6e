"""Server-sent events, from bytes that may be cut anywhere."""

MOST_EVENT_MIB = 64


class EventSplitter:
    def __init__(self) -> None:
        self._rest = b""
        self._data: list[bytes] = []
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
            elif line in (b"", b"\r"):
                events.append(b"\n".join(self._data))
                self._data = []
                self._size = 0
        if self._size > MOST_EVENT_MIB << 20:
            raise ValueError(f"an event is larger than {MOST_EVENT_MIB} MiB")
        self.done |= b"[DONE]" in events
        return [event for event in events if event not in (b"", b"[DONE]")]

    def close(self) -> list[bytes]:
        return self.feed(b"\n\n")
