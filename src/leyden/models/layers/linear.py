"""A matrix, and perhaps a bias."""

from leyden.backends.base import Tensor
from leyden.models.layers.base import Builder


class Linear:
    """An `exact` one is multiplied in float32, where the back end would otherwise round."""

    def __init__(
        self, name: str, outputs: int, inputs: int, builder: Builder, *, exact: bool = False, bias: bool = False
    ) -> None:
        self.ops = builder.ops
        self.weight = builder.ops.matrix(builder.weights.matrix(name, outputs, inputs), exact)
        self.bias = builder.vector(f"{name}.bias", outputs) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        y = self.ops.linear(x, self.weight)
        return y if self.bias is None else self.ops.add(y, self.bias)
