"""What every norm does: one pass measures its rows, and another scales and shifts them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from sparsejax import _kernels
from sparsejax._core import arguments
from sparsejax._core.affine import Affine, Pair, Statistics
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.faults import Record
from sparsejax._core.pytree import PyTree, static
from sparsejax._core.sample_rows import SampleRows
from sparsejax._core.tracing import mesh_jit
from sparsejax._values.grid import Grid, sample_rows
from sparsejax.backends._settings import Settings

# Adds up the sums `[S, C]` that belong to one statistic, such as those of a group's channels, and gives each the total.
Pool: TypeAlias = Callable[[Pair], Pair]


class Method(NamedTuple):
    """The static side of a norm. `pool` is hashable, and `None` if the statistics carry their own gradient."""

    pool: Pool | None
    by_sample: bool
    epsilon: float
    settings: Settings

    def rows_of(self, grid: Grid) -> SampleRows:
        return sample_rows(grid) if self.by_sample and grid.batch_size > 1 else SampleRows(grid.mask)


class Parameters(NamedTuple):
    scale: jax.Array | None  # [C]
    bias: jax.Array | None  # [C]


def checked_parameters(scale: ArrayLike | None, bias: ArrayLike | None, channels: int) -> Parameters:
    return Parameters(
        None if scale is None else arguments.floats("scale", scale, (channels,)),
        None if bias is None else arguments.floats("bias", bias, (channels,)),
    )


def unpooled(sums: Pair) -> Pair:
    return sums


def given_statistics(mean: jax.Array, var: jax.Array, dtype: DTypeLike) -> Statistics:
    mean, var = (each.astype(accumulator_dtype(dtype))[None] for each in (mean, var))
    centre = lax.stop_gradient(mean)
    return Statistics(centre, mean - centre, var, jnp.ones_like(var))


@mesh_jit("method")
def measured_statistics(features: jax.Array, grid: Grid, method: Method, own: Statistics | None = None) -> Statistics:
    """They carry no gradient, since `Normalising` allows for it. `own` are the features' moments, if they are known."""
    assert method.pool is not None
    if own is None:
        own = _kernels.moments(lax.stop_gradient(features), grid._fault, method.rows_of(grid), settings=method.settings)
    return own if method.pool is unpooled else _joined(own, method.pool)


def shared_statistics(
    features: jax.Array, grid: Grid, method: Method, moments: Statistics | None, pool: Pool
) -> Statistics:
    """Those of several devices, with their gradient.

    A derivative's rule cannot do this pooling: JAX may trace it after the mapped axis has lost its name.
    """
    method = method._replace(pool=unpooled)
    own = Affine(features, measured_statistics(features, grid, method, moments))
    return _joined(_as_measured(method, own, grid._fault, method.rows_of(grid)), pool)


def _joined(own: Statistics, pool: Pool) -> Statistics:
    count, total = pool(lax.stop_gradient((own.size, own.size * own.centre)))
    share = 1 / jnp.maximum(count, 1)
    centre = jnp.where(count > 0, total * share, total)  # the choice keeps it from fusing, unrounded, into a difference
    # Each part has its own centre, so its moments are first moved to a common one.
    offset = jnp.where(own.size > 0, own.centre - centre + own.drift, 0)
    sums = pool((own.size * offset, own.size * (own.var + jnp.square(offset))))
    return Statistics.about(centre, sums[0] * share, sums[1] * share, count)


class Normalising(PyTree):
    """A norm's second pass, as a `Finish`. Its result has the features' dtype."""

    features: jax.Array
    statistics: Statistics
    parameters: Parameters
    method: Method = static()

    def __call__(
        self, grid: Grid, residual: jax.Array | None, activation: str, after: jax.Array | None = None
    ) -> jax.Array:
        wide = accumulator_dtype(self.features.dtype)
        scale, bias = (None if each is None else each.astype(wide) for each in self.parameters)
        affine = Affine(
            self.features, self.statistics, scale, bias, residual, activation=activation, epsilon=self.method.epsilon
        )
        return _compiled(self.method, affine, after, grid._fault, self.method.rows_of(grid))


@mesh_jit("method")
def _compiled(method: Method, affine: Affine, after: jax.Array | None, fault: Record, rows: SampleRows) -> jax.Array:
    return _normalised(method, affine, after, fault, rows)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _normalised(method: Method, affine: Affine, after: jax.Array | None, fault: Record, rows: SampleRows) -> jax.Array:
    return _kernels.normalise(affine, after, fault, rows, settings=method.settings)


@_normalised.defjvp
def _normalised_jvp(method: Method, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Pair:
    """One kernel reads the features' tangent, so that its transpose writes their whole gradient in one pass."""
    (affine, after, fault, rows), change = primals, tangents[0]
    if method.pool is not None:  # only a second derivative has a use for this
        affine = dataclasses.replace(affine, statistics=_as_measured(method, affine, fault, rows))
    result = _kernels.normalise(affine, after, fault, rows, settings=method.settings)

    kept = affine.kept(result), fault, rows
    direct, moved = _kernels.row_change((change.features, change.residual), *kept, settings=method.settings)
    if method.pool is None:
        reciprocal = affine.reciprocal_spread()
        moved = change.statistics.drift * reciprocal, change.statistics.var * (jnp.square(reciprocal) / 2)
    else:
        moved = method.pool(moved)
    # A change of the mean or of the spread does what the opposite change of the bias or of the scale would.
    bias, scale = (
        -affine.scaled(statistic) if own is None else own[None] - affine.scaled(statistic)
        for own, statistic in zip((change.bias, change.scale), moved, strict=True)
    )
    return result, direct + _kernels.affine_change((bias, scale), *kept, settings=method.settings)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_measured(method: Method, affine: Affine, fault: Record, rows: SampleRows) -> Statistics:
    """The same statistics, which now follow the features."""
    return affine.statistics


@_as_measured.defjvp
def _as_measured_jvp(
    method: Method, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Statistics, Statistics]:
    assert method.pool is not None
    (affine, fault, rows), statistics = primals, _as_measured(method, *primals)
    plain = Affine(affine.features, statistics, epsilon=1.0)  # it cancels, and keeps a variance of 0 harmless
    _, moved = _kernels.row_change((tangents[0].features, None), plain, fault, rows, settings=method.settings)
    (mean, spread), reciprocal, still = method.pool(moved), plain.reciprocal_spread(), jnp.zeros_like
    change = Statistics(still(statistics.centre), mean / reciprocal, 2 * spread / reciprocal**2, still(statistics.size))
    return statistics, change
