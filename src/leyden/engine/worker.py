"""The engine's own process: `python -m leyden.engine.worker SOCKET`. It ends when the socket closes."""

import pickle
import selectors
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from leyden.engine.channel import HEADER, Cancel, frame
from leyden.engine.engine import Engine
from leyden.errors import LeydenError


def _read(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (more := connection.recv(min(size - len(data), 1 << 20))):
            raise EOFError
        data += more
    return bytes(data)


def _receive(connection: socket.socket) -> Any:
    (size,) = HEADER.unpack(_read(connection, HEADER.size))
    return pickle.loads(_read(connection, size))


def _serve(engine: Engine, connection: socket.socket) -> None:
    selector = selectors.DefaultSelector()
    selector.register(connection, selectors.EVENT_READ)
    while True:
        while not engine.busy or selector.select(0):
            message = _receive(connection)
            if isinstance(message, Cancel):
                engine.cancel(message.request)
            else:
                engine.submit(message)
        if outputs := engine.step():
            connection.sendall(frame(outputs))


def main() -> None:
    # A signal to the whole process group is the server's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with socket.socket(fileno=int(sys.argv[1])) as connection, suppress(EOFError, ConnectionError):
        connection.setblocking(True)
        try:
            engine = Engine(*_receive(connection))
        except LeydenError as error:
            connection.sendall(frame(error))
            return
        connection.sendall(frame(engine.info))
        _serve(engine, connection)


if __name__ == "__main__":
    main()
