"""Normalisation over the active rows of a batch."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from sparsejax._core import arguments
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.tracing import mesh_jit
from sparsejax._values.grid import Grid
from sparsejax._values.tensor import SparseTensor, floating_tensor

Statistics = tuple[jax.Array, jax.Array]
Sums = tuple[jax.Array, jax.Array]


def batch_norm(
    x: SparseTensor,
    *,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    running: tuple[ArrayLike, ArrayLike] | None = None,
    use_running_average: bool = False,
    momentum: float = 0.99,
    epsilon: float = 1e-5,
    axis_name: Hashable | None = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
) -> tuple[SparseTensor, Statistics | None]:
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, with each channel's statistics over the batch's active rows.

    Args:
        x: a tensor with float features `[capacity, C]`. The arithmetic is float32 or wider.
        scale: floats `[C]`, by default ones.
        bias: floats `[C]`, by default zeros.
        running: the running `(mean, var)`, each floats `[C]`. By default none are kept.
        use_running_average: whether to normalise with `running`, as in inference. By default, with the batch's own
            statistics.
        momentum: a static number, by default 0.99. A running statistic becomes `momentum * old + (1 - momentum) * new`.
        epsilon: a static number added to the variance, by default 1e-5.
        axis_name: the name of a `vmap` or `shard_map` axis. The statistics are then over the active rows of all the
            tensors along it. By default they are over `x` alone.
        axis_index_groups: splits that axis into groups that each have their own statistics, such as `[[0, 1], [2, 3]]`.
            Each index appears once. By default there is one group.

    Returns:
        The normalised tensor, with the grid, plans and dtype of `x`, and the new running `(mean, var)`, or `None`
        without `running`. The running variance takes the batch's unbiased variance. Both stay as they were with
        `use_running_average`, or if the batch has fewer than two active rows, is not finite or has a fault.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [5], [9]]), [[7], [2], [3]], mask=[True, True, False])
        >>> y, (mean, var) = sj.batch_norm(x, running=(jnp.zeros(1), jnp.zeros(1)), momentum=0.5, epsilon=0)
        >>> print(y.features[:, 0].round(3))  # the active rows have mean 3 and variance 4, or 8 unbiased
        [-1.  1.  0.]
        >>> mean.tolist(), var.tolist()
        ([1.5], [4.0])
    """
    channels = floating_tensor("x", x).features.shape[1:]
    scale, bias = affine_arguments(scale, bias, *channels)
    if running is not None:
        mean, var = running
        running = (
            arguments.floats("running mean", mean, channels),
            arguments.floats("running var", var, channels),
        )
    elif use_running_average:
        raise ValueError("use_running_average=True needs running=(mean, var); got None")
    features, running = _batch_norm(
        x.features,
        x.grid,
        scale,
        bias,
        running,
        bool(use_running_average),
        arguments.number("momentum", momentum, 0, 1),
        arguments.number("epsilon", epsilon, 0),
        tuple(axis_name) if isinstance(axis_name, list) else axis_name,
        index_groups(axis_index_groups),
    )
    return x.with_features(features), running


def affine_arguments(
    scale: ArrayLike | None, bias: ArrayLike | None, channels: int
) -> tuple[jax.Array | None, jax.Array | None]:
    return (
        None if scale is None else arguments.floats("scale", scale, (channels,)),
        None if bias is None else arguments.floats("bias", bias, (channels,)),
    )


def index_groups(groups: object) -> tuple[tuple[int, ...], ...] | None:
    if groups is None:
        return None
    if not isinstance(groups, Sequence | np.ndarray) or not all(np.ndim(group) == 1 for group in groups):
        raise TypeError(f"axis_index_groups must be a sequence of sequences of indices; got {groups!r}")
    return tuple(tuple(arguments.integer("axis_index_groups", index, 0) for index in group) for group in groups)


@mesh_jit("use_running_average", "momentum", "epsilon", "axis_name", "groups")
def _batch_norm(
    features: jax.Array,
    grid: Grid,
    scale: jax.Array | None,
    bias: jax.Array | None,
    running: Statistics | None,
    use_running_average: bool,
    momentum: float,
    epsilon: float,
    axis_name: Hashable | None,
    groups: tuple[tuple[int, ...], ...] | None,
) -> tuple[jax.Array, Statistics | None]:
    dtype = accumulator_dtype(features.dtype)
    active = grid.mask[:, None]
    values = jnp.where(active, features.astype(dtype), 0)
    if use_running_average:
        assert running is not None
        centre, var = (statistic.astype(dtype) for statistic in running)
        centred, drift = values - centre[None], jnp.zeros_like(centre)
    else:
        pool = functools.partial(_pool, axis_name=axis_name, groups=groups)
        # A fault's NaN enters the sum, so that it reaches the other devices too.
        rows, total = pool((grid.count, Epilogue(grid._fault).finish(values.sum(0))))
        share = 1 / jnp.maximum(rows, 1).astype(dtype)
        # Moments about a first estimate of the mean stay accurate however large that mean is.
        centre = lax.stop_gradient(total * share)
        centred = jnp.where(active, values - centre[None], 0)
        drift, square = (moment * share for moment in pool((centred.sum(0), jnp.square(centred).sum(0))))
        var = square - jnp.square(drift)
        var -= lax.stop_gradient(jnp.minimum(var, 0))  # rounding may leave it just below zero
        if running is not None:
            unbiased = var * (1 + 1 / jnp.maximum(rows - 1, 1).astype(dtype))
            running = _updated(running, lax.stop_gradient((centre + drift, unbiased)), rows, momentum)

    epilogue = normalising_epilogue(grid, drift, var + epsilon, scale, bias, features.dtype)
    return epilogue.finish(centred, grid.mask), running


def normalising_epilogue(
    grid: Grid, mean: jax.Array, var: jax.Array, scale: jax.Array | None, bias: jax.Array | None, dtype: DTypeLike
) -> Epilogue:
    """Finishes `x` as `(x - mean) / sqrt(var) * scale + bias`, for statistics `[..., C]`."""
    factor = lax.rsqrt(var)
    if scale is not None:
        factor = factor * lax.broadcast_to_rank(scale.astype(var.dtype), var.ndim)
    shift = -mean * factor
    if bias is not None:
        shift = shift + lax.broadcast_to_rank(bias.astype(var.dtype), var.ndim)
    return Epilogue(grid._fault, factor, shift, dtype=dtype)


def _updated(running: Statistics, batch: Statistics, rows: jax.Array, momentum: float) -> Statistics:
    usable = (rows >= 2) & jnp.isfinite(batch[1].sum())  # a mean that is not finite spoils the variance too
    mean, var = (
        jnp.where(usable, momentum * old + (1 - momentum) * new.astype(old.dtype), old)
        for old, new in zip(running, batch, strict=True)
    )
    return mean, var


def _pool(sums: Sums, axis_name: Hashable | None, groups: tuple[tuple[int, ...], ...] | None) -> Sums:
    if axis_name is None:
        return sums
    if groups is None:
        return lax.psum(sums, axis_name)
    size = lax.axis_size(axis_name)
    if sorted(index for group in groups for index in group) != list(range(size)):
        raise ValueError(f"axis_index_groups must hold each index below {size} once; got {groups}")
    group_of = np.empty(size, np.int32)
    for number, group in enumerate(groups):
        group_of[list(group)] = number
    # psum has no groups under vmap or shard_map.
    ours = jnp.asarray(group_of)[lax.axis_index(axis_name)] == group_of
    gathered = lax.all_gather(sums, axis_name)
    return jax.tree.map(lambda each: jnp.where(ours.reshape(-1, *[1] * (each.ndim - 1)), each, 0).sum(0), gathered)
