"""Which models a server has."""

import json
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from leyden.errors import LeydenError


def served_models(url: str, key: str | None) -> dict[str, int | None] | None:
    """Each with its context, or None if no server answers. No redirect is followed, so the key goes nowhere else."""
    try:
        parts = urlsplit(url)
        kind = {"http": HTTPConnection, "https": HTTPSConnection}[parts.scheme]
        connection = kind(parts.hostname or "\0", parts.port, timeout=60)
    except (KeyError, ValueError, HTTPException):
        raise LeydenError(f"--url {url} is not of the form http://host:port.") from None
    try:
        with closing(connection):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            connection.request("GET", parts.path + "/v1/models", headers=headers)
            response = connection.getresponse()
            if response.status == 401:
                raise LeydenError(f"{url} wants {'another' if key else 'a'} key; name its file with --api-key-file.")
            models = {}
            for card in json.loads(response.read(1 << 24))["data"]:
                context = card.get("max_model_len") or card.get("meta", {}).get("n_ctx")  # vLLM's, or llama.cpp's
                models[str(card["id"])] = int(context) if context else None
            return models
    except OSError:
        return None
    except (HTTPException, ValueError, LookupError, TypeError, AttributeError):
        raise LeydenError(f"{url} does not answer as a model server does.") from None
