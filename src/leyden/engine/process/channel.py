"""Messages between the server and its engine process: pickles, each after its length.

Both ends are this package, and the socket pair between them is private to the two processes.
"""

import logging
import pickle
import struct
from dataclasses import dataclass

HEADER = struct.Struct("<Q")


@dataclass(frozen=True)
class Cancel:
    request: int


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


def log_to_stderr() -> None:
    """The two processes write one log."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("leyden").setLevel(logging.INFO)
