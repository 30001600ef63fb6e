"""What a server says about itself, and how it counts tokens."""

import hashlib
import json
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from leyden.client.dialects import DIALECTS, Dialect
from leyden.client.http import Client, UnreachableError
from leyden.client.reply import CHAT, Json, count, dig
from leyden.errors import LeydenError

_OWNERS = {"leyden": "leyden", "vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp"}
_ABOUT_WEIGHTS = ("weights", "root", "parent", "digest", "revision")  # in a model's card


class Runtime(BaseModel, frozen=True):
    """None where the server does not say."""

    name: str
    model: str
    version: str | None = None
    context: int | None = None
    quantization: str | None = None
    template_sha256: str | None = None
    weights_digest: str | None = None
    weights_hint: str | None = None  # a hash of all else that it reveals of them, such as their path and size

    @property
    def dialect(self) -> Dialect:
        return DIALECTS.get(self.name, DIALECTS["unknown"])

    @property
    def weights_traits(self) -> str:
        """Equal for the same model, as far as the server lets that be seen."""
        return json.dumps([self.quantization, self.weights_digest, self.weights_hint, self.template_sha256])

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name


def _entries(value: Any) -> list[Json]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


async def model_cards(client: Client) -> list[Json]:
    status, text = await client.fetch("/v1/models")
    if status in (401, 403):
        advice = "The key was refused" if client.target.key else "It needs a key; give a key file"
        raise LeydenError(f"{client.target.url} answered {status}. {advice}.")
    if status >= 500 and status != 501:
        raise UnreachableError(f"{client.target.url} is not ready: it answered {status}.")
    try:
        return [card for card in _entries(dig(json.loads(text), "data")) if isinstance(card.get("id"), str)]
    except (ValueError, RecursionError):
        return []


async def identify(client: Client) -> Runtime:
    """It also settles the client's model. Ollama and LM Studio know a context only once the model is loaded."""
    cards = await model_cards(client)
    if client.target.model is None:
        if len({str(card.get("root") or card["id"]) for card in cards}) > 1:
            names = ", ".join(card["id"] for card in cards[:12])
            raise LeydenError(f"{client.target.url} serves several models, so name one: {names}.")
        client.target = replace(client.target, model=cards[0]["id"] if cards else "default")
    model = str(client.target.model)
    card = next((card for card in cards if card["id"] == model), cards[0] if len(cards) == 1 else {})
    name, found = await _recognise(client, model, card, several=len(cards) > 1)
    template = found.pop("template", None)
    revealed = [card.get(key) for key in _ABOUT_WEIGHTS] + [dig(card, "meta", key) for key in ("n_params", "size")]
    revealed += found.pop("revealed", [])
    if any(revealed):
        found["weights_hint"] = hashlib.sha256(json.dumps(revealed).encode()).hexdigest()[:16]
    return Runtime(
        name=name,
        model=model,
        context=count(found.pop("context", None), card.get("max_model_len")) or None,
        template_sha256=hashlib.sha256(str(template).encode(errors="replace")).hexdigest() if template else None,
        **{key: str(value)[:200] for key, value in found.items() if value},
    )


async def _recognise(client: Client, model: str, card: Json, several: bool) -> tuple[str, Json]:
    """The runtime's name, and what its own routes say."""
    name = _OWNERS.get(str(card.get("owned_by")), "unknown")
    match name:
        case "leyden" | "vllm":
            template = dig(
                await client.ask(f"/tokenizer_info?model={quote(model)}" if several else "/tokenizer_info"),
                "chat_template",
            )
            return name, {"version": dig(await client.ask("/version"), "version"), "template": template}
        case "sglang":
            info = await client.ask("/server_info") or await client.ask("/get_server_info")
            revealed = [dig(info, key) for key in ("model_path", "revision", "weight_version")]
            return name, {
                "version": dig(info, "version"),
                "quantization": dig(info, "quantization"),
                "revealed": revealed,
            }
        case "llama.cpp":
            props = await client.ask("/props")
            return name, {
                "version": dig(props, "build_info"),
                "context": dig(props, "default_generation_settings", "n_ctx"),
                "quantization": dig(props, "model_ftype"),
                "template": dig(props, "chat_template"),
                "revealed": [dig(props, "model_path")],
            }
    if found := await _ask_ollama(client, model):
        return "ollama", found
    if found := await _ask_lmstudio(client, model):
        return "lmstudio", found
    return "unknown", {}


async def _ask_ollama(client: Client, model: str) -> Json | None:
    version = dig(await client.ask("/api/version"), "version")
    if not version:
        return None
    running = _entries(dig(await client.ask("/api/ps"), "models"))
    loaded = next((entry for entry in running if entry.get("name") in (model, f"{model}:latest")), {})
    shown = await client.ask("/api/show", {"model": model})
    return {
        "version": version,
        "context": loaded.get("context_length"),
        "weights_digest": loaded.get("digest"),
        "quantization": dig(shown, "details", "quantization_level"),
        "template": dig(shown, "template"),
    }


async def _ask_lmstudio(client: Client, model: str) -> Json | None:
    listed = _entries(dig(await client.ask("/api/v1/models"), "models"))
    entries = [entry for entry in listed if "loaded_instances" in entry]
    if not entries:
        return None
    for entry in entries:
        for instance in _entries(entry["loaded_instances"]):
            if instance.get("id") == model:
                context = dig(instance, "config", "context_length")
                revealed = [entry.get("size_bytes"), entry.get("selected_variant")]
                return {"context": context, "quantization": dig(entry, "quantization", "name"), "revealed": revealed}
    return {"context": None, "quantization": None}


async def count_text(client: Client, text: str) -> int | None:
    body = {"model": client.target.model, "prompt": text, "content": text, "add_special_tokens": False}
    tokens = dig(await client.ask("/tokenize", body), "tokens")
    return len(tokens) if isinstance(tokens, list) and tokens else None


async def count_prompt(client: Client, runtime: Runtime, body: Json) -> int | None:
    """A chat request's prompt, by the route that only counts."""
    body = client.full_body(body)
    if runtime.name == "llama.cpp":
        return count(dig(await client.ask(f"{CHAT}/input_tokens", body), "input_tokens"))
    wanted: Json = {name: body[name] for name in ("model", "messages", "tools", "chat_template_kwargs") if name in body}
    return count(dig(await client.ask("/tokenize", wanted), "count")) or None


async def counters(client: Client) -> dict[str, float]:
    """The server's Prometheus counters, each summed over its labels."""
    totals: dict[str, float] = {}
    try:
        status, text = await client.fetch("/metrics")
        for family in text_string_to_metric_families(text if status == 200 else ""):
            for sample in family.samples:
                if sample.name.endswith("_total") and ":" in sample.name and abs(sample.value) < 1e18:
                    totals[sample.name] = totals.get(sample.name, 0) + sample.value
    except (UnreachableError, ValueError, IndexError):
        return {}
    return totals
