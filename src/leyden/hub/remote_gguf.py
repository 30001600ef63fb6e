"""A GGUF on the hub, from its headers alone, so that it can be judged before it is downloaded."""

from pathlib import Path

from leyden.checkpoint.gguf.discovery import is_predictor
from leyden.checkpoint.gguf.header import CutShortError, Header, parse
from leyden.checkpoint.gguf.model import Gguf
from leyden.hub.manifest import Entry, Manifest, read_from, speaking_to_the_hub

_FIRST_BYTES = 1 << 20
_MOST_BYTES = 1 << 27


def _header(manifest: Manifest, entry: Entry) -> Header:
    """Nothing gives a header's length, so twice as much is read until it is whole."""
    start = b""
    wanted = _FIRST_BYTES
    while True:
        with speaking_to_the_hub(manifest.source):
            stop = min(wanted, entry.bytes)
            start += b"".join(read_from(manifest.source, manifest.commit, entry.path, len(start), stop))
        try:
            return parse(start, entry.bytes, Path(manifest.source.repository, entry.path))
        except CutShortError:
            if wanted >= min(entry.bytes, _MOST_BYTES):
                raise
            wanted *= 2


def on_the_hub(manifest: Manifest) -> Gguf:
    model = Gguf([_header(manifest, entry) for entry in manifest.gguf_parts])
    for entry in manifest.entries:
        if is_predictor(entry.path) and model.wants_predictor:
            model.offer_predictor(_header(manifest, entry))
    return model
