"""GET /v1/models: one body that OpenAI's clients, Anthropic's and Codex can each read."""

from collections.abc import Sequence
from datetime import UTC, datetime

from leyden.server.served_model import ANY_MODEL, ServedModel
from leyden.server.transport import Json

# Codex puts this in place of its own system prompt.
_INSTRUCTIONS = """\
You are a coding agent that works in the user's terminal, inside their repository.
Carry each task through: read the code that matters, make the change, and run the tests that cover it.
Use the tools to look things up instead of guessing. Search with `rg`, and edit files with `apply_patch`.
Follow any AGENTS.md that applies, keep to the code's style, and leave unrelated changes alone.
Do not commit, or run destructive commands, unless you are asked to.
End with a short account of what you did and what you could not check.
"""


def card(served: ServedModel) -> Json:
    return {
        "id": served.name,
        "object": "model",
        "created": served.started,
        "owned_by": "leyden",
        "max_model_len": served.engine.info.max_model_len,
        "weights": served.engine.info.weights,
        "type": "model",
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(served.started, UTC).isoformat(),
    }


def _for_codex(served: ServedModel, name: str) -> Json:
    return {
        "slug": name,
        "display_name": name,
        "context_window": served.engine.info.max_model_len,
        "base_instructions": _INSTRUCTIONS,
        "shell_type": "default",
        "visibility": "list" if name == served.name else "hide",
        "supported_in_api": True,
        "priority": 0,
        "truncation_policy": {"mode": "tokens", "limit": 10_000},
        "input_modalities": ["text"],
        "support_verbosity": False,
        "supported_reasoning_levels": [],
        "experimental_supported_tools": [],
        "apply_patch_tool_type": "freeform",
    }


def listing(models: Sequence[ServedModel]) -> Json:
    catalog = [_for_codex(served, served.name) for served in models]
    if len(models) == 1 and models[0].name != ANY_MODEL:
        catalog.append(_for_codex(models[0], ANY_MODEL))
    first, last = (models[0].name, models[-1].name) if models else (None, None)
    pages = {"has_more": False, "first_id": first, "last_id": last}
    return {"object": "list", "data": [card(served) for served in models], "models": catalog} | pages
