"""Keeping a model's files in the page cache while it is timed."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np


def _files(model: Path) -> list[Path]:
    return sorted(model.glob("*.safetensors")) if model.is_dir() else [model]


def read_through(model: Path, alone: bool = True) -> None:
    """Brings a model into the page cache; if `alone`, in place of the other models beside it."""
    for other in model.parent.iterdir() if alone else ():
        for file in _files(other) if other != model else []:
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    buffer = bytearray(16 << 20)
    for file in _files(model):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


@contextmanager
def resident(model: Path) -> Iterator[None]:
    """Reads a model through, and locks it in the page cache if it may: some virtual machines reclaim idle pages."""
    read_through(model)
    with ExitStack() as stack:
        for path in _files(model):
            file = stack.enter_context(path.open("rb"))
            mapping = stack.enter_context(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
            address = np.frombuffer(mapping, np.uint8).ctypes.data
            ctypes.CDLL(None).mlock(ctypes.c_void_p(address), ctypes.c_size_t(len(mapping)))
        yield
