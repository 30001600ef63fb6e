"""Turns recipes into launches, and decides what is fused."""

from collections.abc import Sequence
from dataclasses import replace

from leyden.backends.gpu import experts, rowwise, tiles
from leyden.backends.gpu.devices.base import Pointer
from leyden.backends.gpu.layout import BAND, STEP, blocks_of
from leyden.backends.gpu.matrices import Matrix
from leyden.backends.gpu.stream import Rows, Stream
from leyden.backends.gpu.tensors import Elementwise, Product, Routed, Sum, Tensor

_MOST_JOINED = 3


class Evaluator:
    def __init__(self, stream: Stream, live_rows: Pointer) -> None:
        self._stream = stream
        self._live_rows = live_rows  # how many rows are not a graph's padding

    def values(self, x: Tensor, dtype: str = "float32") -> Rows:
        if dtype not in x.forms:
            x.set(self._compute(x, dtype))
        return x.forms[dtype]

    def together(self, *tensors: Tensor) -> list[Rows]:
        """Products of one input share a launch, as queries, keys and values do."""
        products = {x: x.recipe for x in tensors if isinstance(x.recipe, Product)}
        kinds = {(own.x, own.matrix.packing, own.matrix.input_type) for own in products.values()}
        if len(kinds) == 1 and len(products) <= _MOST_JOINED:
            recipes = list(products.values())
            joint = self._linear(recipes[0].x, [recipe.matrix for recipe in recipes]).terms
            first = 0
            for x, recipe in products.items():
                x.set(joint.columns(first, x.width))
                first += recipe.matrix.bands * BAND
        return [self.values(x) for x in tensors]

    def terms(self, x: Tensor) -> Sum:
        """For an op that can add up a row's parts as it reads them."""
        match x.recipe:
            case Product(source, matrix):
                x.recipe = self._linear(source, [matrix], tiles.slabs_for(matrix.bands, matrix.steps))
            case Routed() as routed:
                x.recipe = self._experts(routed)
        if isinstance(x.recipe, Sum) and x.recipe.x is None:
            return x.recipe
        return Sum(self.values(x), 1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        if isinstance(x.recipe, Routed):
            if shared := _shared_expert(x.recipe, y):
                return Tensor(x.count, x.width, self._experts(x.recipe, shared))
            x, y = y, x
        first = self.values(x)
        rest = self.terms(y)
        if y.count != x.count:  # a constant
            rest = Sum(replace(rest.terms, stride=0), 1)
        return Tensor(x.count, x.width, replace(rest, x=first))

    def rms_norm(self, x: Tensor, weight: Rows, eps: float, groups: int) -> Tensor:
        stream = self._stream
        match x.recipe:
            case Elementwise("silu gate", source, Tensor() as gate):
                values, gates = self.together(source, gate)
                return Tensor.of(*rowwise.gated_norm(stream, values, gates, weight, eps, groups))
            case Sum(terms, parts, Rows() as first):
                total = stream.rows(x.count, x.width)
                normed = rowwise.norm(stream, first, weight, eps, groups, plus=(terms, parts, total))
                x.set(total)
                return Tensor.of(*normed)
        return Tensor.of(*rowwise.norm(stream, self.values(x), weight, eps, groups))

    def _compute(self, x: Tensor, dtype: str) -> Rows:
        stream = self._stream
        recipe = x.recipe
        if isinstance(recipe, Elementwise):
            inputs = self.together(recipe.x, recipe.gate) if recipe.gate else [self.values(recipe.x)]
            return rowwise.elementwise(stream, recipe.op, *inputs, dtype=dtype)
        if dtype != "float32":
            return rowwise.elementwise(stream, "copy", self.values(x), dtype=dtype)
        if isinstance(recipe, Product):
            return self._linear(recipe.x, [recipe.matrix]).terms
        total = self._experts(recipe) if isinstance(recipe, Routed) else recipe
        assert total is not None
        return rowwise.add(stream, x.count, total)

    def _linear(self, source: Tensor, matrices: Sequence[Matrix], slabs: int = 1) -> Sum:
        """The matrices' outputs lie side by side, each from the start of a band."""
        stream = self._stream
        first = matrices[0]
        x = self.values(source, first.input_type)
        bands = [matrix.bands for matrix in matrices]
        folds = slabs > 1 and tiles.folds_slabs(x.count)
        parts = 1 if folds else slabs
        y = stream.rows(x.count * parts, sum(bands[:-1]) * BAND + matrices[-1].outputs)

        tile = tiles.product_tile(stream.target, x.count, sum(bands), first.input_type, sums=1 + folds)
        three = [*matrices, first, first][:_MOST_JOINED]
        stream.launch(
            "products.linear", (blocks_of(sum(bands) * BAND, tile.outputs), blocks_of(x.count, tile.tokens), parts),
            *x.arguments, *(matrix.words for matrix in three), bands[0], sum(bands[:2]), sum(bands), *y.arguments,
            x.count, first.inputs, slabs, first.steps // slabs,
            PACKING=first.packing, RAGGED=first.ragged, FOLDS=folds, OUTPUTS=tile.outputs, TOKENS=tile.tokens,
            warps=tile.warps, stages=tile.stages,
        )  # fmt: skip
        return Sum(y, parts)

    def _experts(self, routed: Routed, shared: experts.SharedExpert | None = None) -> Sum:
        stream = self._stream
        routing = routed.routing
        picks = experts.route(stream, self.terms(routing.logits), routing, self._live_rows, shared)
        x = self.values(routed.x, routed.experts.ups.input_type)
        return Sum(experts.project(stream, x, routed.experts, picks, shared), picks.a_row)


def _shared_expert(routed: Routed, y: Tensor) -> experts.SharedExpert | None:
    """If y is an MLP of the same input that can be cut into parts just like the routed experts."""
    match y.recipe:
        case Product(Tensor(recipe=Elementwise("relu2", Tensor(recipe=Product(x, up)))), down) if x is routed.x:
            own = routed.experts
            parts, remainder = divmod(up.outputs, own.ups.outputs)
            same_formats = (up.packing, down.packing) == (own.ups.packing, own.downs.packing)
            whole_tiles = not remainder and own.ups.outputs % STEP == 0
            if same_formats and whole_tiles and not (own.gates or up.exact or down.exact):
                return experts.SharedExpert(up, down, parts)
    return None
