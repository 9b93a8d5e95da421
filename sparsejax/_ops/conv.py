"""The convolution and its kernel's gradient, on a lattice plan."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core import arguments, jax_compat
from sparsejax._core.arguments import ArrayLike
from sparsejax._ops.derivatives import Route, Way, convolve, kernel_gradient
from sparsejax._values.plan import Plan, plan_edges, single_plan
from sparsejax.backends._options import Options, requested_options


def conv(
    features: ArrayLike,
    kernel: ArrayLike,
    plan: Plan,
    *,
    bias: ArrayLike | None = None,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
    backend: str | None = None,
) -> jax.Array:
    """`out[target] = bias + sum of features[source] @ kernel[tap]` over the plan's edges.

    Args:
        features: `[plan.in_grid.capacity, I]`. Padding rows may hold anything.
        kernel: `[*plan.kernel_size, I // groups, O]`, in every direction.
        plan: any plan, so the convolution may be submanifold, strided, transposed or inverse.
        bias: `[O]`, added to every active output row.
        groups: splits the channels into this many independent runs; `I` gives a depthwise convolution.
        precision: as in `jax.lax`.
        backend: see `backend_status`. By default, that of `default_backend` or the best for the platform.

    Returns:
        `[plan.out_grid.capacity, O]` in the promoted dtype of `features` and `kernel`, with zeros in the
        padding. Sums are float32 or wider. Active rows are NaN if the plan has a fault.
    """
    plan = single_plan("plan", plan)
    features = arguments.floats("features", features, (plan.in_grid.capacity, "I"))
    kernel = arguments.floats("kernel", kernel, (*plan.kernel_size, "I // groups", "O"))
    options = _options(plan, groups, precision, backend, features.shape[1], kernel.shape[-1])
    check_kernel_inputs(kernel, options.groups, "features", features)
    if bias is not None:
        bias = arguments.floats("bias", bias, (kernel.shape[-1],))
    return _run_conv(features, kernel, bias, plan, options)


def conv_kernel_grad(
    features: ArrayLike,
    cotangent: ArrayLike,
    plan: Plan,
    *,
    groups: int = 1,
    precision: lax.PrecisionLike = None,
    backend: str | None = None,
) -> jax.Array:
    """The gradient of `sum(conv(features, kernel, plan) * cotangent)` with respect to `kernel`.

    Args:
        features: `[plan.in_grid.capacity, I]`.
        cotangent: `[plan.out_grid.capacity, O]`. The other arguments are those of `conv`.

    Returns:
        `[*plan.kernel_size, I // groups, O]`, in the promoted dtype of the two arrays.
    """
    plan = single_plan("plan", plan)
    features = arguments.floats("features", features, (plan.in_grid.capacity, "I"))
    cotangent = arguments.floats("cotangent", cotangent, (plan.out_grid.capacity, "O"))
    options = _options(plan, groups, precision, backend, features.shape[1], cotangent.shape[1])
    return _run_kernel_grad(features, cotangent, plan, options)


def _options(plan: Plan, groups: Any, precision: Any, backend: str | None, inputs: int, outputs: int) -> Options:
    groups = checked_groups(groups, inputs, outputs)
    return lattice_options(plan, backend, groups=groups, precision=checked_precision(precision))


def checked_groups(groups: Any, inputs: int, outputs: int) -> int:
    groups = arguments.integer("groups", groups, 1)
    if inputs % groups or outputs % groups:
        raise ValueError(f"groups={groups} must divide the {inputs} input and {outputs} output channels")
    return groups


def check_kernel_inputs(kernel: Any, groups: int, name: str, rows: Any) -> None:
    if kernel.shape[-2] * groups != rows.shape[1]:
        raise ValueError(
            f"kernel {list(kernel.shape)} with groups={groups} takes {kernel.shape[-2] * groups} "
            f"channels, but {name} has {rows.shape[1]}"
        )


def lattice_options(plan: Plan, backend: str | None = None, **others: Any) -> Options:
    middle = [(size - 1) // 2 for size in plan.kernel_size]
    centre = int(np.ravel_multi_index(middle, plan.kernel_size)) if plan.submanifold else None
    return requested_options(backend, centre=centre, **others)


def lattice_route(plan: Plan) -> Route:
    edges = plan_edges(plan)
    return Route(Way(edges, plan.out_grid.mask), Way(edges.reversed(), plan.in_grid.mask), plan.out_grid._fault)


def checked_precision(precision: Any) -> Any:
    precision = jax_compat.default_matmul_precision() if precision is None else precision
    return _canonical_precision(tuple(precision) if isinstance(precision, list) else precision)


@functools.lru_cache(maxsize=64)
def _canonical_precision(precision: Any) -> Any:
    """Lets `lax.dot` check and spell the value, since the kernels are traced long after this call."""
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        return jax.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))(vector).eqns[-1].params["precision"]
    except ValueError as error:
        raise ValueError(f"precision={precision!r} is not one that jax.lax knows: {error}") from None


@functools.partial(jax.jit, static_argnames="options")
def _run_conv(
    features: jax.Array, kernel: jax.Array, bias: jax.Array | None, plan: Plan, options: Options
) -> jax.Array:
    kernel = kernel.reshape(plan._window.taps, *kernel.shape[-2:])
    return convolve(options, features, kernel, bias, None, lattice_route(plan))


@functools.partial(jax.jit, static_argnames="options")
def _run_kernel_grad(features: jax.Array, cotangent: jax.Array, plan: Plan, options: Options) -> jax.Array:
    gradient = kernel_gradient(options, features, cotangent, None, lattice_route(plan))
    return gradient.reshape(*plan.kernel_size, *gradient.shape[1:])
