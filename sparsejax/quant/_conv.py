"""Convolutions on int8 codes, where `real = code * scale`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core import arguments
from sparsejax._core.arguments import INT32_MAX, ArrayLike
from sparsejax._core.edges import Edges, pair_taps
from sparsejax._core.tracing import is_concrete, numpy_for
from sparsejax._ops.conv import check_kernel_inputs, checked_groups, lattice_options, lattice_route
from sparsejax._ops.samples import sample_counts
from sparsejax._values.grid import Grid
from sparsejax._values.plan import Plan, single_plan
from sparsejax.backends import _kernels
from sparsejax.backends._options import Options
from sparsejax.backends._requantize import ACTIVATIONS, requantize_rows

_LARGEST_PRODUCT = 128**2
MOST_PRODUCTS = INT32_MAX // _LARGEST_PRODUCT  # in one sum
_LARGEST_FACTOR = np.float32(2**60)  # any sum times this is finite, and saturates unless it is 0


def conv_bias_activation(
    codes: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None,
    plan: Plan,
    *,
    in_scale: ArrayLike,
    kernel_scale: ArrayLike,
    out_scale: ArrayLike | None,
    activation: str = "identity",
    groups: int = 1,
    backend: str | None = None,
) -> jax.Array:
    """`round(activation((sums + bias) * in_scale * kernel_scale) / out_scale)`, with the exact sums of `conv`.

    The one rounding is half away from zero, into [-128, 127]. Integers have no NaN, so `check` the plan.

    Args:
        codes: int8 `[plan.in_grid.capacity, I]`.
        kernel: int8 `[*plan.kernel_size, I // groups, O]`.
        bias: int32 `[O]` at the scale `in_scale * kernel_scale`, or `None`.
        plan: any plan.
        in_scale, kernel_scale, out_scale: positive and finite. `kernel_scale` is a number or `[O]`.
            `out_scale=None` asks for `sums + bias` itself.
        activation: `"identity"`, `"relu"` or `"h_swish"`.
        groups, backend: as in `conv`. Every backend gives the same integers.

    Returns:
        `[plan.out_grid.capacity, O]`, int8 or for `out_scale=None` int32, with zeros in the padding.
    """
    scales = in_scale, kernel_scale, out_scale
    return _checked_run((), codes, kernel, bias, single_plan("plan", plan), scales, activation, groups, backend)


def batch_conv_bias_activation(
    codes: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None,
    plan: Plan,
    *,
    in_scale: ArrayLike,
    kernel_scale: ArrayLike,
    out_scale: ArrayLike | None,
    activation: str = "identity",
    groups: int = 1,
    backend: str | None = None,
) -> jax.Array:
    """`conv_bias_activation` with a kernel for each sample: int8 `[batch_size, *plan.kernel_size, I // groups, O]`."""
    samples, scales = (single_plan("plan", plan).in_grid.batch_size,), (in_scale, kernel_scale, out_scale)
    return _checked_run(samples, codes, kernel, bias, plan, scales, activation, groups, backend)


def _checked_run(
    samples: tuple[int, ...],
    codes: Any,
    kernel: Any,
    bias: Any,
    plan: Plan,
    scales: tuple[Any, Any, Any],
    activation: str,
    groups: int,
    backend: str | None,
) -> jax.Array:
    codes = _typed("codes", codes, np.int8, (plan.in_grid.capacity, "I"))
    kernel = _typed("kernel", kernel, np.int8, (*samples, *plan.kernel_size, "I // groups", "O"))
    inputs, outputs = kernel.shape[-2:]
    groups = checked_groups(groups, codes.shape[1], outputs)
    check_kernel_inputs(kernel, groups, "codes", codes)
    bias = np.zeros(outputs, np.int32) if bias is None else _typed("bias", bias, np.int32, (outputs,))
    _check_range(kernel.shape, math.prod(plan.kernel_size) * inputs, bias)
    finish = arguments.choice("activation", activation, ACTIVATIONS)
    if scales[2] is None and finish != "identity":
        raise ValueError(f"activation must be 'identity' with out_scale=None, which gives the sums; got {finish!r}")
    options = lattice_options(plan, backend, groups=groups)
    return _run(codes, kernel, bias, _factors(*scales, outputs), plan, options, "sums" if scales[2] is None else finish)


def _typed(name: str, value: ArrayLike, dtype: type, shape: tuple[int | str, ...]) -> Any:
    if (got := arguments.array(name, value).dtype) != dtype:
        raise TypeError(f"{name} must be {np.dtype(dtype)}; got {got}")
    return arguments.array(name, value, shape)


def _check_range(kernel_shape: tuple[int, ...], products: int, bias: Any) -> None:
    if products > MOST_PRODUCTS:
        raise ValueError(
            f"kernel {list(kernel_shape)} sums {products} products for each output, which could overflow int32; "
            f"the most is {MOST_PRODUCTS}"
        )
    room = INT32_MAX - products * _LARGEST_PRODUCT
    if is_concrete(bias) and (largest := abs(np.asarray(bias, np.int64)).max(initial=0)) > room:
        raise ValueError(
            f"bias must be within ±{room} for this kernel, or the sums could overflow int32; got {largest}"
        )


def _factors(in_scale: Any, kernel_scale: Any, out_scale: Any, outputs: int) -> Any:
    """float32 `[2, O]`: from a sum to its real value, and to its code."""
    given = [("in_scale", in_scale, ()), ("kernel_scale", kernel_scale, (outputs,))]
    given.append(("out_scale", 1 if out_scale is None else out_scale, ()))
    scales = [_scale(*each) for each in given]
    xp = numpy_for(scales)
    inward, weights, outward = (xp.broadcast_to(scale, (outputs,)) for scale in scales)
    with np.errstate(over="ignore"):
        to_real = inward * weights
        if xp is jnp:
            # Without the barrier XLA multiplies by the reciprocal, which moves ties.
            to_real, outward = lax.optimization_barrier((to_real, outward))
        return xp.minimum(xp.stack([to_real, to_real / outward]), _LARGEST_FACTOR)


def _scale(name: str, value: ArrayLike, other_shape: tuple[int, ...]) -> Any:
    value = arguments.reals(name, value)
    if value.shape not in ((), other_shape):
        allowed = f"a number or {list(other_shape)}" if other_shape else "a number"
        raise ValueError(f"{name} must be {allowed}; got shape {list(value.shape)}")
    with np.errstate(over="ignore"):
        scale = numpy_for(value).asarray(value).astype(np.float32)
    if is_concrete(scale) and not ((scale > 0) & (scale < np.inf)).all():
        raise ValueError(f"{name} must be positive and finite in float32; got {value}")
    return scale


@functools.partial(jax.jit, static_argnames=("options", "finish"))
def _run(
    codes: jax.Array, kernel: jax.Array, bias: jax.Array, factors: jax.Array, plan: Plan, options: Options, finish: str
) -> jax.Array:
    route, factors = lattice_route(plan), lax.stop_gradient(factors)
    if route.is_trivial(codes, kernel):
        return requantize_rows(jnp.zeros_like(bias)[None], bias, factors, plan.out_grid.mask, finish)
    edges, kernel = route.ahead.edges, kernel.reshape(-1, *kernel.shape[-2:])
    if len(kernel) > len(edges.counts):
        edges, options = _by_sample(edges, plan.out_grid), options._replace(centre=None)
    return _kernels.integer_conv(codes, kernel, bias, factors, edges, options=options, finish=finish)[0]


def _by_sample(edges: Edges, grid: Grid) -> Edges:
    """Gives each sample taps of its own. Slots are sorted by sample, so a line holds each one's pairs together."""
    sizes = jnp.pad(sample_counts(grid), (1, 0))
    slots = jnp.where(pair_taps(edges) < len(edges.counts), edges.target.slots, INT32_MAX)
    bounds = jax.vmap(jnp.searchsorted, (0, None), 1)(slots, jnp.cumsum(sizes, dtype=jnp.int32)).astype(jnp.int32)
    return Edges(
        edges.source, edges.target._replace(schedule=None), jnp.diff(bounds, axis=0).ravel(), bounds[:-1].ravel()
    )
