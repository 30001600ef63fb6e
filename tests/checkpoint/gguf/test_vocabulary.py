"""A tokenizer built from a GGUF's tag gives the ids of the one that the GGUF was made from."""

import io
import json
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from leyden.checkpoint.tokenizer import Tokenizer
from tests.checkpoint import ggufs

PIECES = [
    "a", "the", "Word", "HTTPServer", "'s", "'LL", " ", "   ", "\n", "\r\n", "\t", "1", "20245", "½", "!", "./", "(",
    "é", "e\u0301", "\u0301", "\u0915\u093f", "中文", "🙂", "\u00a0", "<|im_end|>", "<think>", "[PAD]",
]  # fmt: skip
texts = st.lists(st.sampled_from(PIECES), max_size=20).map("".join)
PROSE = topics["types"]


def trained(kind):
    """On all pairs of the pieces, with no pre-tokenizer to speak of, so that a wrong split shows as a wrong merge."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.train_from_iterator([a + b for a in PIECES[:-3] for b in PIECES[:-3]], 900, 1, show_progress=False)
    model = json.loads(tokenizer.to_str())["model"]
    theirs = kind(vocab=model["vocab"], merges=list(map(tuple, model["merges"]))).backend_tokenizer
    theirs.add_special_tokens(["<|im_end|>"])
    theirs.add_tokens(["<think>"])
    return theirs.to_str()


def shortened(source):
    """The gguf package takes seconds to write a whole vocabulary."""
    model = source["model"]
    kept = model["vocab"] = {token: id for token, id in model["vocab"].items() if id < 12_000}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    model["merges"] = [[a, b] for a, b in pairs if a + b in kept and a in kept and b in kept]
    return source


@pytest.fixture(scope="module", params=["pixtral", "smollm", "qwen2", "qwen35", "gpt-2"])
def pair(request, tmp_path_factory):
    folder, tag = tmp_path_factory.mktemp("vocabulary"), request.param
    if real := {"pixtral": "parrot", "smollm": "smollm"}.get(tag):
        source = shortened(json.loads((request.getfixturevalue(real) / "tokenizer.json").read_text()))
    else:
        kind = {"qwen2": "Qwen2Tokenizer", "qwen35": "Qwen3_5Tokenizer", "gpt-2": "GPT2Tokenizer"}[tag]
        source = json.loads(trained(getattr(transformers, kind)))
    (folder / "tokenizer.json").write_text(json.dumps(source))
    path, metadata = tmp_path_factory.mktemp("gguf") / "m.gguf", ggufs.vocabulary(source, tag)
    return Tokenizer(ggufs.write(path, {"general.architecture": "llama"} | metadata, {})), Tokenizer(folder)


@given(texts, st.booleans())
def test_the_ids_are_those_of_the_tokenizer_json(pair, text, literal):
    ours, theirs = (tokenizer.encode(text, add_special_tokens=True, literal=literal) for tokenizer in pair)
    assert ours == theirs


def test_prose_and_control_tokens(pair):
    ours, theirs = (
        (t.encode(PROSE), t.control_ids, t.special_ids, list(map(t.token_bytes, range(1100)))) for t in pair
    )
    assert ours == theirs


def test_sentencepiece(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()), model_writer=(model := io.BytesIO()), model_type="bpe",
        vocab_size=700, byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
        minloglevel=2,
    )  # fmt: skip
    theirs, ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), range(700)
    metadata = {
        "model": "llama", "tokens": list(map(theirs.id_to_piece, ids)), "scores": list(map(theirs.get_score, ids)),
        "token_type": [2, 3, 3, *(6 if theirs.is_byte(id) else 1 for id in ids[3:])], "bos_token_id": 1,
    }  # fmt: skip
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    ours = Tokenizer(ggufs.write(tmp_path / "m.gguf", {"general.architecture": "llama"} | metadata, {}))
    text = PROSE[:3000] + " ".join(PIECES)
    assert ours.encode(text, add_special_tokens=True) == theirs.encode(text, add_bos=True)
    assert ours.decode(ours.encode(text)) == text
