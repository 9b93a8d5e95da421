"""The convolution and its kernel's gradient, each the other's derivative."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax import _arguments, _faults
from sparsejax._arguments import ArrayLike
from sparsejax._grid import seal
from sparsejax._plan import Plan, plan_edges, single_plan
from sparsejax.backends import _kernels, _reference
from sparsejax.backends._edges import Edges, accumulator_dtype
from sparsejax.backends._gpu_options import Tiles, requested_tiles
from sparsejax.backends._primitive import vary_together
from sparsejax.backends._select import requested_backend


class _Options(NamedTuple):
    groups: int
    precision: Any
    backend: str | None
    centre: int | None  # the tap that pairs every row with itself
    tiles: Tiles


class _Route(NamedTuple):
    """What the kernels and their derivatives need of a plan."""

    edges: Edges
    source_mask: jax.Array
    target_mask: jax.Array
    fault: jax.Array

    def reversed(self) -> "_Route":
        return _Route(self.edges.reversed(), self.target_mask, self.source_mask, self.fault)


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
    features = _arguments.floats("features", features, (plan.in_grid.capacity, "I"))
    kernel = _arguments.floats("kernel", kernel, (*plan.kernel_size, "I // groups", "O"))
    options = _options(plan, groups, precision, backend, features.shape[1], kernel.shape[-1])
    if kernel.shape[-2] * options.groups != features.shape[1]:
        raise ValueError(
            f"kernel {list(kernel.shape)} with groups={groups} takes {kernel.shape[-2] * options.groups} "
            f"channels, but features has {features.shape[1]}"
        )
    if bias is not None:
        bias = _arguments.floats("bias", bias, (kernel.shape[-1],))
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
    features = _arguments.floats("features", features, (plan.in_grid.capacity, "I"))
    cotangent = _arguments.floats("cotangent", cotangent, (plan.out_grid.capacity, "O"))
    options = _options(plan, groups, precision, backend, features.shape[1], cotangent.shape[1])
    return _run_kernel_grad(features, cotangent, plan, options)


def _options(plan: Plan, groups: Any, precision: Any, backend: str | None, inputs: int, outputs: int) -> _Options:
    groups = _arguments.integer("groups", groups, 1)
    if inputs % groups or outputs % groups:
        raise ValueError(f"groups={groups} must divide the {inputs} input and {outputs} output channels")
    precision = jax.default_matmul_precision.value if precision is None else precision
    precision = tuple(precision) if isinstance(precision, list) else precision
    middle = [(size - 1) // 2 for size in plan.kernel_size]
    centre = int(np.ravel_multi_index(middle, plan.kernel_size)) if plan.submanifold else None
    return _Options(groups, _canonical_precision(precision), requested_backend(backend), centre, requested_tiles())


@functools.lru_cache(maxsize=64)
def _canonical_precision(precision: Any) -> Any:
    """Lets `lax.dot` check and spell the value, since the kernels are traced long after this call."""
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        return jax.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))(vector).eqns[-1].params["precision"]
    except ValueError as error:
        raise ValueError(f"precision={precision!r} is not one that jax.lax knows: {error}") from None


def _promoted(*arrays: jax.Array) -> list[jax.Array]:
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*(array.dtype for array in arrays))
    return [array.astype(dtype) for array in arrays]


def _route(plan: Plan) -> _Route:
    return _Route(plan_edges(plan), plan.in_grid.mask, plan.out_grid.mask, plan.out_grid._fault)


def _is_trivial(route: _Route, *arrays: jax.Array) -> bool:
    return any(array.size == 0 for array in (route.edges.source.slots, *arrays))


@functools.partial(jax.jit, static_argnames="options")
def _run_conv(
    features: jax.Array, kernel: jax.Array, bias: jax.Array | None, plan: Plan, options: _Options
) -> jax.Array:
    features, kernel = _promoted(features, kernel)
    wide = accumulator_dtype(features.dtype)
    bias = jnp.zeros(kernel.shape[-1], wide) if bias is None else bias.astype(wide)
    kernel = kernel.reshape(plan._window.taps, *kernel.shape[-2:])
    features, kernel, bias, route = vary_together((features, kernel, bias, _route(plan)))
    if _is_trivial(route, features, kernel):
        rows = jnp.broadcast_to(bias, (plan.out_grid.capacity, len(bias)))
        return seal(rows, plan.out_grid).astype(features.dtype)
    if options.backend != "reference":
        return _conv(options, features, kernel, bias, route)
    features, bias = _spoiled(features, route.source_mask, route), _spoiled(bias, None, route)
    gain = _faults.poison(route.fault, kernel.dtype)
    return _reference.conv(
        features, kernel, bias, route.edges, gain, groups=options.groups, precision=options.precision
    )


@functools.partial(jax.jit, static_argnames="options")
def _run_kernel_grad(features: jax.Array, cotangent: jax.Array, plan: Plan, options: _Options) -> jax.Array:
    features, cotangent, route = vary_together((*_promoted(features, cotangent), _route(plan)))
    shape = (*plan.kernel_size, features.shape[1] // options.groups, cotangent.shape[1])
    if _is_trivial(route, features, cotangent):
        return _spoiled(jnp.zeros(shape, features.dtype), None, route)
    if options.backend != "reference":
        return _kernel_grad(options, features, cotangent, route).reshape(shape)
    features, cotangent = (
        _spoiled(features, route.source_mask, route),
        _spoiled(cotangent, route.target_mask, route),
    )
    result = _reference.kernel_grad(
        features, cotangent, route.edges, groups=options.groups, precision=options.precision
    )
    return _spoiled(result, None, route).reshape(shape)


def _spoiled(array: jax.Array, mask: jax.Array | None, route: _Route) -> jax.Array:
    """The array, or its active rows, times NaN if the plan has a fault."""
    poison = _faults.poison(route.fault, array.dtype)
    return array * (poison if mask is None else jnp.where(mask, poison, 1)[:, None])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _conv(options: _Options, features: jax.Array, kernel: jax.Array, bias: jax.Array, route: _Route) -> jax.Array:
    # The bias reaches every active row, so it alone carries a fault's NaN.
    return _kernels.conv(features, kernel, _spoiled(bias, None, route), route.edges, **options._asdict())[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _kernel_grad(options: _Options, features: jax.Array, cotangent: jax.Array, route: _Route) -> jax.Array:
    return _spoiled(_kernels.kernel_grad(features, cotangent, route.edges, **options._asdict())[0], None, route)


def _unbiased_conv(options: _Options, features: jax.Array, kernel: jax.Array, route: _Route) -> jax.Array:
    bias = np.zeros(kernel.shape[2], accumulator_dtype(features.dtype))
    return _conv(options, *vary_together((features, kernel, bias, route)))


def _features_grad(options: _Options, cotangent: jax.Array, kernel: jax.Array, route: _Route) -> jax.Array:
    taps, group_inputs, outputs = kernel.shape
    by_group = kernel.reshape(taps, group_inputs, options.groups, outputs // options.groups)
    transposed = by_group.transpose(0, 3, 2, 1).reshape(taps, outputs // options.groups, -1)
    return _unbiased_conv(options, cotangent, transposed, route.reversed())


def _conv_forward(options: _Options, features: jax.Array, kernel: jax.Array, bias: jax.Array, route: _Route) -> Any:
    return _conv(options, features, kernel, bias, route), (features, kernel, route)


def _conv_backward(options: _Options, saved: Any, cotangent: jax.Array) -> Any:
    features, kernel, route = saved
    active = jnp.where(route.target_mask[:, None], cotangent, 0).astype(accumulator_dtype(cotangent.dtype))
    return (
        _features_grad(options, cotangent, kernel, route),
        _kernel_grad(options, features, cotangent, route),
        _spoiled(active.sum(0), None, route),
        None,
    )


def _kernel_grad_forward(options: _Options, features: jax.Array, cotangent: jax.Array, route: _Route) -> Any:
    return _kernel_grad(options, features, cotangent, route), (features, cotangent, route)


def _kernel_grad_backward(options: _Options, saved: Any, kernel: jax.Array) -> Any:
    features, cotangent, route = saved
    return (
        _features_grad(options, cotangent, kernel, route),
        _unbiased_conv(options, features, kernel, route),
        None,
    )


_conv.defvjp(_conv_forward, _conv_backward)
_kernel_grad.defvjp(_kernel_grad_forward, _kernel_grad_backward)
