"""A checkpoint's JSON settings, checked as they are read."""

import json
from pathlib import Path
from typing import Any, Self

from leyden.checkpoint.files import read_json
from leyden.errors import CheckpointError


class Config:
    """A setting that is null counts as absent. Without a default, an absent one is an error."""

    def __init__(self, values: dict[str, Any], path: Path, *, lenient: bool = False) -> None:
        self._values = values
        self.path = path
        self._lenient = lenient

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> Self:
        return cls({} if optional and not path.exists() else read_json(path), path)

    def lenient(self) -> "Config":
        """The same settings, with `expect` refusing none: enough to size a model that another runtime will serve."""
        return Config(self._values, self.path, lenient=True)

    def values(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.items() if value is not None}

    def updated(self, changes: dict[str, Any]) -> "Config":
        return Config(self._values | changes, self.path, lenient=self._lenient)

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def refuse(self, key: str, reason: str) -> CheckpointError:
        if self.get(key) is None:
            return CheckpointError(f"{self.path} does not set {key}.")
        return CheckpointError(f"{self.path} sets {key} to {json.dumps(self.get(key), default=str)[:80]}, {reason}.")

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 1 << 31:
            raise self.refuse(key, "which is not a positive whole number")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < 1e30:
            raise self.refuse(key, "which is not a number from 0 up")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.refuse(key, "which is neither true nor false")
        return value

    def token_ids(self, key: str) -> list[int]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise self.refuse(key, "which is not a token id or a list of them")
        return ids

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.refuse(key, "which is not an object")
        return Config(value, self.path, lenient=self._lenient)

    def expect(self, key: str, *supported: object) -> None:
        """Refuse a setting that would change the maths in a way that Leyden does not implement."""
        value = self.get(key)
        if value is not None and value not in supported and not self._lenient:
            raise self.refuse(key, "which Leyden does not support")

    def multiple(self, key: str, divisor: int, default: int | None = None) -> int:
        value = self.size(key, default)
        if value % divisor:
            raise self.refuse(key, f"which is not a multiple of {divisor}")
        return value
