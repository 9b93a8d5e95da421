"""Features on a grid."""

from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sparsejax._core import arguments, limits
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.epilogue import Epilogue, one_or_nan
from sparsejax._core.pytree import PyTree
from sparsejax._core.rows import fit_rows, gather_rows
from sparsejax._core.tracing import is_concrete, mesh_jit
from sparsejax._values.grid import Grid, finish_rows, same_sites, single_grid, with_fault
from sparsejax._values.make_grid import make_grid
from sparsejax._values.plan import Plan
from sparsejax._values.segments import take_rows


class SparseTensor(PyTree):
    """A grid of active sites, with a row of features for each. It is an immutable pytree.

    To start from coordinates, use `sparse_tensor`, `collate`, `voxelize` or `from_dense`. The arguments here become
    attributes of the same names.

    Args:
        features: `[grid.capacity, C]`, in the order of the grid's rows. Padding rows may hold anything.
        grid: the sites.
        plans: plans by name; by default none. A layer with an `indice_key` keeps its plan here, for later layers to
            reuse.
    """

    features: jax.Array
    grid: Grid
    _plans: dict[str, Plan]

    def __init__(self, features: ArrayLike, grid: Grid, plans: Mapping[str, Plan] | None = None) -> None:
        features = _feature_rows(features, arguments.instance("grid", grid, Grid))
        self._set_shared_fields(features=features, grid=grid, _plans=_checked_plans({} if plans is None else plans))

    @property
    def plans(self) -> Mapping[str, Plan]:
        """The plans that layers have kept, by `indice_key`. It is a copy: use `with_plans` to add one."""
        return dict(self._plans)

    def with_features(self, features: ArrayLike) -> "SparseTensor":
        """Replaces the features, for example after a function that acts on each row.

        Args:
            features: `[capacity, C]`, with any number of channels and any dtype. Padding rows may hold anything.

        Returns:
            A new tensor with this one's grid and plans.
        """
        features = _feature_rows(features, self.grid)
        if not jnp.issubdtype(features.dtype, jnp.floating):  # they may be an array of the grid, such as its coords
            return SparseTensor(features, self.grid, self._plans)
        result = object.__new__(SparseTensor)
        vars(result).update(vars(self), features=features, _children=(features, *self._flatten()[0][1:]))
        return result

    def astype(self, dtype: DTypeLike) -> "SparseTensor":
        """This tensor with its features cast. The indices in its grid and plans keep their dtypes.

        Args:
            dtype: the new dtype of the features.
        """
        return self.with_features(self.features.astype(dtype))

    def with_plans(self, mapping: Mapping[str, Plan]) -> "SparseTensor":
        """Adds plans, for layers with those `indice_key`s to find.

        Args:
            mapping: plans by key. Each replaces any plan that is already kept under its key.

        Returns:
            A new tensor with this one's features and grid.
        """
        return SparseTensor(self.features, self.grid, self._plans | _checked_plans(mapping))

    def gather(self, rows: ArrayLike) -> jax.Array:
        """Reads the features of some rows, such as those that `voxelize` or `Grid.lookup` returns.

        Args:
            rows: integers of any shape, from -1 to `capacity - 1`. Any other value raises a `ValueError`, or if `rows`
                is traced gives NaN for float features.

        Returns:
            `[*rows.shape, C]` in the features' dtype, with zeros for -1 and for padding rows. Floats are all NaN if
            the grid has a fault, since a point that did not fit has the row -1 too.
        """
        capacity = single_grid("the tensor", self.grid).capacity
        rows = arguments.integers("rows", rows)
        if is_concrete(rows):
            rows = np.asarray(rows)
            for row in rows[(rows < -1) | (rows >= capacity)][:1]:
                raise ValueError(f"rows must be from -1 to {capacity - 1}; got {row}")
        return _gather(self.features, self.grid, rows)

    def to_dense(self) -> jax.Array:
        """Writes the features into a dense array. The grid must have a `spatial_shape`.

        Returns:
            `[batch_size, *spatial_shape, C]`, with zeros at inactive sites. Floats are all NaN if the grid has a fault.
        """
        single_grid("the tensor", self.grid)
        if self.grid.spatial_shape is None:
            raise ValueError("to_dense needs a grid with a spatial_shape; this one is unbounded")
        limits.check_dense((self.grid.batch_size, *self.grid.spatial_shape, self.features.shape[1]))
        return _to_dense(self.features, self.grid)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        """Adds the features of two tensors that have the same sites. For different sites, use `union_add`.

        Args:
            other: a tensor with the same sites in the same rows, and features of the same shape.

        Returns:
            A tensor on those sites with the plans of both. Where both have a key, this tensor's plan stays.

        Raises:
            GridError: the grids differ. If only traced values show that, the result records it for `check` instead.
        """
        if not isinstance(other, SparseTensor):
            return NotImplemented
        grid, plans = _common_grid([self, other], "the operands of +")
        if self.features.shape != other.features.shape:
            raise ValueError(
                f"the operands of + must have features of one shape; got {list(self.features.shape)} "
                f"and {list(other.features.shape)}"
            )
        return SparseTensor(finish_rows(self.features + other.features, grid), grid, plans)

    def __repr__(self) -> str:
        features = self.features
        described = f"{features.dtype}{list(features.shape)}" if hasattr(features, "shape") else repr(features)
        return f"SparseTensor(features={described}, grid={self.grid}, plans={list(self._plans)})"


def sparse_tensor(
    features: ArrayLike,
    coords: ArrayLike,
    batch: ArrayLike | None = None,
    *,
    batch_size: int = 1,
    spatial_shape: Sequence[int] | None = None,
    mask: ArrayLike | None = None,
    capacity: int | None = None,
    backend: str | None = None,
) -> SparseTensor:
    """Makes a tensor from features and the coordinates of their sites. The rows keep their order.

    Errors that depend on traced values cannot be raised. They are recorded on the result as a fault, for `check`.

    Args:
        features: `[N, C]`, a row for each row of `coords`. Convolutions need floats.
        coords: integers `[N, D]` within ±2^30, with `D` from 1 to 4. No site may appear twice; `voxelize` merges those
            that do.
        batch: integers `[N]` below `batch_size`, each row's sample, in any order. By default every row is in sample 0.
        batch_size: the number of samples, by default 1.
        spatial_shape: the lattice's extent along each of the `D` axes, so that coordinates run from 0 to below it. By
            default the lattice has no border, and coordinates may be negative.
        mask: bool `[N]`. Rows where it is false are padding, and may hold anything. By default all are active.
        capacity: the number of rows, by default `N`. Padding is added or dropped at the end to reach it.
        backend: a key of `backend_status()`. By default, that of `default_backend`, or else the best for the platform.
            Every backend builds the same grids and plans.

    Returns:
        A `SparseTensor` with features `[capacity, C]`, which are zero in the padding.

    Raises:
        GridError: a site is a duplicate or out of range.
        CapacityError: an active row lies past `capacity`.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [2], [3]]), [[7], [2], [3]], capacity=4)
        >>> x.features[:, 0].tolist(), x.grid.mask.tolist()
        ([1.0, 2.0, 3.0, 0.0], [True, True, True, False])
    """
    coords = arguments.array("coords", coords, ("N", "D"))
    features = arguments.features("features", features, (len(coords), "C"))
    grid = make_grid(
        coords, batch, batch_size=batch_size, spatial_shape=spatial_shape, mask=mask, capacity=capacity, backend=backend
    )
    return SparseTensor(finish_rows(fit_rows(features, grid.capacity), grid), grid)


def concat(tensors: Iterable[SparseTensor]) -> SparseTensor:
    """Joins the channels of tensors, as a U-Net's skip connection does. To join samples, use `collate`.

    Args:
        tensors: one or more tensors with features `[capacity, C_i]`, and the same sites in the same rows.

    Returns:
        A tensor with features `[capacity, sum(C_i)]` and the plans of all. Where several have a key, the first one's
        plan stays.

    Raises:
        GridError: the grids differ. If only traced values show that, the result records it for `check` instead.
    """
    if not isinstance(tensors, Iterable):
        raise TypeError(f"tensors must be a sequence of SparseTensors; got {type(tensors).__name__}")
    parts = [arguments.instance(f"tensors[{i}]", each, SparseTensor) for i, each in enumerate(tensors)]
    if not parts:
        raise ValueError("tensors must hold at least one SparseTensor; got none")
    grid, plans = _common_grid(parts, "the tensors of concat")
    return SparseTensor(finish_rows(jnp.concatenate([part.features for part in parts], axis=1), grid), grid, plans)


def single_tensor(name: str, x: object) -> SparseTensor:
    tensor = arguments.instance(name, x, SparseTensor)
    single_grid(name, tensor.grid)
    return tensor


def floating_tensor(name: str, x: SparseTensor) -> SparseTensor:
    arguments.float_dtype(f"the features of {name}", single_tensor(name, x).features.dtype)
    return x


def _common_grid(tensors: Sequence[SparseTensor], names: str) -> tuple[Grid, dict[str, Plan]]:
    grid, plans = single_grid(names, tensors[0].grid), tensors[0]._plans
    for other in tensors[1:]:
        grid = with_fault(grid, same_sites(grid, single_grid(names, other.grid), names))
        plans = other._plans | plans
    return grid, plans


def _feature_rows(features: ArrayLike, grid: Grid) -> jax.Array:
    return jnp.asarray(arguments.features("features", features, (*grid.mask.shape, "C")))


def _checked_plans(plans: object) -> dict[str, Plan]:
    if not isinstance(plans, Mapping):
        raise TypeError(f"plans must be a mapping from keys to plans; got {type(plans).__name__}")
    return {
        arguments.instance("a key of plans", key, str): arguments.instance(f"plans[{key!r}]", plan, Plan)
        for key, plan in plans.items()
    }


@mesh_jit()
def _gather(features: jax.Array, grid: Grid, rows: jax.Array) -> jax.Array:
    capacity, flat = len(features), rows.ravel()
    source, wanted = fit_rows(finish_rows(features, grid), max(capacity, 1)), jnp.where(flat < 0, capacity + 1, flat)
    if jnp.issubdtype(features.dtype, jnp.floating):
        spoiled = (flat < -1) | (flat >= capacity) | (grid._fault[0] != 0)
        result = take_rows(source, wanted) * one_or_nan(spoiled, features.dtype)[:, None]
    else:
        result = gather_rows(source, wanted)
    return result.reshape(*rows.shape, features.shape[1])


@mesh_jit()
def _to_dense(features: jax.Array, grid: Grid) -> jax.Array:
    assert grid.spatial_shape is not None
    dense = jnp.zeros((grid.batch_size, *grid.spatial_shape, features.shape[1]), features.dtype)
    sites = (jnp.where(grid.mask, grid.batch, grid.batch_size), *grid.coords.T)
    features, dense = finish_rows(features, grid), Epilogue(grid._fault).finish(dense)
    return dense.at[sites].set(features, mode="drop", unique_indices=True, wrap_negative_indices=False)
