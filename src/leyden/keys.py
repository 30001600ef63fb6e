"""The file that holds API keys: one alone, or a line `NAME: KEY` for each."""

import json
import os
import re
import secrets
import sys
from pathlib import Path

from leyden.errors import LeydenError

UNNAMED = ""
_MOST_BYTES = 1 << 20
_KEY = re.compile(r"[!-~]{1,1024}")  # what a header can carry
_NAMED_KEY = re.compile(rf"(?P<name>\w[\w.@ -]{{0,63}}?)(?:\s*:\s+|\s+=\s+)(?P<key>{_KEY.pattern})")


def read_keys(path: Path) -> dict[str, str]:
    """By their names. One may be UNNAMED. No message quotes the file."""
    text = _read(path)
    if _KEY.fullmatch(text.strip()):
        return {UNNAMED: text.strip()}
    keys: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        named = _NAMED_KEY.fullmatch(line)
        name, key = (named["name"], named["key"]) if named else (UNNAMED, line)
        if not named and (UNNAMED in keys or not _KEY.fullmatch(key) or key.endswith(":")):
            raise _malformed(path, f"line {number} is neither")
        if name in keys or key in keys.values():
            raise _malformed(path, f"line {number} repeats a name or a key")
        keys[name] = key
    if not keys:
        raise _malformed(path, "it has none")
    return keys


def read_key(path: Path) -> str:
    """A client's. Programs are handed the whole file as their key, so it may hold nothing else."""
    key = _read(path).strip()
    if not _KEY.fullmatch(key):
        raise LeydenError(f"The key file {path} must hold one key: up to 1,024 ASCII characters without spaces.")
    return key


def checked_key(key: str, source: str) -> str:
    if not _KEY.fullmatch(key.strip()):
        raise LeydenError(f"{source} must be up to 1,024 ASCII characters without spaces.")
    return key.strip()


def read_or_create_key(path: Path, quiet: bool = False) -> str:
    _create_if_missing(path, quiet)
    return read_key(path)


def read_or_create_keys(path: Path, quiet: bool = False) -> dict[str, str]:
    _create_if_missing(path, quiet)
    return read_keys(path)


def _malformed(path: Path, reason: str) -> LeydenError:
    return LeydenError(
        f"The key file {path} must hold one key, or lines of the form `NAME: KEY`, and {reason}. "
        "A key is up to 1,024 ASCII characters without spaces."
    )


def _read(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise LeydenError(f"The key file {path} cannot be read: {error.strerror}.") from None
    if len(data) > _MOST_BYTES:
        raise LeydenError(f"The key file {path} is larger than the limit of {_MOST_BYTES >> 20} MiB.")
    return data.decode(json.detect_encoding(data), "replace")


def _create_if_missing(path: Path, quiet: bool) -> None:
    path = path.expanduser()
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(secrets.token_hex(32) + "\n")
            if not quiet:
                print(f"A new API key is in {path}.", file=sys.stderr)
        elif path.is_file() and path.stat().st_mode & 0o044:
            print(f"Other users can read {path}; `chmod 600` would stop that.", file=sys.stderr)
    except OSError as error:
        raise LeydenError(f"The key file {path} cannot be created: {error.strerror}.") from None
