"""A GGUF's tokenizer, as the tokenizer.json that it was made from."""

import re
from typing import Any, NamedTuple

from leyden.checkpoint.gguf.header import Header, Strings
from leyden.checkpoint.gguf.ollama_dialect import LLAMA_3_TOKENS, pre_tokenizer_of

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_PADDING = re.compile(r"\[PAD\d+\]")
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A GGUF keeps one end token of a checkpoint's several, so llama.cpp knows the others by their spelling.
_ENDING_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ENDINGS = {
    "</s>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>",
    "<end_of_turn>", "<end_of_utterance>", "<eos>", "<EOT>", "[EOT]", "[EOS]",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<|fim_pad|>", "<|fim_repo|>", "<|repo_name|>", "<|file_sep|>", "<fim_pad>", "<reponame>",
}  # fmt: skip


def _byte_level(regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": regex}


def _split(*patterns: str) -> list[dict[str, Any]]:
    pattern = "|".join([*patterns, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])
    return [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
        _byte_level(False),
    ]


class _Family(NamedTuple):
    """What a GGUF leaves out, and stands for with a tag."""

    pre_tokenizers: list[dict[str, Any]]
    nfc: bool = False
    ignore_merges: bool = False
    bos: bool = False  # where the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or the sign before a word
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_TEKKEN = _split(f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*")
_LLAMA = _split(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS)
_QWEN2 = _split(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS)
_QWEN3_5 = _split(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_FAMILIES = {
    **dict.fromkeys(("tekken", "pixtral"), _Family(_TEKKEN, ignore_merges=True, bos=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Family(_LLAMA, ignore_merges=True, bos=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Family(_QWEN2, nfc=True)),
    "qwen35": _Family(_QWEN3_5, nfc=True),
    "smollm": _Family([{"type": "Digits", "individual_digits": True}, _byte_level(True)]),
    "gpt-2": _Family([_byte_level(True)]),
}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._metadata = header.metadata
        self._tokens = self._strings("tokenizer.ggml.tokens")
        self._types = [
            _UNUSED if kind == _USER_DEFINED and _PADDING.fullmatch(self._tokens[id]) else kind  # as Ollama marks it
            for id, kind in enumerate(self._for_each_token("tokenizer.ggml.token_type", _NORMAL))
        ]

    def _strings(self, key: str) -> Strings:
        if not isinstance(strings := self._metadata.get(key), Strings):
            raise self._metadata.refuse(key, "which is not a list of strings")
        return strings

    def _for_each_token(self, key: str, default: float) -> list[float]:
        numbers = self._metadata.get(key) or [default] * len(self._tokens)
        if not isinstance(numbers, list) or len(numbers) != len(self._tokens):
            raise self._metadata.refuse(key, "which is not a number for each token")
        return numbers

    def _id(self, role: str) -> int | None:
        id = self._metadata.get(f"tokenizer.ggml.{role}_token_id")
        return id if type(id) is int and 0 <= id < len(self._tokens) else None

    def _added(self) -> dict[int, str]:
        kinds = (_UNKNOWN, _CONTROL, _USER_DEFINED)
        return {id: self._tokens[id] for id, kind in enumerate(self._types) if kind in kinds and self._tokens[id]}

    def named_tokens(self) -> dict[str, str]:
        return {name: self._tokens[id] for name, role in _NAMED.items() if (id := self._id(role)) is not None}

    def stop_ids(self) -> frozenset[int]:
        named = (id for id in map(self._id, _ENDING_KEYS) if id is not None)
        listed = (id for id in self._metadata.token_ids("tokenizer.ggml.eos_token_ids") if 0 <= id < len(self._tokens))
        return frozenset([*named, *listed, *(id for id, token in self._added().items() if token in _ENDINGS)])

    def _family(self) -> _Family | None:
        tag = str(self._metadata.get("tokenizer.ggml.pre", "default"))
        if tag != "default":
            return _FAMILIES.get(tag)
        if all(id < len(self._tokens) and self._tokens[id] == token for id, token in LLAMA_3_TOKENS.items()):
            return _FAMILIES["llama-bpe"]
        usual = pre_tokenizer_of(str(self._metadata.get("general.architecture")))
        return _FAMILIES[usual]._replace(bos=False) if usual else None

    def require_readable(self) -> _Family | None:
        """None for SentencePiece."""
        metadata = self._metadata
        kind = metadata.get("tokenizer.ggml.model")
        if kind == "llama":
            return None
        if kind != "gpt2":
            raise metadata.refuse("tokenizer.ggml.model", "a kind of tokenizer that Leyden does not read")
        if not (family := self._family()):
            known = ", ".join(_FAMILIES)
            raise metadata.refuse("tokenizer.ggml.pre", f"a pre-tokenizer that Leyden does not know ({known})")
        return family

    def tokenizer_json(self) -> dict[str, Any]:
        family = self.require_readable()
        ids = {token: id for id, token in enumerate(self._tokens) if self._types[id] != _UNUSED}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {
            "version": "1.0",
            "added_tokens": [
                {"id": id, "content": token, "special": self._types[id] != _USER_DEFINED} | flags
                for id, token in self._added().items()
            ],
            "post_processor": self._template(bos=family.bos if family else True),
        } | (self._byte_pairs(ids, family) if family else self._sentence_pieces(ids))

    def _template(self, bos: bool) -> dict[str, Any] | None:
        """The special tokens that go around a text. `bos` holds where the file does not say."""
        ends = {}
        for role, default in (("bos", bos), ("eos", False)):
            id = self._id(role)
            if self._metadata.flag(f"tokenizer.ggml.add_{role}_token", default) and id is not None:
                ends[role] = id
        if not ends:
            return None
        pieces = [{"SpecialToken": {"id": role, "type_id": 0}} for role in ends]
        pieces.insert(1 if "bos" in ends else 0, {"Sequence": {"id": "A", "type_id": 0}})
        return {
            "type": "TemplateProcessing",
            "single": pieces,
            "pair": [*pieces, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {
                role: {"id": role, "ids": [id], "tokens": [self._tokens[id]]} for role, id in ends.items()
            },
        }

    def _byte_pairs(self, ids: dict[str, int], family: _Family) -> dict[str, Any]:
        merges = list(self._strings("tokenizer.ggml.merges")) if self._metadata.get("tokenizer.ggml.merges") else []
        return {
            "normalizer": {"type": "NFC"} if family.nfc else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": family.pre_tokenizers},
            "decoder": _byte_level(True),
            "model": {"type": "BPE", "ignore_merges": family.ignore_merges, "vocab": ids, "merges": merges},
        }

    def _sentence_pieces(self, ids: dict[str, int]) -> dict[str, Any]:
        """SentencePiece joins the neighbours that make the piece with the best score, which is an order of merges."""
        scores = self._for_each_token("tokenizer.ggml.scores", 0)
        pieces = [piece for piece, id in ids.items() if self._types[id] == _NORMAL]
        pieces.sort(key=lambda piece: -scores[ids[piece]])
        merges = []
        for piece in pieces:
            for cut in range(1, len(piece)):
                left, right = piece[:cut], piece[cut:]
                if left in ids and right in ids:
                    merges.append([left, right])
        steps: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}]
        if self._metadata.flag("tokenizer.ggml.add_space_prefix", True):
            steps.insert(0, {"type": "Prepend", "prepend": "\u2581"})
        return {
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "decoder": {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
            "model": {"type": "BPE", "byte_fallback": True, "vocab": ids, "merges": merges},
        }
