import json
import os
import shutil

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from leyden.checkpoint.tokenizer import Tokenizer, TokenizerSource
from leyden.errors import CheckpointError
from tests.checkpoint import ggufs
from tests.toys import write_tokenizer

TEXT = "<|im_start|>Hello!<|im_end|>"


@pytest.fixture(scope="module", params=["hybrid", "smollm", "parrot"])
def tokenizer(request):
    return Tokenizer(request.getfixturevalue(request.param))


@given(st.text(st.characters(codec="utf-8", min_codepoint=32, max_codepoint=0x2FFFF) | st.sampled_from(" \n\t")))
def test_the_bytes_of_the_tokens_are_the_text(tokenizer, text):
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


def test_lightning_ids(parrot):
    tokenizer = Tokenizer(parrot)
    assert tokenizer.encode("Hello world, cached decoding.") == [22177, 4304, 1044, 57424, 59417, 1046]
    assert tokenizer.encode("<think><|im_end|>") == [12, 11]
    assert (11 in tokenizer.special_ids, 12 in tokenizer.special_ids) == (True, False)
    assert min(tokenizer.encode("<think><|im_end|>", literal=True)) >= 1000


def test_truncation_in_the_file_is_ignored(tmp_path):
    write_tokenizer(tmp_path)
    settings = json.loads((tmp_path / "tokenizer.json").read_text())
    settings["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    assert len(Tokenizer(tmp_path).encode("0123456789")) == 10


def test_sentencepiece_spaces_and_bytes(tmp_path):
    vocabulary = {"▁": 0, "a": 1, "▁a": 2, "<0xC3>": 3, "<0xA9>": 4}
    source = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    source.pre_tokenizer, source.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    source.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("a aé"))) == " a aé".encode()


@pytest.fixture(params=["tokenizer.json", "toy.gguf"])
def file(request, hybrid, tmp_path):
    """The file that holds the tokenizer, alone in a model's folder."""
    path = tmp_path / "model" / request.param
    path.parent.mkdir()
    if path.suffix == ".gguf":
        return ggufs.write(path, *ggufs.convert(hybrid))
    return shutil.copy(hybrid / path.name, path)


@pytest.mark.parametrize("change", ["moved", "deleted", "replaced", "touched"])
def test_a_source_gives_the_tokenizer_whatever_has_become_of_the_path(file, change):
    expected = Tokenizer(file.parent).encode(TEXT)
    source = TokenizerSource(file.parent)
    if change == "moved":
        file.parent.rename(file.parent.with_name("elsewhere"))
    elif change == "deleted":
        shutil.rmtree(file.parent)
    elif change == "replaced":
        file.unlink()
        file.write_text("another file")
    else:
        os.utime(file, (0, 0))
    assert Tokenizer(source).encode(TEXT) == Tokenizer(source).encode(TEXT) == expected


@pytest.mark.parametrize("cut", [False, True])
def test_a_source_refuses_a_file_that_was_overwritten_even_with_its_old_time(file, cut):
    source = TokenizerSource(file.parent)
    before, content = file.stat(), file.read_bytes()
    file.write_bytes(content[:100] if cut else content.replace(b"im_end", b"im_END"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(CheckpointError, match=f"{file.name} has been overwritten since the model was loaded"):
        Tokenizer(source)
