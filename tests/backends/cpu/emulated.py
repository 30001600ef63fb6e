"""Stands in for `_kernels`, and sends each kernel's work to arm_driver.cpp under qemu."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from leyden.backends.cpu import _kernels

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
COMPILER = "aarch64-linux-gnu-g++"
QEMU = "qemu-aarch64"
CPUS = {"i8mm": "max", "neon": "neoverse-n1", "portable": "cortex-a72"}  # one on which each tier is the fastest


def build_driver(folder):
    sources = [CSRC / f"{name}.cpp" for name in ("tiers/neon", "tiers/portable", "tiers/select", "runtime/pool")]
    command = [COMPILER, "-std=c++20", "-O2", "-ffp-contract=off", "-Wall", "-Werror", f"-I{CSRC}", "-c"]
    commands = [[*command, source] for source in (*sources, HERE / "arm_driver.cpp")]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(partial(subprocess.run, cwd=folder, check=True), commands))
    subprocess.run([COMPILER, "-static", "-pthread", *folder.glob("*.o"), "-o", folder / "driver"], check=True)
    return folder / "driver"


@dataclass
class Compound:
    """An argument that travels as several."""

    fields: list
    rows: int = 0  # of a matrix's output


def _arrays(arguments):
    for argument in arguments:
        if isinstance(argument, Compound):
            yield from _arrays(argument.fields)
        elif isinstance(argument, int):
            yield np.array([[argument]], np.uint64)
        else:
            yield np.atleast_2d(argument)


class EmulatedKernels:
    Format = _kernels.Format
    head_page_bytes = staticmethod(_kernels.head_page_bytes)

    def __init__(self, process):
        self._process = process
        self._tier = process.stdout.readline().decode().strip()

    def call(self, op, *arguments):
        arrays = list(_arrays([np.frombuffer(op.encode(), np.uint8), *arguments]))
        for array in arrays:
            sizes = np.int64([len(array), array.shape[1] * array.itemsize])
            self._process.stdin.write(sizes.tobytes() + array.tobytes())
        self._process.stdin.flush()
        sent = [array.tobytes() for array in arrays]
        for array, before in zip(arrays, sent, strict=True):
            after = self._process.stdout.read(len(before))
            assert len(after) == len(before), f"the driver ended in {op}"
            if after != before:
                array[...] = np.frombuffer(after, array.dtype).reshape(array.shape)

    def tiers(self):
        return [self._tier]

    def Matrix(self, form, data, scales, scale):
        scales = np.zeros(0, np.uint8) if scales is None else scales
        return Compound([form.value, data, scales, float(scale)], rows=len(data))

    def Experts(self, ups, downs, gates):
        return Compound([len(ups), *ups, len(downs), *downs, len(gates), *gates], rows=downs[0].rows)

    def Layout(self, segments):
        fields = [len(segments)]
        for count, position, slot, pages, tentative in segments:
            fields += [np.int32(pages), count, position, slot, tentative]
        return Compound(fields)

    def Cpu(self, tier, threads, narrow_kv):
        return EmulatedCpu(self.call, narrow_kv)


class EmulatedCpu:
    """Most bindings take their arguments in the kernel's own order. The others are spelled out."""

    def __init__(self, call, narrow_kv):
        self._call = call
        self._narrow_kv = narrow_kv

    def __getattr__(self, op):
        return partial(self._call, op)

    def remember(self, k, v, head_dim, cache, layout, ring):
        self._call("remember", k[:0], k, v, head_dim, cache, layout, self._narrow_kv, ring, 0, 0, True, k[:0])

    def attention(self, q, k, v, head_dim, cache, layout, skip, window, causal, sinks, y):
        mask = [window > 0, skip, window, causal]
        self._call("attention", q, k, v, head_dim, cache, layout, self._narrow_kv, *mask, sinks, y)

    def sample(self, logits, temperature, top_k, top_p, key):
        token = np.zeros(1, np.int64)
        self._call("sample", logits, len(logits), float(temperature), float(top_p), top_k, key, token)
        return int(token[0])
