"""Pooling and upsampling."""

import dataclasses

import jax
from flax import linen

from sparsejax import nn
from sparsejax._core.arguments import ArrayLike, Ints
from sparsejax._core.capacities import Capacity
from sparsejax._values.grid import Grid
from sparsejax._values.plan import Plan
from sparsejax._values.tensor import Key, SparseTensor
from sparsejax.linen._twin import fields_of, run_twin


class _Pool(linen.Module):
    kernel_size: Ints
    _: dataclasses.KW_ONLY
    stride: Ints | None = None
    padding: Ints = 0
    dilation: Ints = 1
    capacity: Capacity = None
    indice_key: Key | None = None

    def __call__(self, x: SparseTensor, *, plan: Plan | None = None, out_grid: Grid | None = None) -> SparseTensor:
        """Features `[rows out, C]` on the sites that `x` reaches.

        Args:
            x: has features `[rows in, C]`.
            plan: a plan of the layer's geometry from the sites of `x`, to run in place of building one.
            out_grid: the output's sites and rows, in place of those that the layer would generate. Not with `plan`.
        """
        kind = AvgPool if isinstance(self, AvgPool) else MaxPool
        return run_twin(self, getattr(nn, kind.__name__)(**fields_of(self, kind)), x, plan=plan, out_grid=out_grid)


class MaxPool(_Pool):
    """The maximum of each window's active inputs. See `sparsejax.nn.MaxPool`.

    Args:
        kernel_size, stride, padding, dilation: each an int, or one for each axis. `stride` is by default `kernel_size`.
        capacity: the output's rows, or as a float a share of the input's. `fit_capacities` overrides it.
        indice_key: a str or int under which the output keeps the plan, for a `SparseInverseConv` to run backwards.
        parent, name: as for any Linen module.
    """


class AvgPool(_Pool):
    """The mean of each window's active inputs. See `sparsejax.nn.AvgPool`.

    Args:
        kernel_size, stride, padding, dilation: each an int, or one for each axis. `stride` is by default `kernel_size`.
        capacity: the output's rows, or as a float a share of the input's. `fit_capacities` overrides it.
        indice_key: a str or int under which the output keeps the plan, for a `SparseInverseConv` to run backwards.
        count_inactive: divides by the number of taps instead, as a dense pool would.
        parent, name: as for any Linen module.
    """

    _: dataclasses.KW_ONLY
    count_inactive: bool = False


class UpsamplingNearest(linen.Module):
    """Gives each fine site the features of its parent. See `sparsejax.nn.UpsamplingNearest`.

    Args:
        scale_factor: an int, or one for each axis.
        capacity: the output's rows, or as a float a share of the input's. `fit_capacities` overrides it.
        parent, name: as for any Linen module.
    """

    scale_factor: Ints
    _: dataclasses.KW_ONLY
    capacity: Capacity = None

    def __call__(
        self, x: SparseTensor, *, mask: ArrayLike | None = None, plan: Plan | None = None, out_grid: Grid | None = None
    ) -> SparseTensor:
        """Features `[rows out, C]`, by default on every child of every site.

        Args:
            x: has features `[rows in, C]`.
            mask: bool `[rows in]`, where a parent whose entry is false counts as absent, or `[rows in, children]`,
                where it does so for that child. A child's number has the first axis fastest.
            plan: a transposed plan from the sites of `x`, whose size and stride are `scale_factor`.
            out_grid: the output's sites and rows, in place of the children. Not with `plan`.
        """
        twin = nn.UpsamplingNearest(self.scale_factor, capacity=self.capacity)
        return run_twin(self, twin, x, mask=mask, plan=plan, out_grid=out_grid)


class GlobalPool(linen.Module):
    """Reduces each sample's active rows to one. See `sparsejax.global_pool`.

    Args:
        reduce: `"mean"`, `"sum"`, `"max"`, `"min"` or `"first"`, which is the sample's lowest row.
        parent, name: as for any Linen module.
    """

    reduce: str = "mean"

    def __call__(self, x: SparseTensor) -> jax.Array:
        """The array `[batch_size, C]`.

        Args:
            x: has features `[capacity, C]`.
        """
        return nn.GlobalPool(self.reduce)(x)
