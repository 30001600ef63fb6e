"""What llama.cpp's quantiser would need hours or a corpus for."""

import struct
import sys
from pathlib import Path

import gguf
import numpy as np

# Where a block keeps its half-precision factor.
_FACTOR_AT = {"IQ4_XS": 0, "Q3_K": 108}


def write_even_importances(model: Path, out: Path) -> None:
    """An importance matrix in which every input counts the same. Some types cannot be written without one."""
    matrices = [tensor for tensor in gguf.GGUFReader(model).tensors if len(tensor.shape) == 2]
    with out.open("wb") as file:
        file.write(struct.pack("<i", len(matrices)))
        for tensor in matrices:
            name, inputs = tensor.name.encode(), int(tensor.shape[0])
            file.write(struct.pack("<i", len(name)) + name + struct.pack("<ii", 1, inputs))
            file.write(np.ones(inputs, "<f4").tobytes())


def _random_blocks(rng: np.random.Generator, kind: gguf.GGMLQuantizationType, rows: int, columns: int) -> np.ndarray:
    """With outputs about as large as their inputs."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows, columns // values, size), np.uint8)
    factors = blocks[..., _FACTOR_AT[kind.name] :][..., :2]
    factors[:] = np.float16([1]).view(np.uint8)
    spread = gguf.dequantize(blocks[:8].reshape(-1, size), kind).std()
    factors[:] = np.float16([columns**-0.5 / spread]).view(np.uint8)
    return blocks.reshape(rows, -1)


def retype(model: Path, form: str, out: Path) -> None:
    """The same model, with random blocks of one type in place of every quantised matrix."""
    reader, kind, rng = gguf.GGUFReader(model), gguf.GGMLQuantizationType[form], np.random.default_rng(0)
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        if tensor.data.dtype == np.uint8:
            columns, rows = map(int, tensor.shape)
            writer.add_tensor(tensor.name, _random_blocks(rng, kind, rows, columns), raw_dtype=kind)
        else:
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    retype(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
