"""How large a model's weights are, from its files' headers: on disk, or on the hub before any download."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from leyden.checkpoint.config import Config
from leyden.checkpoint.files import parse_object
from leyden.checkpoint.gguf.model import Gguf
from leyden.checkpoint.safetensors import MAX_HEADER_BYTES, header_of, matrices_in, weight_files
from leyden.errors import CheckpointError
from leyden.hub.manifest import Entry, Manifest, read_from, speaking_to_the_hub


@dataclass(frozen=True)
class Sizes:
    weights: int  # every tensor in the files
    drafter: int = 0  # those of an embedded MTP
    a_token: int | None = None  # what decoding one token reads
    tensors: int = 0


def _sum(config: Config, tensors: Iterable[tuple[str, int, int]]) -> Sizes:
    """Each tensor has its name, its bytes and the number of matrices in it."""
    text = config.section("text_config") if config.get("text_config") else config
    experts = text.get("n_routed_experts") or text.get("num_experts") or text.get("num_local_experts")
    chosen = text.get("num_experts_per_tok")
    share = chosen / experts if isinstance(chosen, int) and isinstance(experts, int) and experts else 1
    sizes, count = Counter[str](), 0
    for name, size, matrices in tensors:
        sizes[name] += size
        count += matrices
    tied, drafter, read = not any("lm_head" in name for name in sizes), 0, 0.0
    for name, size in sizes.items():
        if name.startswith("mtp."):
            drafter += size
        elif not re.search(r"visual\.|vision_", name) and (tied or not re.search(r"embed(dings|_tokens)\.", name)):
            read += size * (share if ".experts." in name else 1)
    return Sizes(sum(sizes.values()), drafter, round(read), count)


def _extents(header: dict[str, object], where: object) -> Iterator[tuple[str, int, int]]:
    for name, entry in header.items():
        match entry:
            case {"data_offsets": [int(begin), int(end)], "shape": [*shape]} if all(
                type(size) is int for size in shape
            ):
                yield name, end - begin, matrices_in(name, shape)
            case _ if name != "__metadata__":
                raise CheckpointError(f"{where} is damaged: the header entry of tensor {name} is malformed.")


def on_disk(folder: Path, config: Config) -> Sizes:
    return _sum(config, (tensor for path in weight_files(folder) for tensor in _extents(header_of(path)[0], path)))


def of_a_gguf(model: Gguf) -> Sizes:
    return _sum(model.outline(), ((name, e.bytes, matrices_in(name, e.shape)) for name, e in model.extents()))


def on_the_hub(manifest: Manifest) -> tuple[Config, Sizes]:
    def read(path: str, start: int, stop: int | None = None) -> bytes:
        with speaking_to_the_hub(manifest.source):
            return b"".join(read_from(manifest.source, manifest.commit, path, start, stop))

    def tensors(entry: Entry) -> list[tuple[str, int, int]]:
        where, length = f"{entry.path} of {manifest.source}", int.from_bytes(read(entry.path, 0, 8), "little")
        if not 0 < length <= min(entry.bytes, MAX_HEADER_BYTES):
            raise CheckpointError(f"{where} is not a safetensors file.")
        return list(_extents(parse_object(read(entry.path, 8, 8 + length), f"The header of {where}"), where))

    where = Path(manifest.source.repository, "config.json")
    config = Config(parse_object(read("config.json", 0), str(where)), where)
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(tensors, [entry for entry in manifest.entries if entry.path.endswith(".safetensors")])
        return config, _sum(config, (tensor for file in found for tensor in file))
