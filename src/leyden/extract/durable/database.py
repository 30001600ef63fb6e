"""What a run keeps on disk, in SQLite: every answer by its task's key, and the tasks and sections of the latest run."""

import asyncio
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from leyden.errors import LeydenError
from leyden.extract.tasks import Answer, Decoding, Page, Task

VERSION = 1
PAGE_TASKS, PAGE_CHARACTERS = 64, 400_000  # Temporal warns of a payload at 512 KB, and refuses one of 2 MB
_TABLES = """
CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, failed INTEGER, answer TEXT);
CREATE TABLE IF NOT EXISTS tasks (n INTEGER PRIMARY KEY, key TEXT UNIQUE, task TEXT);
CREATE TABLE IF NOT EXISTS sections (n INTEGER PRIMARY KEY, key TEXT, section TEXT);
CREATE TABLE IF NOT EXISTS name AS SELECT lower(hex(randomblob(8))) AS name;
"""


@contextmanager
def opened(path: Path) -> Iterator["State"]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(path, timeout=30)
        try:
            if database.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                raise LeydenError(f"{path} is from a newer Leyden.")
            database.executescript(
                f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA user_version = {VERSION}; {_TABLES}"
            )
            yield State(database)
        finally:
            database.close()
    except (sqlite3.Error, OSError) as error:
        raise LeydenError(
            f"{getattr(error, 'filename', None) or path} cannot be used: {getattr(error, 'strerror', error)}."
        ) from None


class State:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.name: str = database.execute("SELECT name FROM name").fetchone()[0]

    def answer(self, key: str) -> Answer | None:
        row = self._database.execute("SELECT answer FROM answers WHERE key = ?", [key]).fetchone()
        return Answer(**json.loads(row[0])) if row else None

    def save(self, answers: Iterable[Answer]) -> None:
        rows = [(answer.key, answer.error is not None, json.dumps(asdict(answer))) for answer in answers]
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", rows)

    async def plan(self, work: Iterable[tuple[Task, object]]) -> None:
        """Replaces the tasks, each with a note of what it is for. What failed before will be tried again."""
        with self._database as database:
            for statement in ("DELETE FROM tasks", "DELETE FROM sections", "DELETE FROM answers WHERE failed"):
                database.execute(statement)
            for task, note in work:
                database.execute(
                    "INSERT OR IGNORE INTO tasks VALUES (NULL, ?, ?)", [task.key, json.dumps(asdict(task))]
                )
                database.execute("INSERT INTO sections VALUES (NULL, ?, ?)", [task.key, json.dumps(note)])
                await asyncio.sleep(0)  # reading many documents takes a while, and a signal must get through

    def keys(self) -> Iterator[str]:
        return (key for (key,) in self._database.execute("SELECT key FROM tasks ORDER BY n"))

    def counts(self) -> tuple[int, int]:
        """The tasks that have an answer, and all of them."""
        query = "SELECT count(answers.key), count(*) FROM tasks LEFT JOIN answers USING (key)"
        done, total = self._database.execute(query).fetchone()
        return done, total

    def page(self, cursor: int) -> Page:
        query = "SELECT n, task FROM tasks WHERE n > ? AND key NOT IN (SELECT key FROM answers) ORDER BY n LIMIT ?"
        tasks, size = list[Task](), 0
        for n, text in self._database.execute(query, [cursor, PAGE_TASKS]).fetchall():
            if tasks and size + len(text) > PAGE_CHARACTERS:
                break
            fields = json.loads(text)
            tasks.append(Task(**fields | {"decoding": Decoding(**fields["decoding"])}))
            cursor, size = n, size + len(text)
        return Page(tasks, cursor, size)

    def results(self) -> Iterator[tuple[dict[str, Any], Answer]]:
        query = "SELECT section, key, answer FROM sections LEFT JOIN answers USING (key) ORDER BY n"
        for note, key, answer in self._database.execute(query):
            yield json.loads(note), Answer(**json.loads(answer)) if answer else Answer(key, error="it was not answered")
