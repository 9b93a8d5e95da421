"""Layers whose sites depend on data."""

from sparsejax._core import arguments
from sparsejax._core.arguments import ArrayLike
from sparsejax._ops.structure import prune, union_add
from sparsejax._values.tensor import SparseTensor
from sparsejax.nn._module import GeneratingModule, SparseModule, scoped
from sparsejax.nn._observer import generate


class Prune(SparseModule, GeneratingModule):
    """`sparsejax.prune`, with a capacity that `fit_capacities` sets unless the layer is called with `score`."""

    def __init__(self, *, capacity: int | None = None) -> None:
        self.capacity = arguments.optional_capacity(capacity)

    @scoped
    def __call__(self, x: SparseTensor, keep: ArrayLike, score: ArrayLike | None = None) -> SparseTensor:
        """`[rows, C]` to `[capacity, C]`, by `keep [rows]` and `score [rows]`."""
        if score is not None:  # the capacity then chooses how many rows stay, so there is no need to measure
            return prune(x, keep, score=score, capacity=self.capacity)
        return generate(self, lambda capacity: prune(x, keep, capacity=capacity))


class UnionAdd(SparseModule, GeneratingModule):
    """`sparsejax.union_add`, with a capacity that `fit_capacities` sets."""

    def __init__(self, *, capacity: int | None = None) -> None:
        self.capacity = arguments.optional_capacity(capacity)

    @scoped
    def __call__(self, a: SparseTensor, b: SparseTensor) -> SparseTensor:
        """`[rows of a, C]` and `[rows of b, C]` to `[capacity, C]`."""
        return generate(self, lambda capacity: union_add(a, b, capacity=capacity))
