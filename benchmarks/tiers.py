"""The tier that is timed: the fastest, unless LEYDEN_KERNELS names another."""

import os

from leyden.backends.cpu import _kernels

TIER = os.environ.get("LEYDEN_KERNELS") or _kernels.tiers()[0]
HAS_AVX512 = TIER in ("amx", "avx512")
