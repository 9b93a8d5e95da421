"""Layers whose sites depend on data."""

from sparsejax._core import capacities
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.capacities import Capacity
from sparsejax._core.claims import claim_of
from sparsejax._ops.structure import prune, union_add
from sparsejax._values.tensor import SparseTensor
from sparsejax.nn._base import GeneratingModule, SparseModule, scoped


class Prune(SparseModule, GeneratingModule):
    """Drops rows: `sparsejax.prune`, with a capacity that `fit_capacities` sets, unless it chooses how many stay.

    Args:
        capacity: the output's rows, padding included, or as a float a share of the input's. By default the number of
            kept rows, or the input's rows if that number is traced.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [3], [8]]), [[0], [1], [4]])
        >>> print(nn.Prune()(x, x.features[:, 0] > 2).features[:, 0])
        [3. 8.]
    """

    def __init__(self, *, capacity: Capacity = None) -> None:
        self.capacity = capacities.checked(capacity)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "capacity":  # only the user's own may choose rows, so `jit` must tell it from one that was fitted
            super().__setattr__("_given_capacity", claim_of(value).given)

    @scoped
    def __call__(
        self, x: SparseTensor, keep: ArrayLike, score: ArrayLike | None = None, top: ArrayLike | None = None
    ) -> SparseTensor:
        """Features `[capacity, C]` on the kept sites, sorted by sample and coordinates, without `plans`.

        Args:
            x: has features `[rows, C]`.
            keep: bool `[rows]`.
            score: `[rows]`. Without `top`, only the `capacity` highest of the kept rows stay, so nothing overflows.
            top: an integer or `[batch_size]`. That many of each sample's kept rows stay, by their `score`.
        """
        return prune(x, keep, score=score, top=top, capacity=self._claim())


class UnionAdd(SparseModule, GeneratingModule):
    """Adds tensors that have different sites: `sparsejax.union_add`, with a capacity that `fit_capacities` sets.

    Args:
        capacity: the output's rows, padding included, or as a float a share of the rows of both inputs. By default the
            number of sites, or the rows of both inputs if that number is traced.
    """

    def __init__(self, *, capacity: Capacity = None) -> None:
        self.capacity = capacities.checked(capacity)

    @scoped
    def __call__(self, a: SparseTensor, b: SparseTensor) -> SparseTensor:
        """Features `[capacity, C]` on all the sites of either, sorted by sample and coordinates, without `plans`.

        Args:
            a, b: have features `[rows of a, C]` and `[rows of b, C]`, and the same `ndim` and `batch_size`.
        """
        return union_add(a, b, capacity=self._claim())
