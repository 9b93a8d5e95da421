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
    """Each channel's maximum over the active inputs in each output's window, or 0 if there are none.

    Inactive sites do not count as zeros, so a maximum may be negative. In a tie, the first tap gets the gradient.

    Args:
        features: floats `[plan.in_grid.capacity, C]`. Padding rows may hold anything.
        plan: the windows. For the usual pool of size `k`, this is `conv_plan(grid, k, stride=k)`.
        backend: a key of `backend_status()`. By default, that of `default_backend`, or else the best for the platform.

    Returns:
        `[plan.out_grid.capacity, C]` in the dtype of `features`, with zeros in the padding. Active rows are NaN if the
        plan has a fault.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [2], [3]]), [[7], [2], [3]])
        >>> plan = sj.conv_plan(x.grid, 2, stride=2)  # sites 2 and 3 share a window
        >>> sj.max_pool(x.features, plan).tolist()
        [[3.0], [1.0]]
    """
    return _max_pool(_checked(features, plan), plan, requested_settings(backend))


def sum_pool(features: ArrayLike, plan: Plan, *, backend: str | None = None) -> jax.Array:
    """Each channel's sum over the active inputs in each output's window.

    On a transposed or inverse plan it upsamples: each fine site gets the sum of the coarse sites that reach it.

    Args:
        features: floats `[plan.in_grid.capacity, C]`. Padding rows may hold anything.
        plan: the windows. For the usual pool of size `k`, this is `conv_plan(grid, k, stride=k)`.
        backend: a key of `backend_status()`. By default, that of `default_backend`, or else the best for the platform.

    Returns:
        `[plan.out_grid.capacity, C]` in the dtype of `features`, with zeros in the padding. Active rows are NaN if the
        plan has a fault.
    """
    return _sum_pool(_checked(features, plan), plan, requested_settings(backend))


def avg_pool(features: ArrayLike, plan: Plan, *, count_inactive: bool = False, backend: str | None = None) -> jax.Array:
    """Each channel's mean over the active inputs in each output's window, or 0 if there are none.

    Args:
        features: floats `[plan.in_grid.capacity, C]`. Padding rows may hold anything.
        plan: the windows. For the usual pool of size `k`, this is `conv_plan(grid, k, stride=k)`.
        count_inactive: whether to divide by the number of taps, as if inactive sites and cells beyond the border held
            zeros. By default the divisor is the number of active inputs.
        backend: a key of `backend_status()`. By default, that of `default_backend`, or else the best for the platform.

    Returns:
        `[plan.out_grid.capacity, C]` in the dtype of `features`, with zeros in the padding. Active rows are NaN if the
        plan has a fault.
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
