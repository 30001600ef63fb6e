"""What the server and its engine process say to each other.

The server sends the model's folder and the `EngineOptions`, and gets an `EngineInfo` or the error that loading raised.
From then on it sends `Request`, `LookAhead` and `Cancel`, and gets each step's outputs together with the `Load`,
and a `Beat` about every second.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cancel:
    request: int


@dataclass(frozen=True)
class Beat:
    """The engine is moving on."""
