"""The back end's tensors. Some are only recipes at first, so that the op which uses one can absorb it.

What is fused depends only on how a model calls the ops, never on the size of a step.
"""

from dataclasses import dataclass
from typing import TypeAlias

from leyden.backends.gpu.matrices import Experts, Matrix
from leyden.backends.gpu.stream import Rows


@dataclass(frozen=True)
class Product:
    x: "Tensor"
    matrix: Matrix


@dataclass(frozen=True)
class Elementwise:
    op: str  # as `kernels.rows.elementwise` names it
    x: "Tensor"
    gate: "Tensor | None" = None


@dataclass(frozen=True)
class Routing:
    logits: "Tensor"
    bias: Rows
    top_k: int
    normalise: bool
    scale: float
    softmax: bool


@dataclass(frozen=True)
class Routed:
    x: "Tensor"
    experts: Experts
    routing: Routing


@dataclass(frozen=True)
class Sum:
    """Each row is `parts` consecutive rows of `terms` added in order, and then a row of `x`, if there is one."""

    terms: Rows
    parts: int
    x: Rows | None = None


Recipe: TypeAlias = Product | Elementwise | Routed | Sum


class Tensor:
    __slots__ = ("count", "forms", "recipe", "width")

    def __init__(self, count: int, width: int, recipe: Recipe | None = None) -> None:
        self.count = count
        self.width = width
        self.recipe = recipe  # until it has been computed in float32
        self.forms: dict[str, Rows] = {}  # by type: its values, and any copies rounded for a product

    @classmethod
    def of(cls, *forms: Rows) -> "Tensor":
        tensor = cls(forms[0].count, forms[0].width)
        for rows in forms:
            tensor.set(rows)
        return tensor

    def set(self, rows: Rows) -> None:
        self.forms[rows.pointer.dtype] = rows
        if rows.pointer.dtype == "float32":
            self.recipe = None  # which frees its inputs
