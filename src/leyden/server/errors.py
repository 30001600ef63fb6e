"""An error in the shape of the protocol that was spoken."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from fastapi import Response

from leyden.errors import LeydenError, OverloadedError, RequestError
from leyden.server.transport import Json, json_response

RETRY_SECONDS = 5
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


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
        return cls(429, message, code="queue_full") if isinstance(error, OverloadedError) else cls(500, message)

    def for_openai(self) -> Json:
        kind = "rate_limit_error" if self.status == 429 else self._general_kind("server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_KINDS.get(self.status) or self._general_kind("api_error")
        return {"type": "error", "error": {"type": kind, "message": self.message, "code": self.code}}

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> Response:
        body = self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()
        return json_response(body, self.status, {"Retry-After": str(RETRY_SECONDS)} if self.status == 429 else headers)

    def _general_kind(self, ours: str) -> str:
        return "invalid_request_error" if self.status < 500 else ours
