"""Pooling over a plan's windows."""

import jax
import jax.numpy as jnp

from sparsejax import _kernels
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.tracing import mesh_jit
from sparsejax._ops.conv import feature_rows, run_conv
from sparsejax._values.plan import Plan, single_plan
from sparsejax.backends._settings import Settings, requested_settings


def max_pool(features: ArrayLike, plan: Plan, *, backend: str | None = None) -> jax.Array:
    """The maximum of each window's active inputs, or 0 if it has none. A tie sends the gradient to the first tap.

    `features [plan.in_grid.capacity, C]` give `[plan.out_grid.capacity, C]`, in the same dtype.
    """
    return _max_pool(_checked(features, plan), plan, requested_settings(backend))


def sum_pool(features: ArrayLike, plan: Plan, *, backend: str | None = None) -> jax.Array:
    """The sum of each window's active inputs, with the shapes of `max_pool`. On a transposed plan it upsamples."""
    return _sum_pool(_checked(features, plan), plan, requested_settings(backend))


def avg_pool(features: ArrayLike, plan: Plan, *, count_inactive: bool = False, backend: str | None = None) -> jax.Array:
    """The mean of each window's active inputs, or 0 if it has none, with the shapes of `max_pool`.

    With `count_inactive` the sum is divided by the whole window's volume instead, padding included.
    """
    return _avg_pool(_checked(features, plan), plan, requested_settings(backend), bool(count_inactive))


def _checked(features: ArrayLike, plan: Plan) -> jax.Array:
    return feature_rows("features", features, single_plan("plan", plan).in_grid.capacity, "C")


@mesh_jit("settings")
def _sum_pool(features: jax.Array, plan: Plan, settings: Settings) -> jax.Array:
    """A depthwise convolution with ones."""
    channels = features.shape[1]
    ones = jnp.ones((plan._window.taps, 1, channels), features.dtype)
    return run_conv(features, ones, None, plan, max(channels, 1), settings)


@mesh_jit("settings", "count_inactive")
def _avg_pool(features: jax.Array, plan: Plan, settings: Settings, count_inactive: bool) -> jax.Array:
    wide = features.astype(accumulator_dtype(features.dtype))
    total = _sum_pool(wide, plan, settings)
    if count_inactive:
        return (total / plan._window.taps).astype(features.dtype)
    counts = _sum_pool(jnp.ones((len(wide), 1), wide.dtype), plan, settings)
    return (total / jnp.maximum(counts, 1)).astype(features.dtype)


@mesh_jit("settings")
def _max_pool(features: jax.Array, plan: Plan, settings: Settings) -> jax.Array:
    return _kernels.max_pool(features, plan.out_grid._fault, plan._edges, settings=settings, with_winners=False)[0]
