"""Weights on the device: the publisher's bytes go up a piece at a time, and a kernel lays them out in tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from leyden.backends.gpu import tiles
from leyden.backends.gpu.devices.base import Bytes, Device, Launch, Pointer
from leyden.backends.gpu.layout import BAND, BITS, STEP, Packing, blocks_of
from leyden.checkpoint.blocks import BLOCKS
from leyden.checkpoint.formats import Weight
from leyden.errors import DeviceError

_PIECE_BYTES = 32 << 20
FORMATS = (*BITS, "FP8_ROWS")


@dataclass(frozen=True)
class Matrix:
    """One matrix, or several of one shape that lie one after another."""

    words: Pointer
    outputs: int
    inputs: int
    packing: Packing
    count: int = 1
    exact: bool = False

    @property
    def bands(self) -> int:
        return blocks_of(self.outputs, BAND)

    @property
    def steps(self) -> int:
        return blocks_of(self.inputs, STEP)

    @property
    def ragged(self) -> bool:
        return self.inputs % STEP != 0

    @property
    def input_type(self) -> str:
        """bfloat16 where there is a choice, since relu2 could overflow a float16."""
        if self.exact or self.packing.format == "F32":
            return "float32"
        return "float16" if self.packing.format == "F16" else "bfloat16"


@dataclass(frozen=True)
class Experts:
    ups: Matrix
    downs: Matrix
    gates: Matrix | None


def check_format(format: str) -> None:
    if format not in FORMATS:
        supported = "NVFP4, FP8, BF16, F16, F32, Q8_0 and Q4_0"
        raise DeviceError(f"the model has {format} weights, and a GPU runs only {supported}")


def _inputs(weight: Weight, format: str) -> int:
    row_bytes: int = weight.data.shape[1]
    if block := BLOCKS.get(format):
        return row_bytes // block.bytes * block.values
    return 8 * row_bytes // BITS[format]


class Matrices:
    """Each is loaded once, however many layers use it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # A weight is kept beside its matrix, so that its address cannot come to mean another.
        self._loaded: dict[object, tuple[Weight, Matrix]] = {}

    def one(self, weight: Weight, exact: bool = False) -> Matrix:
        scales = None if weight.block_scales is None else weight.block_scales.ctypes.data
        key = (weight.data.ctypes.data, weight.data.shape, weight.format, weight.scale, scales)
        if key not in self._loaded:
            self._loaded[key] = weight, self.several([weight])
        _, matrix = self._loaded[key]
        return replace(matrix, exact=True) if exact else matrix

    def several(self, weights: Sequence[Weight]) -> Matrix:
        first = weights[0]
        check_format(first.format)
        if other := next((weight for weight in weights if weight.format != first.format), None):
            mixture = f"{first.format} and {other.format}"
            raise DeviceError(f"one layer's experts mix {mixture}, which a GPU does not run")

        packing = Packing.of(first.format.removesuffix("_ROWS"), self._device.target.run)
        outputs, inputs = len(first.data), _inputs(first, packing.format)
        band_words = packing.band_words(blocks_of(inputs, STEP))
        bands = blocks_of(outputs, BAND)
        words = Pointer(self._device.allocate(4 * len(weights) * bands * band_words), "uint32")
        piece_bands = max(1, _PIECE_BYTES // (4 * band_words))
        for index, weight in enumerate(weights):
            for band in range(0, bands, piece_bands):
                piece = weight.rows(slice(band * BAND, (band + piece_bands) * BAND))
                self._pack(piece, words + (index * bands + band) * band_words, inputs, packing)
        return Matrix(words, outputs, inputs, packing, len(weights))

    def _pack(self, piece: Weight, words: Pointer, inputs: int, packing: Packing) -> None:
        codes, scales = self._staged(piece)
        codes_stride = piece.data.shape[1]
        scales_stride = codes_stride if piece.block_scales is None else piece.block_scales.shape[1]
        rows = len(piece.data)
        outputs = tiles.packed_outputs(self._device.target, blocks_of(rows, BAND))
        self._device.launch(
            Launch(
                "weights.pack",
                (blocks_of(inputs, STEP), blocks_of(rows, outputs)),
                (codes, codes_stride, scales, scales_stride, float(piece.scale), words, rows, inputs),
                {"PACKING": packing, "ROW_SCALES": piece.format == "FP8_ROWS", "OUTPUTS": outputs},
                warps=8,
            )
        )

    def _staged(self, piece: Weight) -> tuple[Pointer, Pointer]:
        """Its codes and its scales. GGUF's scales lie among the codes."""
        codes = self._uploaded(piece.data)
        return codes, codes if piece.block_scales is None else self._uploaded(piece.block_scales)

    def _uploaded(self, data: Bytes) -> Pointer:
        pointer = Pointer(self._device.allocate(data.size), "uint8")
        self._device.upload(pointer, data)
        return pointer
