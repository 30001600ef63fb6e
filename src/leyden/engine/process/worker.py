"""The engine's own process, run as a module with a socket. It saves and ends when the socket closes."""

import gc
import pickle
import selectors
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from leyden.engine.engine import Engine
from leyden.engine.process.channel import HEADER, Cancel, frame, log_to_stderr
from leyden.engine.types import LookAhead, Output, Request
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

    def report(outputs: list[Output]) -> None:
        connection.sendall(frame((outputs, engine.load())))

    while True:
        while not engine.busy or selector.select(0):
            while not selector.select(0) and engine.warm():
                pass
            match _receive(connection):
                case Request() as new:
                    engine.submit(new)
                case LookAhead() as guess:
                    engine.look_ahead(guess)
                case Cancel(request):
                    engine.cancel(request)
                    report([])
        report(engine.step())


def main() -> None:
    log_to_stderr()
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
        gc.freeze()  # the model's thousands of objects stay for good
        with suppress(EOFError, ConnectionError):
            _serve(engine, connection)
        engine.close()


if __name__ == "__main__":
    main()
