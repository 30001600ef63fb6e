"""GGUF's block formats, decoded in NumPy. Each function takes bytes as [blocks, bytes in a block]."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from leyden.checkpoint import codebooks

Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]

# The 4-bit floats are doubled and their scales halved, so that there is no negative zero and no scale is infinite.
_DOUBLED_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)
_HALVED_E8M0 = (2.0 ** (np.arange(256) - 128)).astype(np.float32)


def e4m3_sizes() -> Floats:
    """By the seven bits after the sign."""
    codes = np.arange(128)
    exponent, mantissa = codes >> 3, codes & 7
    return np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10)).astype(np.float32)


_HALVED_E4M3 = np.tile(e4m3_sizes() / 2, 2)
_HALVED_E4M3[0x7F] = 0  # NaN's code


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].view(np.float16).astype(np.float32)


def _nibbles(packed: Bytes, run: int) -> Bytes:
    """Of each run of bytes, the low halves and then the high halves."""
    runs = packed.reshape(len(packed), packed.shape[1] // run, run)
    return np.concatenate([runs & 15, runs >> 4], axis=2, dtype=np.uint8).reshape(len(packed), 2 * packed.shape[1])


def _fields(packed: Bytes, bits: int) -> Bytes:
    """Of each run of 32 bytes, the lowest field of that many bits, then the next, and so on."""
    runs = packed.reshape(len(packed), packed.shape[1] // 32, 1, 32)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Bytes = (runs >> shifts) & np.uint8(2**bits - 1)
    return fields.reshape(len(packed), 256)


def _six_bit_scales(low: Bytes, high: Bytes) -> Floats:
    """From their lower four bits and their upper two. They are stored plus 32."""
    return (low & 15 | (high & 3) << 4) - np.float32(32)


def _pairs_of_bits(packed: Bytes) -> Bytes:
    """With one more axis, for the four pairs of each byte from the lowest on."""
    pairs: Bytes = packed[..., None] >> np.arange(0, 8, 2, dtype=np.uint8) & np.uint8(3)
    return pairs


def _five_bits(packed: Bytes) -> Floats:
    fifth = np.unpackbits(packed[:, :4], axis=1, bitorder="little")
    return (_nibbles(packed[:, 4:], 16) | fifth << 4).astype(np.float32)


def _q4_0(blocks: Bytes) -> Floats:
    return _half(blocks, 0) * (_nibbles(blocks[:, 2:], 16) - np.float32(8))


def _q4_1(blocks: Bytes) -> Floats:
    return _half(blocks, 0) * _nibbles(blocks[:, 4:], 16) + _half(blocks, 2)


def _q5_0(blocks: Bytes) -> Floats:
    return _half(blocks, 0) * (_five_bits(blocks[:, 2:]) - np.float32(16))


def _q5_1(blocks: Bytes) -> Floats:
    return _half(blocks, 0) * _five_bits(blocks[:, 4:]) + _half(blocks, 2)


def _q8_0(blocks: Bytes) -> Floats:
    return _half(blocks, 0) * blocks[:, 2:].view(np.int8)


def _q2_k(blocks: Bytes) -> Floats:
    scales = _half(blocks, 80) * (blocks[:, :16] & 15)
    minimums = _half(blocks, 82) * (blocks[:, :16] >> 4)
    codes = _fields(blocks[:, 16:80], 2).reshape(-1, 16, 16)
    return np.subtract(scales[..., None] * codes, minimums[..., None], dtype=np.float32)


def _q3_k(blocks: Bytes) -> Floats:
    codes = (_fields(blocks[:, 32:96], 2) | _fields(blocks[:, :32], 1) << 2) - np.float32(4)
    high = _pairs_of_bits(blocks[:, 104:108]).swapaxes(1, 2).reshape(-1, 16)
    scales = _half(blocks, 108) * _six_bit_scales(_nibbles(blocks[:, 96:104], 8), high)
    values: Floats = scales[..., None] * codes.reshape(-1, 16, 16)
    return values


def _with_minimums(blocks: Bytes, codes: Bytes) -> Floats:
    """Eight runs of 32 values. The runs' 6-bit scales and minimums share 12 bytes, after a multiplier for each kind."""
    early = blocks[:, 4:12].reshape(-1, 2, 4)
    late = _nibbles(blocks[:, 12:16], 4).reshape(-1, 2, 4) | early >> 6 << 4
    both = np.concatenate([early & 63, late], axis=2)
    scales, minimums = _half(blocks, 0) * both[:, 0], _half(blocks, 2) * both[:, 1]
    return np.subtract(scales[..., None] * codes.reshape(-1, 8, 32), minimums[..., None], dtype=np.float32)


def _q4_k(blocks: Bytes) -> Floats:
    return _with_minimums(blocks, _nibbles(blocks[:, 16:], 32))


def _q5_k(blocks: Bytes) -> Floats:
    return _with_minimums(blocks, _nibbles(blocks[:, 48:], 32) | _fields(blocks[:, 16:48], 1) << np.uint8(4))


def _q6_k(blocks: Bytes) -> Floats:
    codes = (_nibbles(blocks[:, :128], 64) | _fields(blocks[:, 128:192], 2) << 4) - np.float32(32)
    scales = _half(blocks, 208) * blocks[:, 192:208].view(np.int8)
    return scales[..., None] * codes.reshape(-1, 16, 16)


def _iq4_nl(blocks: Bytes) -> Floats:
    return _half(blocks, 0) * codebooks.IQ4.take(_nibbles(blocks[:, 2:], 16))


def _iq4_xs(blocks: Bytes) -> Floats:
    high = _pairs_of_bits(blocks[:, 2:4]).reshape(-1, 8)
    scales = _half(blocks, 0) * _six_bit_scales(_nibbles(blocks[:, 4:8], 1), high)
    levels = codebooks.IQ4.take(_nibbles(blocks[:, 8:], 16)).reshape(-1, 8, 32)
    values: Floats = scales[..., None] * levels
    return values


def _signed(scales: Floats, sizes: Floats, negative: Bytes) -> Floats:
    """Eight runs of 32 values, each run with a scale, and each value with a bit of `negative`."""
    signs = np.float32(1) - 2 * np.unpackbits(negative, axis=1, bitorder="little")
    values: Floats = scales[..., None] * sizes.reshape(-1, 8, 32) * signs.reshape(-1, 8, 32)
    return values


def _iq3_s(blocks: Bytes) -> Floats:
    ninth = np.unpackbits(blocks[:, 66:74], axis=1, bitorder="little").astype(np.intp)
    scales = _half(blocks, 0) * (2 * _nibbles(blocks[:, 106:], 1) + np.float32(1))
    return _signed(scales, codebooks.IQ3_S[blocks[:, 2:66] + 256 * ninth], blocks[:, 74:106])


def _iq3_xxs(blocks: Bytes) -> Floats:
    """A run's word has its scale on top, and seven of every eight signs. The eighth makes the count of minuses even."""
    words = blocks[:, 66:].copy().view("<u4")
    seven = (words[..., None] >> np.arange(0, 28, 7, dtype=np.uint32) & 127).astype(np.uint8).reshape(-1, 32)
    scales = _half(blocks, 0) * ((words >> 28).astype(np.float32) + np.float32(0.5)) * np.float32(0.5)
    return _signed(scales, codebooks.IQ3_XXS[blocks[:, 2:66]], seven | np.bitwise_count(seven) << 7)


def _mxfp4(blocks: Bytes) -> Floats:
    return _HALVED_E8M0[blocks[:, :1]] * _DOUBLED_E2M1.take(_nibbles(blocks[:, 1:], 16))


def _nvfp4(blocks: Bytes) -> Floats:
    codes: Floats = _DOUBLED_E2M1.take(_nibbles(blocks[:, 4:], 8)).reshape(-1, 4, 16)
    codes *= _HALVED_E4M3.take(blocks[:, :4, None])
    return codes


class Block(NamedTuple):
    values: int
    bytes: int
    decode: Callable[[Bytes], Floats]


BLOCKS = {
    "Q4_0": Block(32, 18, _q4_0),
    "Q4_1": Block(32, 20, _q4_1),
    "Q5_0": Block(32, 22, _q5_0),
    "Q5_1": Block(32, 24, _q5_1),
    "Q8_0": Block(32, 34, _q8_0),
    "Q2_K": Block(256, 84, _q2_k),
    "Q3_K": Block(256, 110, _q3_k),
    "Q4_K": Block(256, 144, _q4_k),
    "Q5_K": Block(256, 176, _q5_k),
    "Q6_K": Block(256, 210, _q6_k),
    "IQ3_XXS": Block(256, 98, _iq3_xxs),
    "IQ3_S": Block(256, 110, _iq3_s),
    "IQ4_NL": Block(32, 18, _iq4_nl),
    "IQ4_XS": Block(256, 136, _iq4_xs),
    "MXFP4": Block(32, 17, _mxfp4),
    "GGUF_NVFP4": Block(64, 36, _nvfp4),
}
