"""Which replica a conversation belongs to: the one that holds its state, and its stored responses."""

import hashlib
import json
import re
import secrets
import threading
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache

_SESSION_HEADERS = ("x-session-id", "session-id", "x-claude-code-session-id", "x-correlation-id")
_RESPONSE_ID = re.compile(rb'"id":\s*"(resp_[\w-]{1,100})"')
_REMEMBERED_RESPONSES = 100_000
_PROMPT_START = 4096  # characters or ids


class Affinity:
    def __init__(self, workers: list[str]) -> None:
        self._workers = workers
        self._answered: LRUCache[str, str] = LRUCache(_REMEMBERED_RESPONSES)  # the worker, by the response's id
        self._lock = threading.Lock()

    def ranked(self, headers: Mapping[str, str], body: bytes) -> list[str]:
        """Best first. By rendezvous hashing, so that a replica's loss moves only its own conversations."""
        fields = _fields(body)
        name = hashlib.sha256(json.dumps(_conversation_name(headers, fields)).encode()).digest()
        ranked = sorted(self._workers, key=lambda worker: hashlib.sha256(name + worker.encode()).digest())
        with self._lock:
            holder = self._answered.get(str(fields.get("previous_response_id")))
        return sorted(ranked, key=lambda worker: worker != holder)

    def note_response(self, worker: str, start: bytes) -> None:
        """Given the first bytes of an answer on /v1/responses."""
        if found := _RESPONSE_ID.search(start):
            with self._lock:
                self._answered[found[1].decode()] = worker


def _fields(body: bytes) -> dict[str, Any]:
    """The worker says what is wrong with a body."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _conversation_name(headers: Mapping[str, str], fields: dict[str, Any]) -> Any:
    """The name that its client gives it, or else its first message from the user, which later turns repeat."""
    for header in _SESSION_HEADERS:
        if headers.get(header):
            return headers[header]
    match fields:
        case {"prompt_cache_key": str(name)} | {"metadata": {"user_id": str(name)}}:
            return name
        case {"messages": list(messages)} | {"input": list(messages)}:
            asked = (message for message in messages if isinstance(message, dict) and message.get("role") == "user")
            return next(asked, {}).get("content")
        case {"input": str(prompt)} | {"prompt": str(prompt) | list(prompt)}:
            return prompt[:_PROMPT_START]
    return secrets.token_hex()
