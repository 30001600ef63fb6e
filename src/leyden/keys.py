"""The file that holds an API key."""

import json
import os
import re
import secrets
import sys
from pathlib import Path

from leyden.errors import LeydenError

_KEY = re.compile(r"[!-~]{1,1024}")  # what a header can carry


def read_key(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(1 << 16)
    except OSError as error:
        raise LeydenError(f"The key file {path} cannot be read: {error.strerror}.") from None
    key = data.decode(json.detect_encoding(data), "replace").strip()
    if not _KEY.fullmatch(key):
        raise LeydenError(f"The key file {path} must hold one key: up to 1,024 ASCII characters without spaces.")
    return key


def read_or_create_key(path: Path, quiet: bool = False) -> str:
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
    return read_key(path)
