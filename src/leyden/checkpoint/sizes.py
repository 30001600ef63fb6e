"""How large a model's weights are, from its files' headers alone."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from leyden.checkpoint.config import Config
from leyden.checkpoint.gguf.model import Gguf
from leyden.checkpoint.safetensors import header_of, matrices_in, weight_files
from leyden.errors import CheckpointError

_VISION = re.compile(r"visual\.|vision_")
_EXPERTS = re.compile(r"\.layers\.([0-9]{1,4})\.\w+\.experts\.")
_EMBEDDINGS = re.compile(r"embed(dings|_tokens)\.")


@dataclass(frozen=True)
class Sizes:
    weights: int  # every tensor in the files
    drafter: int = 0  # those of an embedded MTP
    a_token: int | None = None  # what decoding one token reads
    tensors: int = 0
    experts: Sequence[int] = ()  # the routed ones of each block, up to the last block that has any


class TensorSize(NamedTuple):
    name: str
    bytes: int
    matrices: int  # more than one in a stack of experts


def of_tensors(config: Config, tensors: Iterable[TensorSize]) -> Sizes:
    bytes_by_name = Counter[str]()
    matrices = 0
    for tensor in tensors:
        bytes_by_name[tensor.name] += tensor.bytes
        matrices += tensor.matrices

    head_is_embeddings = not any("lm_head" in name for name in bytes_by_name)
    expert_share = _share_of_experts_chosen(config)
    drafter = 0
    experts = Counter[int]()
    read_per_token = 0.0
    for name, size in bytes_by_name.items():
        if name.startswith("mtp."):
            drafter += size
        elif _VISION.search(name):
            continue
        elif _EMBEDDINGS.search(name) and not head_is_embeddings:
            continue  # a token reads one row of them
        elif ".experts." in name:
            if block := _EXPERTS.search(name):
                experts[int(block[1])] += size
            read_per_token += size * expert_share
        else:
            read_per_token += size
    by_block = [experts[block] for block in range(max(experts, default=-1) + 1)]
    return Sizes(sum(bytes_by_name.values()), drafter, round(read_per_token), matrices, by_block)


def _share_of_experts_chosen(config: Config) -> float:
    text = config.section("text_config") if config.get("text_config") else config
    experts = text.get("n_routed_experts") or text.get("num_experts") or text.get("num_local_experts")
    chosen = text.get("num_experts_per_tok")
    if isinstance(chosen, int) and isinstance(experts, int) and experts:
        return chosen / experts
    return 1


def tensors_in(header: dict[str, object], where: object) -> Iterator[TensorSize]:
    """Those that a safetensors header lists. `where` names its file in an error."""
    for name, entry in header.items():
        match entry:
            case {"data_offsets": [int(begin), int(end)], "shape": [*shape]} if _all_integers(shape):
                yield TensorSize(name, end - begin, matrices_in(name, shape))
            case _ if name != "__metadata__":
                raise CheckpointError(f"{where} is damaged: the header entry of tensor {name} is malformed.")


def _all_integers(values: Iterable[object]) -> bool:
    return all(type(value) is int for value in values)


def on_disk(folder: Path, config: Config) -> Sizes:
    tensors: list[TensorSize] = []
    for path in weight_files(folder):
        header = header_of(path)[0]
        tensors += tensors_in(header, path)
    return of_tensors(config, tensors)


def of_a_gguf(model: Gguf) -> Sizes:
    tensors = [TensorSize(name, extent.bytes, matrices_in(name, extent.shape)) for name, extent in model.extents()]
    return of_tensors(model.outline(), tensors)
