"""An error in the shape of the protocol that was spoken, and its line in the log."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import Self

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from leyden.errors import LeydenError, OverloadedError, RequestError, UnavailableError
from leyden.server.missing_routes import explanation
from leyden.server.transport import Json, json_response

RETRY_SECONDS = 5
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# The log gets nothing that a client could have filled with a key or a text: no other path, and no other message.
_LOGGED_PATH = re.compile(
    r"/v1/(chat/completions|completions|responses|messages(/count_tokens)?|models|embeddings)"
    r"|/(tokenize|detokenize|tokenizer_info|metrics|status|version|health)"
)
_LOGGED_PARAM = re.compile(r"[a-z_]+(\.\d+)?")
_LOGGED_MESSAGES = (401, 403, 408, 413, 429, 503)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fault:
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: LeydenError) -> Self:
        message = str(error).encode(errors="ignore").decode()  # a template's complaint may quote our marks
        if isinstance(error, RequestError):
            return cls(404 if error.code == "model_not_found" else 400, message, error.param, error.code)
        if isinstance(error, UnavailableError):
            return cls(503, message)
        return cls(429, message, code="queue_full") if isinstance(error, OverloadedError) else cls(500, message)

    def for_openai(self) -> Json:
        kind = "rate_limit_error" if self.status == 429 else self._general_kind("server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_KINDS.get(self.status) or self._general_kind("api_error")
        return {"type": "error", "error": {"type": kind, "message": self.message, "code": self.code}}

    def response(self, scope: Scope, headers: Mapping[str, str] | None = None) -> Response:
        """It logs the refusal too."""
        self._log(scope)
        body = self.for_anthropic() if scope["path"].startswith("/v1/messages") else self.for_openai()
        retry = {"Retry-After": str(RETRY_SECONDS)} if self.status in (429, 503) else {}
        return json_response(body, self.status, {**retry, **(headers or {})})

    def _log(self, scope: Scope) -> None:
        path = scope["path"] if _LOGGED_PATH.fullmatch(scope["path"]) else "another path"
        param = _LOGGED_PARAM.match(self.param or "")
        causes = [self.message.rstrip(".")] if self.status in _LOGGED_MESSAGES else [self.code, param and param[0]]
        caller = scope.get("caller")
        who = [scope["client"] and scope["client"][0], caller and caller.name and f"the key {caller.name}"]
        cause = ", ".join(filter(None, causes)) or HTTPStatus(self.status).phrase
        log.warning(
            "Refused a request to %s with %d (%s) from %s", path, self.status, cause, " with ".join(filter(None, who))
        )

    def _general_kind(self, ours: str) -> str:
        return "invalid_request_error" if self.status < 500 else ours


def answer_errors(app: FastAPI) -> None:
    @app.exception_handler(LeydenError)
    async def refused(request: Request, error: LeydenError) -> Response:
        return Fault.of(error).response(request.scope)

    @app.exception_handler(HTTPException)
    async def failed(request: Request, error: HTTPException) -> Response:
        no_route = error.status_code == 404 and "route" not in request.scope
        message = explanation(request.scope["path"]) if no_route else error.detail
        return Fault(error.status_code, message).response(request.scope, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def left(_: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)
