"""The checkpoint's tokenizer and the text of its chat template, on tokenizers 0.x or 1.x."""

import ctypes
import json
import re
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers

from leyden.checkpoint.config import Config
from leyden.checkpoint.files import read_text
from leyden.checkpoint.gguf.discovery import gguf_file, read_header
from leyden.checkpoint.gguf.vocabulary import Vocabulary
from leyden.errors import CheckpointError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_TAG = re.compile(r"<[^<>\s]+>")


def _byte_alphabet() -> dict[int, int]:
    """Byte-level vocabularies spell unprintable bytes as the characters from U+0100 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    return {256 + n: byte for n, byte in enumerate(sorted(set(range(256)) - printable))}


_BYTE_ALPHABET = _byte_alphabet()


class Tokenizer:
    def __init__(self, model: Path) -> None:
        path = (gguf := gguf_file(model)) or model / "tokenizer.json"
        text = (
            json.dumps(Vocabulary(read_header(gguf)).tokenizer_json(), ensure_ascii=False) if gguf else read_text(path)
        )
        library: Any = tokenizers  # its two major versions have different stubs
        try:
            source = library.Tokenizer.from_str(text)
            self._compiled = hasattr(source, "compile")
            self._inner = _prepared(source)
            added = self._inner.added_tokens if self._compiled else source.get_added_tokens_decoder()
            self._added: dict[int, str] = {id: token.content for id, token in added.items()}
            self.special_ids = frozenset(id for id, token in added.items() if token.special)
            # Tags such as <think> steer the model as special tokens do, but are not flagged as such.
            tags = [token for token in added.values() if not token.special and _TAG.fullmatch(token.content)]
            if tags:
                source.add_special_tokens([token.content for token in tags])
                self._inner = _prepared(source)
            decoder = source.decoder.__getstate__().decode() if source.decoder else ""
        except Exception as error:  # the library raises plain Exception
            fault = f"{path} {'does not hold' if gguf else 'is not'} a valid tokenizer"
            raise CheckpointError(f"{fault}: {str(error).splitlines()[0]}.") from None
        self.control_ids = {self._added[id]: id for id in self.special_ids}
        self.control_ids |= {token.content: self._inner.token_to_id(token.content) for token in tags}
        self.absorb_space_before = frozenset(token.content for token in added.values() if token.lstrip)
        self._byte_level = "ByteLevel" in decoder
        if not self._byte_level and "\u2581" not in decoder:
            raise CheckpointError(f"{path} is neither a byte-level nor a SentencePiece tokenizer.")
        self.marks_first_word = not self._byte_level  # with a space that is not part of the text
        self._lock = threading.Lock()
        del text
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc would keep the parser's 1 kB for each token
            trim(0)

    def encode(self, text: str, *, add_special_tokens: bool = False, literal: bool = False) -> list[int]:
        """With `literal`, the spelling of a control token is ordinary text."""
        if self._compiled:
            encoding = self._inner.encode(text, add_special_tokens=add_special_tokens, encode_special_tokens=literal)
        else:
            with self._lock:
                self._inner.encode_special_tokens = literal
                (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, ids: Iterable[int]) -> str:
        """With special tokens spelled out."""
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.marks_first_word else text

    def token_bytes(self, id: int) -> bytes:
        """Possibly part of a character. An id that only pads the model's vocabulary has none."""
        if id in self._added:
            return self._added[id].encode()
        token: str = self._inner.id_to_token(id) or ""
        if self._byte_level:
            return token.translate(_BYTE_ALPHABET).encode("latin-1", "replace")
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace("\u2581", " ").encode()


def _prepared(source: Any) -> Any:
    """A tokenizer that never pads or truncates, whatever its file says."""
    if hasattr(source, "compile"):
        source.padding = source.truncation = None
        return source.compile()
    source.no_padding()
    source.no_truncation()
    return source


def read_chat_template(model: Path) -> tuple[str, Path] | None:
    """The template and the file that it came from. A base model has none."""
    if gguf := gguf_file(model):
        config, key = read_header(gguf).metadata, "tokenizer.chat_template"
    elif (path := model / "chat_template.jinja").exists():
        return read_text(path), path
    else:
        config, key = Config.read(model / "tokenizer_config.json", optional=True), "chat_template"
    template = config.get(key)
    if template is None:
        return None
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template")
    if not isinstance(template, str):
        raise config.refuse(key, "which is not a template")
    return template, config.path


def read_named_tokens(model: Path) -> dict[str, str]:
    """The spellings that a template may use: bos_token, eos_token and so on."""
    if gguf := gguf_file(model):
        return Vocabulary(read_header(gguf)).named_tokens()
    named = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        config = Config.read(model / file, optional=True)
        for name in ("bos_token", "eos_token", "unk_token", "pad_token"):
            value = config.get(name)
            spelling = value.get("content") if isinstance(value, dict) else value
            if isinstance(spelling, str):
                named[name] = spelling
    return named
