"""What every norm does: one pass measures its rows, and another scales and shifts them."""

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
from sparsejax._core.sample_rows import SampleRows
from sparsejax._core.tracing import mesh_jit
from sparsejax._values.grid import Grid, sample_rows
from sparsejax.backends._settings import Settings

# Adds up the sums `[S, C]` that belong to one statistic, such as those of several devices, and gives each the total.
Pool: TypeAlias = Callable[[Pair], Pair]


class Method(NamedTuple):
    """The static side of a norm. `pool` is hashable, and `None` if the statistics do not come from the rows."""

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
def measured_statistics(features: jax.Array, grid: Grid, method: Method) -> Statistics:
    """They carry no gradient, since `normalised` allows for it."""
    assert method.pool is not None
    own = _kernels.moments(lax.stop_gradient(features), grid._fault, method.rows_of(grid), settings=method.settings)
    if method.pool is unpooled:
        return own
    count, total = method.pool((own.size, own.size * own.centre))
    share = 1 / jnp.maximum(count, 1)
    centre = jnp.where(count > 0, total * share, total)  # the choice keeps it from fusing, unrounded, into a difference
    # Each part has its own centre, so its moments are first moved to a common one.
    offset = jnp.where(own.size > 0, own.centre - centre + own.drift, 0)
    sums = method.pool((own.size * offset, own.size * (own.var + jnp.square(offset))))
    return Statistics.about(centre, sums[0] * share, sums[1] * share, count)


@mesh_jit("method", "activation")
def normalised(
    features: jax.Array,
    statistics: Statistics,
    parameters: Parameters,
    method: Method,
    grid: Grid,
    residual: jax.Array | None,
    activation: str,
) -> jax.Array:
    """`activation((features - mean) / sqrt(var + epsilon) * scale + bias + residual)`, in the features' dtype."""
    return _normalised(
        method, activation, features, residual, statistics, parameters, grid._fault, method.rows_of(grid)
    )


def _coefficients(method: Method, count: jax.Array, drift: jax.Array, var: jax.Array, parameters: Parameters) -> Pair:
    """The scale and shift that turn `x` into `(x - drift) / sqrt(var + epsilon) * scale + bias`."""
    scale = lax.rsqrt(jnp.where(count > 0, var + method.epsilon, 1))
    if parameters.scale is not None:
        scale = scale * parameters.scale.astype(var.dtype)[None]
    shift = -drift * scale
    return scale, shift if parameters.bias is None else shift + parameters.bias.astype(var.dtype)[None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _normalised(
    method: Method,
    activation: str,
    features: jax.Array,
    residual: jax.Array | None,
    statistics: Statistics,
    parameters: Parameters,
    fault: Record,
    rows: SampleRows,
) -> jax.Array:
    scale, shift = _coefficients(method, statistics.size, statistics.drift, statistics.var, parameters)
    affine = Affine(features, statistics.centre, scale, shift, residual, activation=activation)
    return _kernels.normalise(features, affine.centre, affine.epilogue(fault), rows, settings=method.settings)


@_normalised.defjvp
def _normalised_jvp(method: Method, activation: str, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Pair:
    """One kernel reads the features' tangent, so that its transpose writes their whole gradient in one pass."""
    features, residual, statistics, parameters, fault, rows = primals
    if method.pool is not None:
        statistics = _as_measured(method, features, statistics, fault, rows)
    (scale, shift), follow = jax.linearize(
        functools.partial(_coefficients, method, statistics.size), statistics.drift, statistics.var, parameters
    )
    affine = Affine(features, statistics.centre, scale, shift, residual, activation=activation)
    result = _kernels.normalise(features, affine.centre, affine.epilogue(fault), rows, settings=method.settings)

    kept = affine.kept(result), fault, rows
    direct, sums = _kernels.row_change(tangents[:2], *kept, settings=method.settings)
    moved = tangents[2] if method.pool is None else _statistics_change(method.pool, statistics, sums)
    scale_change, shift_change = follow(moved.drift, moved.var, tangents[3])
    return result, direct + _kernels.affine_change((shift_change, scale_change), *kept, settings=method.settings)


def _statistics_change(pool: Pool, statistics: Statistics, sums: Pair) -> Statistics:
    """From the sums of the features' change, and of that times `features - centre`."""
    total, weighted = pool((sums[0], sums[1] - statistics.drift * sums[0]))
    share, still = 1 / jnp.maximum(statistics.size, 1), jnp.zeros_like
    return Statistics(still(statistics.centre), total * share, 2 * weighted * share, still(statistics.size))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_measured(
    method: Method, features: jax.Array, statistics: Statistics, fault: Record, rows: SampleRows
) -> Statistics:
    """The same statistics, which now follow the features. Only a second derivative has a use for that."""
    return statistics


@_as_measured.defjvp
def _as_measured_jvp(
    method: Method, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Statistics, Statistics]:
    assert method.pool is not None
    (features, _, fault, rows), statistics = primals, _as_measured(method, *primals)
    centred = Affine(features, statistics.centre, jnp.ones_like(statistics.var), jnp.zeros_like(statistics.var))
    sums = _kernels.affine_slopes(tangents[0], centred, fault, rows, settings=method.settings)
    return statistics, _statistics_change(method.pool, statistics, sums)
