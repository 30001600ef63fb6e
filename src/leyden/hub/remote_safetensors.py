"""The config and the sizes of a safetensors model on the hub, from its files' headers, before any download."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

from leyden.checkpoint.config import Config
from leyden.checkpoint.files import parse_object
from leyden.checkpoint.safetensors import MAX_HEADER_BYTES
from leyden.checkpoint.sizes import Sizes, TensorSize, of_tensors, tensors_in
from leyden.errors import CheckpointError
from leyden.hub.manifest import Entry, Manifest, read_from, speaking_to_the_hub

_LENGTH_BYTES = 8  # a safetensors file starts with the length of its header


def config_and_sizes(manifest: Manifest) -> tuple[Config, Sizes]:
    where = Path(manifest.source.repository, "config.json")
    config = Config(parse_object(_read(manifest, "config.json", 0), str(where)), where)
    files = [entry for entry in manifest.entries if entry.path.endswith(".safetensors")]
    with ThreadPoolExecutor(8) as pool:
        tensors_by_file = pool.map(partial(_tensors, manifest), files)
        return config, of_tensors(config, chain.from_iterable(tensors_by_file))


def _tensors(manifest: Manifest, file: Entry) -> list[TensorSize]:
    where = f"{file.path} of {manifest.source}"
    length = int.from_bytes(_read(manifest, file.path, 0, _LENGTH_BYTES), "little")
    if not 0 < length <= min(file.bytes, MAX_HEADER_BYTES):
        raise CheckpointError(f"{where} is not a safetensors file.")
    header = _read(manifest, file.path, _LENGTH_BYTES, _LENGTH_BYTES + length)
    return list(tensors_in(parse_object(header, f"The header of {where}"), where))


def _read(manifest: Manifest, path: str, start: int, stop: int | None = None) -> bytes:
    with speaking_to_the_hub(manifest.source):
        return b"".join(read_from(manifest.source, manifest.commit, path, start, stop))
