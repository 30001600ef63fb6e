"""A request's items, with those that it only names fetched from the store."""

import json

from pydantic import TypeAdapter
from pydantic_core import to_json

from leyden.chat.conversation import MAX_MESSAGES
from leyden.errors import RequestError
from leyden.server.door.intake import MAX_BODY_BYTES
from leyden.server.protocols.responses.items import Item
from leyden.server.protocols.responses.request import ResponseFields
from leyden.server.protocols.responses.store import ResponseStore
from leyden.server.transport import Json

_ITEMS = TypeAdapter(list[Item])


class History:
    def __init__(self, store: ResponseStore, fields: ResponseFields) -> None:
        self._store = store
        self._scope = (fields.caller.digest, fields.cache_salt)
        self._keeps = fields.store
        self._fetched_bytes = 0
        self.items: list[tuple[str, Item]] = []  # each with its place in the request
        self.warnings: list[str] = []
        if fields.previous_response_id:
            self._add_previous(fields.previous_response_id)
        for number, item in enumerate(fields.input):
            self._add(item, f"input.{number}")
        if len(self.items) > MAX_MESSAGES:
            raise RequestError(f"The history has more than the limit of {MAX_MESSAGES:,} items.", "input")
        # Written now, and not on the event loop when the reply ends.
        self._as_json = [item.model_dump_json(exclude_unset=True).encode() for _, item in self.items if self._keeps]

    def keep_item(self, item: Json) -> None:
        if self._keeps:
            self._store.items.put(*self._scope, item["id"], to_json(item))

    def keep_response(self, id: str, output: list[Json]) -> None:
        if self._keeps:
            self._store.histories.put(*self._scope, id, b"[%b]" % b",".join([*self._as_json, *map(to_json, output)]))

    def _add_previous(self, id: str) -> None:
        stored = self._store.histories.get(*self._scope, id)
        if stored is None:
            raise RequestError(
                f"Previous response with id {id[:80]!r} not found: the server keeps only recent ones, in memory. "
                "Send the whole history as input.",
                "previous_response_id",
                "previous_response_not_found",
            )
        self.items += [("previous_response_id", item) for item in _ITEMS.validate_python(json.loads(stored))]

    def _add(self, item: Item, place: str) -> None:
        if not (item.is_reference or (item.is_empty_thinking and item.id)):
            self.items.append((place, item))
        elif not item.id:
            raise RequestError(f"{place}: an item_reference needs an id.", place)
        elif stored := self._store.items.get(*self._scope, item.id):
            self._fetched_bytes += len(stored)
            if self._fetched_bytes > MAX_BODY_BYTES:
                raise RequestError(f"The items that input names are over {MAX_BODY_BYTES >> 20} MiB in all.", "input")
            self.items.append((place, Item.model_validate_json(stored)))
        else:
            self.warnings.append(f"{place}: the item {item.id[:80]!r} is not stored here, and is left out.")
