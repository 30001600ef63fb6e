"""Keeping a model's files in the page cache while it is timed."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np


def _files(model: Path) -> list[Path]:
    return sorted(model.glob("*.safetensors")) if model.is_dir() else [model]


def _evict_others(model: Path) -> None:
    for other in model.parent.iterdir():
        for file in _files(other) if other != model else []:
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(model: Path, alone: bool = True) -> None:
    """Brings a model into the page cache as Leyden does; if `alone`, in place of the other models beside it."""
    if alone:
        _evict_others(model)
    for path in _files(model):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
            np.frombuffer(mapping, np.uint8)[:: mmap.PAGESIZE].max()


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
