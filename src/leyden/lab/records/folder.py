"""A folder of records. A record's name is the hash of its content, so it cannot change unnoticed."""

import fcntl
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from leyden.errors import LeydenError
from leyden.files import read_lines, write_whole
from leyden.lab.records.schema import Record

FORMAT = "leyden-lab"
VERSION = 1
MOST_RECORD_MIB = 1024
R = TypeVar("R", bound=Record)


def digest(content: object) -> str:
    """Of the values, not the layout: git may change line endings, and an editor the indentation."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:12]


def _layout(value: Any, indent: str = "", name: str = "") -> str:
    """JSON that diffs well and stays small: a request, a reading or a list of numbers takes one line."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = (f"{inner}{json.dumps(key)}: {_layout(item, inner, key)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and (isinstance(value[0], dict) or name in ("not_tested", "notes")):
        flat = name in ("requests", "readings", "wordings")
        lines = (inner + (json.dumps(item, separators=(",", ":")) if flat else _layout(item, inner)) for item in value)
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return json.dumps(value)


class RecordFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser()
        self.logs = self.folder / "logs"

    @contextmanager
    def writing(self, alone: bool = False) -> Iterator[None]:
        """Fails now, and not after the measurement, if the folder cannot be written."""
        with ExitStack() as stack:
            try:
                self.logs.mkdir(parents=True, exist_ok=True)
                gitignore = stack.enter_context((self.logs / ".gitignore").open("w"))
                print("*", file=gitignore, flush=True)
                if alone:  # the same file serves as the lock
                    fcntl.flock(gitignore, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LeydenError(f"Another comparison is running in {self.folder}.") from None
            except OSError as error:
                raise LeydenError(f"The folder {self.folder} cannot be written: {error.strerror}.") from None
            yield

    def path(self, id: str) -> Path:
        return self.folder / f"{id}.json"

    def add(self, record: R) -> R:
        content = {"format": FORMAT, "version": VERSION} | record.model_dump(mode="json", exclude={"id"})
        id = f"{record.prefix}-{digest(content)}"
        if not self.path(id).exists():
            write_whole(self.path(id), _layout({"id": id} | content) + "\n")
        return record.model_copy(update={"id": id})

    def get(self, kind: type[R], id: str) -> R:
        return _read(self.path(id), kind)

    def all(self, kind: type[R]) -> list[R]:
        paths = sorted(self.folder.glob(f"{kind.prefix}-*.json"))
        return [
            _read(path, kind)
            for path in paths
            if re.fullmatch("[0-9a-f]{12}", path.stem.removeprefix(f"{kind.prefix}-"))
        ]


def _read(path: Path, kind: type[R]) -> R:
    try:
        content = json.loads("".join(read_lines(path, "record", MOST_RECORD_MIB)))
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise LeydenError(f"{path} is not a record of the lab.")
        if content.get("version") != VERSION:
            raise LeydenError(f"{path} has version {content.get('version')}; a newer Leyden can read it.")
        stated_id = content.pop("id", None)
        true_id = f"{kind.prefix}-{digest(content)}"
        if stated_id != true_id or path.stem != true_id:
            raise LeydenError(f"{path} has been altered: its content no longer gives its id. Restore or remove it.")
        return kind.model_validate(content | {"id": path.stem})
    except ValidationError as error:
        first = error.errors()[0]
        raise LeydenError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise LeydenError(f"{path} is damaged: {error}.") from None
