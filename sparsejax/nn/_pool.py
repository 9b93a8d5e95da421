"""Pooling and upsampling layers."""

from collections.abc import Sequence, Sized
from typing import TypedDict, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core import arguments, capacities
from sparsejax._core.arguments import ArrayLike, Ints
from sparsejax._core.capacities import Capacity
from sparsejax._ops.pool import avg_pool, max_pool, sum_pool
from sparsejax._ops.samples import global_pool
from sparsejax._values import geometry
from sparsejax._values.children import checked_mask, parent_rows
from sparsejax._values.grid import Grid, finish_rows
from sparsejax._values.plan import Plan, window_plan
from sparsejax._values.resample import factor_window, refine
from sparsejax._values.segments import REDUCTIONS
from sparsejax._values.tensor import Key, SparseTensor
from sparsejax.nn._base import GeneratingModule, SparseModule, public_errors, scoped, tensor_argument
from sparsejax.nn._observer import plan_ready
from sparsejax.nn._plans import find_plan, key_argument, on_output


def _any_axes(name: str, value: Ints, least: int) -> Ints:
    """An int or a tuple of them: the layer learns the number of axes from its input."""
    if isinstance(value, Sequence) or np.ndim(value):
        return arguments.per_axis(name, value, len(cast(Sized, value)), least)
    return arguments.integer(name, value, least)


class _AsMaxPool(TypedDict, total=False):
    stride: Ints | None
    padding: Ints
    dilation: Ints
    capacity: Capacity
    indice_key: Key | None


class _Pool(SparseModule, GeneratingModule):
    @public_errors
    def __init__(
        self,
        kernel_size: Ints,
        *,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        capacity: Capacity = None,
        indice_key: Key | None = None,
    ) -> None:
        self.kernel_size = _any_axes("kernel_size", kernel_size, 1)
        self.stride = self.kernel_size if stride is None else _any_axes("stride", stride, 1)
        self.padding = _any_axes("padding", padding, 0)
        self.dilation = _any_axes("dilation", dilation, 1)
        self.capacity = capacities.checked(capacity)
        self.indice_key = key_argument(indice_key)

    @scoped
    @public_errors
    def __call__(self, x: SparseTensor, plan: Plan | None = None, out_grid: Grid | None = None) -> SparseTensor:
        """Features `[rows out, C]` on the output sites, with the kept plans of `x`.

        Args:
            x: has features `[rows in, C]`.
            plan: a plan of the layer's geometry from the sites of `x`, to run in place of building one.
            out_grid: the output's sites and rows, in place of those that the layer would generate. Not with `plan`.
        """
        grid = tensor_argument(x).grid
        window = geometry.make_window(grid.ndim, self.kernel_size, self.stride, self.padding, self.dilation)

        def build() -> Plan:
            return window_plan(grid, window, False, 0, self._claim(), out_grid)

        plan, x = find_plan(x, build, window, indice_key=self.indice_key, plan=plan, out_grid=out_grid)
        plan_ready(self, plan)
        return on_output(self._reduce(x.features, plan), plan, x)

    def _reduce(self, features: jax.Array, plan: Plan) -> jax.Array:
        raise NotImplementedError


class MaxPool(_Pool):
    """The maximum of each window's active inputs, on the sites that a convolution of this geometry generates.

    Args:
        kernel_size: the window's size. This and the next three are each an int, or one for each axis.
        stride: the step between windows, by default `kernel_size`.
        padding: the cells that the window reaches before coordinate 0, and past the end of a `spatial_shape`.
        dilation: the step between taps.
        capacity: the output's rows, padding included, or as a float a share of the input's. By default, exactly those
            needed. Where the sites are traced and may outnumber the input's rows, it must be given, or be set by
            `auto_jit` or `fit_capacities`.
        indice_key: a str or int under which the plan is kept, for an inverse convolution to restore the input's sites.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [3], [8]]), [[0], [1], [4]])
        >>> print(nn.MaxPool(2)(x).features[:, 0])
        [3. 8.]
    """

    def _reduce(self, features: jax.Array, plan: Plan) -> jax.Array:
        return max_pool(features, plan)


class AvgPool(_Pool):
    """The mean of each window's active inputs, on the sites that a convolution of this geometry generates.

    Args:
        kernel_size: the window's size. This and the next three are each an int, or one for each axis.
        stride: the step between windows, by default `kernel_size`.
        padding: the cells that the window reaches before coordinate 0, and past the end of a `spatial_shape`.
        dilation: the step between taps.
        capacity: the output's rows, padding included, or as a float a share of the input's. By default, exactly those
            needed. Where the sites are traced and may outnumber the input's rows, it must be given, or be set by
            `auto_jit` or `fit_capacities`.
        indice_key: a str or int under which the plan is kept, for an inverse convolution to restore the input's sites.
        count_inactive: divides by the number of taps instead, as a dense pool would.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [3], [8]]), [[0], [1], [4]])
        >>> print(nn.AvgPool(2)(x).features[:, 0])
        [2. 8.]
    """

    def __init__(self, kernel_size: Ints, *, count_inactive: bool = False, **as_max_pool: Unpack[_AsMaxPool]) -> None:
        super().__init__(kernel_size, **as_max_pool)
        self.count_inactive = bool(count_inactive)

    def _reduce(self, features: jax.Array, plan: Plan) -> jax.Array:
        return avg_pool(features, plan, count_inactive=self.count_inactive)


class UpsamplingNearest(SparseModule, GeneratingModule):
    """Gives each fine site the features of its parent, `site // scale_factor`, or zeros if that is absent.

    Args:
        scale_factor: an int, or one for each axis.
        capacity: the output's rows, padding included, or as a float a share of the input's. By default, exactly those
            needed. Where the sites are traced it must be given, or be set by `auto_jit` or `fit_capacities`.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [3], [8]]), [[0], [1], [4]])
        >>> print(nn.UpsamplingNearest(2)(x).features[:, 0])
        [1. 1. 3. 3. 8. 8.]
    """

    def __init__(self, scale_factor: Ints, *, capacity: Capacity = None) -> None:
        self.scale_factor = _any_axes("scale_factor", scale_factor, 1)
        self.capacity = capacities.checked(capacity)

    @scoped
    def __call__(
        self, x: SparseTensor, mask: ArrayLike | None = None, plan: Plan | None = None, out_grid: Grid | None = None
    ) -> SparseTensor:
        """Features `[rows out, C]`, by default on every child of every site.

        Args:
            x: has features `[rows in, C]`.
            mask: bool `[rows in]`, where a parent whose entry is false counts as absent, or `[rows in, children]`,
                where it does so for that child. A child's number has the first axis fastest.
            plan: a transposed plan from the sites of `x`, whose size and stride are `scale_factor`.
            out_grid: the output's sites and rows, in place of the children. Not with `plan`.
        """
        grid = tensor_argument(x).grid
        window = factor_window("scale_factor", self.scale_factor, grid.ndim)
        mask = None if mask is None else checked_mask(mask, grid, window)
        features = x.features if mask is None or mask.ndim == 2 else jnp.where(mask[:, None], x.features, 0)
        sites_are_given = plan is not None or out_grid is not None

        def build() -> Plan:
            fine = refine(grid, window.stride, mask=mask, capacity=self._claim()) if out_grid is None else out_grid
            return window_plan(grid, window, True, 0, None, fine)

        plan, x = find_plan(x, build, window, indice_key=None, plan=plan, out_grid=out_grid, transposed=True)
        plan_ready(self, plan)
        copies = sum_pool(features, plan)
        if sites_are_given and mask is not None and mask.ndim == 2:
            rows, _ = parent_rows(plan.out_grid, grid, window.stride, mask)
            copies = finish_rows(jnp.where(rows[:, None] >= 0, copies, 0), plan.out_grid)
        return on_output(copies, plan, x)


class GlobalPool(SparseModule):
    """Reduces each sample's active rows to one: see `sparsejax.global_pool`.

    Args:
        reduce: `"mean"`, `"sum"`, `"max"`, `"min"` or `"first"`, which is the sample's lowest row.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [3], [8]]), [[0], [1], [4]])
        >>> print(nn.GlobalPool("sum")(x))
        [[12.]]
    """

    def __init__(self, reduce: str = "mean") -> None:
        self.reduce = arguments.choice("reduce", reduce, REDUCTIONS)

    @scoped
    def __call__(self, x: SparseTensor) -> jax.Array:
        """The array `[batch_size, C]`, with zeros for a sample that has no active row.

        Args:
            x: has features `[capacity, C]`.
        """
        return global_pool(x, self.reduce)
