"""The checkpoint's tokenizer, and the tokens that it names."""

import ctypes
import json
import re
import threading
from collections.abc import Iterable
from pathlib import Path

import tokenizers

from leyden.checkpoint.config import Config
from leyden.checkpoint.files import KeptFile
from leyden.checkpoint.gguf.discovery import gguf_file, read_header
from leyden.checkpoint.gguf.header import parse
from leyden.checkpoint.gguf.vocabulary import Vocabulary
from leyden.errors import CheckpointError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_TAG = re.compile(r"<[^<>\s]+>")
_SENTENCEPIECE_SPACE = "\u2581"


def _byte_alphabet() -> dict[int, int]:
    """Byte-level vocabularies spell unprintable bytes as the characters from U+0100 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    return {256 + n: byte for n, byte in enumerate(sorted(set(range(256)) - printable))}


_BYTE_ALPHABET = _byte_alphabet()


class TokenizerSource:
    """What a `Tokenizer` can be built from later, even if the model has been moved or deleted by then.

    It holds an open file, and none of the file's content.
    """

    def __init__(self, model: Path) -> None:
        gguf = gguf_file(model)
        self.is_gguf = gguf is not None
        if gguf is None:
            self._file = KeptFile(model / "tokenizer.json")
        else:
            tensor_starts = [extent.start for extent in read_header(gguf).tensors.values()]
            self._file = KeptFile(gguf, first_bytes=min(tensor_starts, default=None))
        self.path = self._file.path

    def tokenizer_json(self) -> str:
        if not self.is_gguf:
            return self._file.text()
        header = parse(self._file.content(), self._file.size, self.path)
        return json.dumps(Vocabulary(header).tokenizer_json(), ensure_ascii=False)


class Tokenizer:
    def __init__(self, source: TokenizerSource | Path) -> None:
        """A path is that of a model: a folder or a GGUF file."""
        if not isinstance(source, TokenizerSource):
            source = TokenizerSource(source)
        self._inner = _load(source)
        self._lock = threading.Lock()

        added = self._inner.get_added_tokens_decoder()
        self._added: dict[int, str] = {id: token.content for id, token in added.items()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.absorb_space_before = frozenset(token.content for token in added.values() if token.lstrip)

        # Tags such as <think> steer the model as special tokens do, but are not flagged as such.
        tags = {token.content: id for id, token in added.items() if not token.special and _TAG.fullmatch(token.content)}
        if tags:
            self._inner.add_special_tokens(list(tags))
        self.control_ids = {self._added[id]: id for id in self.special_ids} | tags

        decoder = self._inner.decoder.__getstate__().decode() if self._inner.decoder else ""
        self._byte_level = "ByteLevel" in decoder
        if not self._byte_level and _SENTENCEPIECE_SPACE not in decoder:
            raise CheckpointError(f"{source.path} is neither a byte-level nor a SentencePiece tokenizer.")
        self.marks_first_word = not self._byte_level  # with a space that is not part of the text
        _return_freed_memory()

    def encode(self, text: str, *, add_special_tokens: bool = False, literal: bool = False) -> list[int]:
        """With `literal`, the spelling of a control token is ordinary text."""
        with self._lock:  # the setting belongs to the tokenizer, and not to the call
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
        return token.replace(_SENTENCEPIECE_SPACE, " ").encode()


def _load(source: TokenizerSource) -> tokenizers.Tokenizer:
    """A tokenizer that never pads or truncates, whatever its file says."""
    text = source.tokenizer_json()
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain Exception
        verb = "does not hold" if source.is_gguf else "is not"
        raise CheckpointError(f"{source.path} {verb} a valid tokenizer: {str(error).splitlines()[0]}.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _return_freed_memory() -> None:
    """Parsing takes 1 kB for each token, which glibc would keep."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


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
