"""The routes."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.types import ASGIApp

from leyden.errors import UnavailableError
from leyden.server.door.access import Access, caller_of
from leyden.server.door.intake import Intake
from leyden.server.errors import answer_errors
from leyden.server.fields import Fields, parse_body
from leyden.server.metrics import Exposition
from leyden.server.page import add_page
from leyden.server.protocols.completions.chat import ChatFields, chat
from leyden.server.protocols.completions.text import CompletionFields, complete
from leyden.server.protocols.messages.request import MessageFields
from leyden.server.protocols.messages.route import count_tokens, create_message
from leyden.server.protocols.models import card, listing
from leyden.server.protocols.responses.request import ResponseFields
from leyden.server.protocols.responses.route import respond
from leyden.server.protocols.status import status
from leyden.server.protocols.tokenize import DetokenizeFields, TokenizeFields, detokenize, tokenize
from leyden.server.roster import Roster
from leyden.server.served_model import ServedModel
from leyden.server.transport import Json, json_response

_POSTS: dict[str, tuple[type[Fields], Callable[[ServedModel, Any], Response]]] = {
    "/v1/completions": (CompletionFields, complete),
    "/v1/chat/completions": (ChatFields, chat),
    "/v1/responses": (ResponseFields, respond),
    "/v1/messages": (MessageFields, create_message),
    "/v1/messages/count_tokens": (MessageFields, count_tokens),
    "/tokenize": (TokenizeFields, tokenize),
    "/detokenize": (DetokenizeFields, detokenize),
}


def _add_post(app: FastAPI, roster: Roster, intake: Intake, path: str) -> None:
    shape, handle = _POSTS[path]

    async def post(request: Request) -> Response:
        def prepare(data: bytes) -> Response:
            fields = parse_body(data, shape, caller_of(request.scope))
            return handle(roster.get(fields.model), fields)

        return await intake.take(request, prepare)

    schema = {"$ref": f"#/components/schemas/{shape.__name__}"}
    body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
    app.add_api_route(path, post, methods=["POST"], name=handle.__name__, openapi_extra=body)


def create_app(roster: Roster, access: Access, intake: Intake) -> ASGIApp:
    app = FastAPI(title="Leyden", version=version("leyden"), openapi_url=None, redirect_slashes=False)
    answer_errors(app)
    add_page(app)
    for path in _POSTS:
        _add_post(app, roster, intake, path)

    @app.get("/health")
    async def health() -> Response:
        if trouble := roster.trouble:
            raise UnavailableError(trouble)
        return Response()

    @app.get("/version")
    async def release() -> Json:
        return {"version": app.version}

    @app.get("/v1/models")
    def models() -> Json:
        return listing(roster.all())

    @app.get("/v1/models/{name:path}")
    def model(name: str) -> Json:
        return card(roster.get(name))

    @app.get("/tokenizer_info")
    def tokenizer_info(model: str = "") -> Json:
        return roster.get(model).prompter.info()

    @app.get("/status")
    async def status_of_the_viewer(request: Request, cache_salt: str = "") -> Response:
        return json_response(await status(roster, caller_of(request.scope), cache_salt))

    @app.get("/metrics")
    async def metrics() -> Response:
        text = Exposition([served.metrics for served in roster.used()]).text()
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    @cache
    def description() -> Json:
        shapes = dict.fromkeys(shape for shape, _ in _POSTS.values())
        _, schemas = models_json_schema(
            [(s, "validation") for s in shapes], ref_template="#/components/schemas/{model}"
        )
        paths = app.openapi()
        return paths | {"components": {"schemas": paths["components"]["schemas"] | schemas["$defs"]}}

    @app.get("/openapi.json", include_in_schema=False)
    def openapi() -> Response:
        return json_response(description())

    return access.around(app)
