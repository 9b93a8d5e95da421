"""Normalisation within each sample."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core import arguments
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.tracing import mesh_jit
from sparsejax._ops.batch_norm import affine_arguments, normalising_epilogue
from sparsejax._ops.samples import sample_tiles
from sparsejax._values.grid import Grid
from sparsejax._values.tensor import SparseTensor, floating_tensor


def group_norm(
    x: SparseTensor,
    num_groups: int,
    *,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
) -> SparseTensor:
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, with statistics for each sample and group of channels.

    Only active rows count, and no sample affects another.

    Args:
        x: a tensor with float features `[capacity, C]`. The arithmetic is float32 or wider.
        num_groups: the number of groups, each a run of consecutive channels. It divides `C`.
        scale: floats `[C]`, by default ones.
        bias: floats `[C]`, by default zeros.
        epsilon: a static number added to the variance, by default 1e-5.

    Returns:
        The normalised tensor, with the grid, plans and dtype of `x`, and zeros in the padding.
    """
    channels = floating_tensor("x", x).features.shape[1]
    groups, epsilon = group_count(num_groups, channels), arguments.number("epsilon", epsilon, 0)
    return x.with_features(_group_norm(x.features, x.grid, *affine_arguments(scale, bias, channels), groups, epsilon))


def group_count(num_groups: int, channels: int) -> int:
    groups = arguments.integer("num_groups", num_groups, 1)
    if channels % groups:
        raise ValueError(f"num_groups={groups} must divide the {channels} channels")
    return groups


@mesh_jit("groups", "epsilon")
def _group_norm(
    features: jax.Array, grid: Grid, scale: jax.Array | None, bias: jax.Array | None, groups: int, epsilon: float
) -> jax.Array:
    if not features.size:
        return features
    tiles = sample_tiles(grid)

    def mean(tiled: jax.Array) -> jax.Array:
        by_group = tiles.mean(tiled).reshape(grid.batch_size, groups, -1)
        return jnp.broadcast_to(by_group.mean(2, keepdims=True), by_group.shape).reshape(grid.batch_size, -1)

    # Moments about a first estimate of the mean stay accurate however large that mean is.
    values = tiles.gather(features)
    centred = jnp.where(tiles.filled, values - tiles.spread(mean(lax.stop_gradient(values))), 0)
    drift = mean(centred)
    var = mean(jnp.square(centred)) - jnp.square(drift)
    var -= lax.stop_gradient(jnp.minimum(var, 0))  # rounding may leave it just below zero

    var = jnp.where(tiles.counts[:, None] > 0, var + epsilon, 1)
    by_sample = normalising_epilogue(grid, drift, var, scale, bias, features.dtype)
    scale, shift = jax.tree.map(tiles.spread, (by_sample.scale, by_sample.shift))
    by_tile = dataclasses.replace(by_sample, scale=scale, shift=shift)
    return tiles.scatter(by_tile.finish(centred), grid.capacity)
