"""The text of a checkpoint's chat templates. Most have one; some have several, by name."""

from pathlib import Path
from typing import NamedTuple

from leyden.checkpoint.config import Config
from leyden.checkpoint.files import read_text
from leyden.checkpoint.gguf.discovery import gguf_file, read_header

DEFAULT, TOOL_USE = "default", "tool_use"
NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
_GGUF_KEY = "tokenizer.chat_template"


class TemplateSource(NamedTuple):
    text: str
    origin: str  # such as the file that it came from


def read_chat_templates(model: Path) -> dict[str, TemplateSource]:
    """A base model has none."""
    if gguf := gguf_file(model):
        return _in_a_gguf(read_header(gguf).metadata)
    files = {path.stem: path for path in sorted((model / NAMED_TEMPLATES_FOLDER).glob("*.jinja"))}
    named = {name: TemplateSource(read_text(path), str(path)) for name, path in files.items()}
    if (path := model / "chat_template.jinja").exists():
        return named | {DEFAULT: TemplateSource(read_text(path), str(path))}
    return _in_a_config(Config.read(model / "tokenizer_config.json", optional=True), "chat_template") | named


def _in_a_gguf(metadata: Config) -> dict[str, TemplateSource]:
    names = metadata.get("tokenizer.chat_templates", [])
    templates = _in_a_config(metadata, _GGUF_KEY)
    for name in dict.fromkeys([TOOL_USE, *map(str, names if isinstance(names, list) else ())]):
        if isinstance(text := metadata.get(f"{_GGUF_KEY}.{name}"), str):
            templates[name] = TemplateSource(text, str(metadata.path))
    return templates


def _in_a_config(config: Config, key: str) -> dict[str, TemplateSource]:
    given = config.get(key, {})
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        texts = {str(entry.get("name")): entry.get("template") for entry in given}
    else:
        texts = given if isinstance(given, dict) else {DEFAULT: given}
    if not all(isinstance(text, str) for text in texts.values()):
        raise config.refuse(key, "which is not a template")
    return {name: TemplateSource(str(text), str(config.path)) for name, text in texts.items()}
