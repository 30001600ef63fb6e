"""What a run keeps on disk, in SQLite: every answer by its task's key, and the tasks and sections of the latest run."""

import asyncio
import json
import sqlite3
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from leyden.client.reply import GOOD_ENDS
from leyden.errors import LeydenError
from leyden.extract.tasks import Answer, Decoding, Task, TaskPage

VERSION = 1
PAGE_TASKS = 64
PAGE_CHARACTERS = 400_000  # Temporal warns of a payload at 512 KB, and refuses one of 2 MB
_TABLES = """
CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, failed INTEGER, answer TEXT);
CREATE TABLE IF NOT EXISTS tasks (n INTEGER PRIMARY KEY, key TEXT UNIQUE, task TEXT);
CREATE TABLE IF NOT EXISTS sections (n INTEGER PRIMARY KEY, key TEXT, section TEXT);
CREATE TABLE IF NOT EXISTS weights (model TEXT PRIMARY KEY, traits TEXT);
CREATE TABLE IF NOT EXISTS name AS SELECT lower(hex(randomblob(8))) AS name;
"""
_FORGET_BAD_ENDS = f"""
DELETE FROM answers WHERE coalesce(json_extract(answer, '$.finish'), '') NOT IN ({", ".join("?" * len(GOOD_ENDS))})
"""


@contextmanager
def open_database(path: Path) -> Iterator["AnswerDatabase"]:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        connection = sqlite3.connect(path, timeout=30)
        try:
            if connection.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                raise LeydenError(f"{path} is from a newer Leyden.")
            connection.executescript(
                f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA user_version = {VERSION}; {_TABLES}"
            )
            yield AnswerDatabase(connection)
        finally:
            connection.close()
    except (sqlite3.Error, OSError) as error:
        culprit = getattr(error, "filename", None) or path
        raise LeydenError(f"{culprit} cannot be used: {getattr(error, 'strerror', error)}.") from None


class AnswerDatabase:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        # Random, and made with the file. Its workflow and its queue in Temporal are named after it.
        self.name: str = connection.execute("SELECT name FROM name").fetchone()[0]

    def answer(self, key: str) -> Answer | None:
        row = self._connection.execute("SELECT answer FROM answers WHERE key = ?", [key]).fetchone()
        return Answer(**json.loads(row[0])) if row else None

    def save(self, answers: Iterable[Answer]) -> None:
        rows = [(answer.key, answer.failure is not None, json.dumps(asdict(answer))) for answer in answers]
        with self._connection:
            self._connection.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", rows)

    async def replace_tasks(self, work: AsyncIterable[tuple[Task, object]]) -> None:
        """Each comes with a note of what it is for, as JSON holds it. What failed before will be tried again."""
        with self._connection as connection:
            for statement in ("DELETE FROM tasks", "DELETE FROM sections", "DELETE FROM answers WHERE failed"):
                connection.execute(statement)
            connection.execute(_FORGET_BAD_ENDS, GOOD_ENDS)
            async for task, note in work:
                connection.execute(
                    "INSERT OR IGNORE INTO tasks VALUES (NULL, ?, ?)", [task.key, json.dumps(asdict(task))]
                )
                connection.execute("INSERT INTO sections VALUES (NULL, ?, ?)", [task.key, json.dumps(note)])
                await asyncio.sleep(0)  # reading many documents takes a while, and a signal must get through

    def first_traits(self, model: str, traits: str) -> str:
        """Those with which a model of this name was first met. Version 1 noted none, and is taken to have had these."""
        with self._connection as connection:
            connection.execute("INSERT OR IGNORE INTO weights VALUES (?, ?)", [model, traits])
            return str(connection.execute("SELECT traits FROM weights WHERE model = ?", [model]).fetchone()[0])

    def forget_all(self) -> None:
        with self._connection as connection:
            connection.execute("DELETE FROM answers")
            connection.execute("DELETE FROM weights")

    def task_keys(self) -> Iterator[str]:
        return (key for (key,) in self._connection.execute("SELECT key FROM tasks ORDER BY n"))

    def counts(self) -> tuple[int, int]:
        """The tasks that have an answer, and all of them."""
        query = "SELECT count(answers.key), count(*) FROM tasks LEFT JOIN answers USING (key)"
        done, total = self._connection.execute(query).fetchone()
        return done, total

    def page(self, cursor: int) -> TaskPage:
        query = "SELECT n, task FROM tasks WHERE n > ? AND key NOT IN (SELECT key FROM answers) ORDER BY n LIMIT ?"
        tasks: list[Task] = []
        size = 0
        for n, text in self._connection.execute(query, [cursor, PAGE_TASKS]).fetchall():
            if tasks and size + len(text) > PAGE_CHARACTERS:
                break
            fields = json.loads(text)
            fields["decoding"] = Decoding(**fields["decoding"])
            tasks.append(Task(**fields))
            cursor = n
            size += len(text)
        return TaskPage(tasks, cursor, size)

    def results(self) -> Iterator[tuple[Any, Answer]]:
        """Each note that `replace_tasks` was given, in order, with its task's answer."""
        query = "SELECT section, key, answer FROM sections LEFT JOIN answers USING (key) ORDER BY n"
        for note, key, stored in self._connection.execute(query):
            answer = Answer(**json.loads(stored)) if stored else Answer(key, error="it was not answered")
            yield json.loads(note), answer
