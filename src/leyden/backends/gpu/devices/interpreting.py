"""Runs one launch in Triton 3.6's interpreter, with that interpreter's faults put right.

As it comes, it computes on a bfloat16's bits as if they were an integer, truncates where a GPU rounds, does not fuse
`fma`, lets a row of a product depend on the size of the tile, and lets a kernel touch any memory. It is also switched
on for a whole process, by TRITON_INTERPRET; here it lasts for one launch, so one process can interpret and compile.
"""

import itertools
import operator
import threading
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from leyden.backends.gpu.devices.base import Buffer, Launch, Pointer
from leyden.backends.gpu.devices.jit import kernel_named

_lock = threading.Lock()  # Triton's language is changed for the whole process while a launch runs


def _numbers(handle: TensorHandle) -> NDArray[Any]:
    data: NDArray[Any] = handle.data
    if handle.dtype.scalar.is_bf16():
        return (data.astype(np.uint32) << 16).view(np.float32)
    return data


def _to_bfloat16(values: NDArray[Any]) -> TensorHandle:
    """To the nearest, and a tie to the even."""
    floats = values.astype(np.float32)
    bits = floats.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(floats), 0x7FFF, rounded).astype(np.uint16), tl.bfloat16)


class _Builder(InterpreterBuilder):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        # That check takes most of the time of each integer operation, and only a debugging build reads its result.
        self.options = interpreter.InterpreterOptions(sanitize_overflow=False)

    def allow(self, buffers: list[Buffer]) -> None:
        ranges = sorted({(buffer.address, buffer.address + buffer.size) for buffer in buffers})
        self._begins = np.array([begin for begin, _ in ranges], np.uint64)
        self._ends = np.maximum.accumulate(np.array([0, *(end for _, end in ranges)], np.uint64))

    def _check(self, pointers: TensorHandle, mask: TensorHandle) -> None:
        addresses = pointers.data[mask.data.astype(bool)]
        item_bytes = pointers.get_element_ty().primitive_bitwidth // 8
        if (addresses + item_bytes > self._ends[self._begins.searchsorted(addresses, "right")]).any():
            raise IndexError(f"program {self.grid_idx} reached outside the buffers that it was given")
        if (addresses & (item_bytes - 1)).any():
            raise IndexError(f"program {self.grid_idx} used a misaligned address")

    def create_masked_load(self, pointers: TensorHandle, mask: TensorHandle, *others: Any) -> TensorHandle:
        self._check(pointers, mask)
        return super().create_masked_load(pointers, mask, *others)

    def create_masked_store(self, pointers: TensorHandle, value: Any, mask: TensorHandle, *others: Any) -> None:
        self._check(pointers, mask)
        super().create_masked_store(pointers, value, mask, *others)

    def cast_impl(self, source: TensorHandle, dtype: Any) -> TensorHandle:
        if dtype.scalar.is_bf16():
            return _to_bfloat16(_numbers(source))
        return TensorHandle(_numbers(source).astype(interpreter._get_np_dtype(dtype)), dtype.scalar)

    def binary_op(self, left: TensorHandle, right: TensorHandle, op: Callable[..., Any]) -> TensorHandle:
        if not left.dtype.scalar.is_bf16():
            return super().binary_op(left, right, op)
        result = op(_numbers(left), _numbers(right))
        return TensorHandle(result, tl.int1) if result.dtype == np.bool_ else _to_bfloat16(result)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        exact_product = x.data.astype(np.float64) * y.data
        return TensorHandle((exact_product + z.data).astype(z.data.dtype), z.dtype.scalar)

    def create_dot(self, left: TensorHandle, right: TensorHandle, total: TensorHandle, *precision: Any) -> TensorHandle:
        """Each output is summed by itself. BLAS would sum in an order that depends on the size of the tile."""
        rows = np.ascontiguousarray(_numbers(left), np.float64)
        columns = np.ascontiguousarray(_numbers(right).T, np.float64)
        sums = np.einsum("ik,jk->ij", rows, columns)
        return TensorHandle((sums + total.data).astype(np.float32), total.dtype.scalar)


_builder = _Builder()


@cache
def _plain_python(function: Callable[..., Any]) -> Any:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _shortcuts() -> list[tuple[object, str, object]]:
    """Triton works out each result's type afresh, which would take a third of the time."""
    make_tensor, make_block_type = tl.tensor.__init__, tl.block_type.__init__
    attributes: dict[object, dict[str, Any]] = {}

    def tensor(self: Any, handle: TensorHandle, type: Any) -> None:
        if type.name not in attributes:
            make_tensor(self, None, type)
            attributes[type.name] = vars(self).copy()
        vars(self).update(attributes[type.name], handle=handle)

    def block_type(self: Any, element_type: Any, shape: Any) -> None:
        key = element_type.name, *map(operator.index, shape)
        if key not in attributes:
            make_block_type(self, element_type, shape)
            attributes[key] = vars(self).copy()
        vars(self).update(attributes[key])

    numpy_type = cache(interpreter._get_np_dtype)
    return [
        (tl.tensor, "__init__", tensor),
        (tl.block_type, "__init__", block_type),
        (interpreter, "_get_np_dtype", lambda type: numpy_type(tl.uint64 if type.scalar.is_ptr() else type.scalar)),
    ]


@cache
def _replacements() -> list[tuple[object, str, object]]:
    """What makes Triton's language compute instead of compile. Found once, since that takes milliseconds."""
    stock = interpreter.interpreter_builder
    interpreter.interpreter_builder = _builder
    try:
        scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    finally:
        interpreter.interpreter_builder = stock
    found = [(owner, name, getattr(owner, name)) for owner, name, _ in scope._changes]
    scope.restore()
    return [
        *found,
        *_shortcuts(),
        (tl.tensor, "__index__", lambda self: self.handle.data.item()),  # NumPy refuses Triton's own way
        (tl.constexpr, "__rmod__", lambda self, other: other % self.value),  # a loop's counter is a plain int here
        (JITFunction, "__call__", lambda self, *args, **kwargs: _plain_python(self.fn)(*args, **kwargs)),
    ]


def _argument(value: Pointer | int | float) -> Any:
    if isinstance(value, float):
        return tl.tensor(_builder.get_fp32(value), tl.float32)
    if isinstance(value, int):
        return tl.tensor(_builder.get_int32(value), tl.int32)
    return interpreter._implicit_cvt(value)


def interpret(launch: Launch) -> None:
    function = _plain_python(kernel_named(launch.kernel).fn)
    grid = (*launch.grid, 1, 1)[:3]
    pointers = [value for value in launch.arguments if isinstance(value, Pointer)]
    with _lock, np.errstate(all="ignore"):  # masked lanes and padding rows compute on anything
        scope = interpreter._LangPatchScope()
        try:
            for replacement in _replacements():
                scope.set_attr(*replacement)
            _builder.allow([*(pointer.buffer for pointer in pointers), *launch.reaches])
            _builder.set_grid_dim(*grid)
            arguments = [_argument(value) for value in launch.arguments]
            # Backwards, so that a kernel which counts on its programs' order is more likely to be caught.
            for index in itertools.product(*(reversed(range(size)) for size in grid)):
                _builder.set_grid_idx(*index)
                function(*arguments, **launch.constants)
        finally:
            scope.restore()
