"""The page at /, for chatting and for the server's status. It is static, and calls the same API as any client."""

from importlib.resources import files
from pathlib import PurePosixPath

from fastapi import FastAPI, Request, Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in files(__package__).iterdir()
    if PurePosixPath(file.name).suffix in _TYPES
}
PAGE_PATHS = frozenset(_FILES)
# The page builds its elements from text, and never from HTML. This policy holds even if that should fail.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_page(app: FastAPI) -> None:
    def page(request: Request) -> Response:
        file = _FILES[request.scope["path"]]
        return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[PurePosixPath(file.name).suffix])

    for path in PAGE_PATHS:
        app.add_api_route(path, page, methods=["GET", "HEAD"], include_in_schema=False)
