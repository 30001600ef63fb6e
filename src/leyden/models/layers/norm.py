"""Normalising by the root of the mean square."""

from leyden.backends.base import Tensor
from leyden.models.layers.base import Builder


class RmsNorm:
    """Over `groups` parts of the width, or over each of `heads` that share their weights."""

    def __init__(self, name: str, width: int, builder: Builder, *, groups: int = 1, heads: int = 1) -> None:
        self.ops = builder.ops
        self.eps = builder.norm_eps
        self.groups = groups * heads
        weight = builder.weights.floats(f"{name}.weight", width) + builder.norm_offset
        for_each_head = weight[None].repeat(heads, axis=0)
        self.weight = builder.ops.constant(for_each_head.ravel())

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps, self.groups)
