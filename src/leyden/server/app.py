"""The routes."""

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from leyden.errors import LeydenError
from leyden.server.access import check_access
from leyden.server.chat_completions import ChatFields, chat
from leyden.server.completions import CompletionFields, complete
from leyden.server.fields import read_body
from leyden.server.responses import Json, error_body, error_response
from leyden.server.service import Service
from leyden.server.tokenize import TokenizeFields, tokenize


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(check_access)])

    @app.exception_handler(LeydenError)
    async def refused(_: Request, error: LeydenError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def failed(_: Request, error: HTTPException) -> Response:
        return JSONResponse(error_body(error.status_code, error.detail), error.status_code, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def left(_: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    @app.get("/health")
    async def health() -> Response:
        if service.engine.failure:
            raise HTTPException(503, service.engine.failure)
        return Response()

    @app.get("/v1/models")
    async def models() -> Json:
        card = {"id": service.name, "object": "model", "created": service.started, "owned_by": "leyden"}
        return {"object": "list", "data": [card | {"max_model_len": service.engine.info.max_model_len}]}

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(service, await read_body(request, CompletionFields))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await chat(service, await read_body(request, ChatFields))

    @app.post("/tokenize")
    async def tokens(request: Request) -> Response:
        return JSONResponse(await tokenize(service, await read_body(request, TokenizeFields)))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type="text/plain; version=0.0.4; charset=utf-8")

    return app
