"""The layouts and sizes that kernels and their callers share. A change here may change the bits."""

from dataclasses import dataclass

# A matrix is cut into bands of outputs, and each band into tiles of inputs. In 32-bit words, a band is:
#
#     a float32 scale for each output | tile | tile | ...
#
# and a tile is each output's codes, and then, if the format has block scales, a word of them for each output.
BAND = 64  # outputs
STEP = 64  # inputs in a tile

# A step's segments are a table of int32, with these columns.
FIRST_ROW, COUNT, POSITION, KEPT, SEGMENT_FIELDS = range(5)  # KEPT counts the rows that reach the recurrent state

# Attention cuts positions into spans, and folds their results in order. The first spans have SPAN_TOKENS each. After
# two groups of SPANS_A_DOUBLING, each group has spans twice as long, and the last span has no end.
SPAN_TOKENS = 512
SPANS_A_DOUBLING = 16
MOST_SPANS = 128
QUERY_ROWS = 64  # tokens times the heads that share a KV head

# A row's sampling settings are 32-bit words: three floats, an integer, and the key's low and high halves.
INVERSE_TEMPERATURE, MIN_P_GAP, TOP_P, TOP_K, KEY_LOW, KEY_HIGH, SETTING_FIELDS = range(7)

BITS = {"NVFP4": 4, "Q4_0": 4, "FP8": 8, "Q8_0": 8, "BF16": 16, "F16": 16, "F32": 32}
_WITH_BLOCK_SCALES = ("NVFP4", "Q4_0", "Q8_0")


@dataclass(frozen=True)
class Packing:
    """How one format's codes lie in a tile.

    Four threads share an output's 64 codes, and a tensor core wants them dealt out in runs of some length. Codes of
    4 and 8 bits are stored thread by thread, so that each unpacks its own words and no value changes hands.
    """

    format: str
    words: int  # of one output's codes
    tile_words: int
    run: int

    @classmethod
    def of(cls, format: str, run: int) -> "Packing":
        words = STEP * BITS[format] // 32
        return cls(format, words, BAND * (words + (format in _WITH_BLOCK_SCALES)), run)

    def band_words(self, steps: int) -> int:
        return BAND + steps * self.tile_words


def blocks_of(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()
