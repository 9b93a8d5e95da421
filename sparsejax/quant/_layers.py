"""What stands in for a convolution's arithmetic, and for the norm that was folded into it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sparsejax import nn  # isort: skip  (first, since it explains a missing Flax)
from flax import nnx

from sparsejax._core import arguments
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.dtypes import accumulator_dtype, promoted
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.publish import publish
from sparsejax._core.tracing import mesh_jit
from sparsejax._ops.integer_conv import conv_bias_activation
from sparsejax._values.grid import Grid
from sparsejax._values.plan import Plan
from sparsejax._values.tensor import SparseTensor, floating_tensor
from sparsejax.nn._conv import StandIn, _Conv
from sparsejax.nn._module import SparseModule, change_class, tensor_argument

_LIMIT = 127
_NOT_FINITE = -128
_LEAST_SHARE = 1 / 64


class Weights(NamedTuple):
    """A layer computes `conv(round(features / in_scale), kernel) * out_scale + bias`."""

    kernel: jax.Array | np.ndarray  # int8 [*window, I // groups, O]
    in_scale: jax.Array | np.ndarray  # float32 [I]
    out_scale: jax.Array | np.ndarray  # float32 [O]
    bias: jax.Array | np.ndarray  # float32 [O]


def quantize_weights(kernel: np.ndarray, bias: np.ndarray, largest: np.ndarray, groups: int) -> Weights:
    """From a float64 kernel and bias, and the `largest [I]` magnitude that each input channel was seen to have."""
    inputs, outputs = kernel.shape[-2:]
    by_group = kernel.reshape(-1, inputs, groups, outputs // groups)
    largest = largest.reshape(groups, inputs).T[..., None]
    # A channel's `share` is how near it comes to being the largest term of some output. A weak channel can spare
    # precision, so half of its slack, in bits, becomes headroom for values that calibration did not see.
    strength = abs(by_group).max(0)
    gain = (strength / _or_one((strength * largest).max(0))).max(-1, keepdims=True)
    in_scale = np.sqrt(np.maximum(gain * largest, _LEAST_SHARE)) / _or_one(gain) / _LIMIT
    scaled = (by_group * in_scale).reshape(kernel.shape)
    out_scale = _or_one(abs(scaled).reshape(-1, outputs).max(0)) / _LIMIT
    scales = (each.astype(np.float32) for each in (in_scale[..., 0].T.ravel(), out_scale, bias))
    return Weights(np.rint(scaled / out_scale).astype(np.int8), *scales)


def _or_one(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, 1)


class Int8(StandIn):
    """What `quantize` gives a convolution layer, as its child `int8`, in place of `kernel` and `bias`.

    It computes `conv(round(features / in_scale), kernel) * out_scale + bias`. It takes and returns floats, so that
    sums, joins and activations between layers run as they did.

    Args:
        kernel: int8 `[*kernel_size, I // groups, O]`.
        in_scale: float32 `[I]`, the value of one step of each input channel's code.
        out_scale: float32 `[O]`, the value of one step of each output channel's sum.
        bias: float32 `[O]`.
        groups: the layer's.
        dtype: the result's. By default, what the features and `param_dtype` promote to.
        param_dtype: that of the parameters that it replaces.
    """

    def __init__(
        self,
        kernel: ArrayLike,
        in_scale: ArrayLike,
        out_scale: ArrayLike,
        bias: ArrayLike,
        *,
        groups: int = 1,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.kernel, self.in_scale, self.out_scale, self.bias = (
            nnx.Variable(jnp.array(each)) for each in (kernel, in_scale, out_scale, bias)
        )
        self.groups, self.dtype, self.param_dtype = groups, dtype, param_dtype

    def __call__(self, features: jax.Array, plan: Plan) -> jax.Array:
        """`[plan.out_grid.capacity, O]`. Active rows are NaN after a fault, or if an active input is not finite.

        Args:
            features: floats `[plan.in_grid.capacity, I]`. They saturate at `127 * in_scale`.
            plan: the layer's.
        """
        features = arguments.floats("features", features)
        weights = Weights(self.kernel[...], self.in_scale[...], self.out_scale[...], self.bias[...])
        return _convolve(features, weights, plan, self.groups, self.dtype, self.param_dtype)


@functools.partial(jax.jit, static_argnames=("groups", "dtype", "param_dtype"))
def _convolve(
    features: jax.Array, weights: Weights, plan: Plan, groups: int, dtype: DTypeLike | None, param_dtype: DTypeLike
) -> jax.Array:
    dtype = promoted(features[:0], jnp.zeros(0, param_dtype))[0].dtype if dtype is None else dtype
    values = jnp.where(plan.in_grid.mask[:, None], features.astype(jnp.float32), 0)
    codes = jnp.clip(jnp.rint(values * (1 / weights.in_scale)[None]), -_LIMIT, _LIMIT)
    # The spare code marks what is not finite, which is then found without reading the floats again.
    codes = jnp.where(jnp.isfinite(values), codes, _NOT_FINITE).astype(jnp.int8)
    spoiled = jnp.where(
        codes.min(initial=0) == _NOT_FINITE, 1, plan.out_grid._fault
    )  # the epilogue takes it for a fault
    sums = conv_bias_activation(
        codes, weights.kernel, None, plan, in_scale=1, kernel_scale=1, out_scale=None, groups=groups
    )
    epilogue = Epilogue(spoiled, jnp.asarray(weights.out_scale), jnp.asarray(weights.bias), dtype=dtype)
    return epilogue.finish(sums.astype(jnp.float32), plan.out_grid.mask)


def install(layer: _Conv, weights: Weights) -> None:
    """Replaces the layer's parameters by a stand-in, whose attribute gives the saved state its keys `int8.*`."""
    stand_in = Int8(*weights, groups=layer.groups, dtype=layer.dtype, param_dtype=layer.param_dtype)
    _set_children(layer, int8=stand_in, kernel=None, bias=None)


class FoldedNorm(SparseModule):
    """What `quantize` makes of a `BatchNorm` that follows a convolution.

    Where only the library's containers can call the two, the convolution's weights do the norm's work, and this does
    nothing. Where your own module can, it might take the convolution's result without the norm. So there this keeps a
    `gain` and a `shift`, which `jit` fuses with the convolution's own scale and bias.

    Attributes:
        folded: bool `[]` and true, if the convolution does the work; otherwise `None`. It tells `restore` of the fold.
        gain, shift: float32 `[C]`, only if `folded` is `None`.
    """

    folded: nnx.Variable | None
    gain: nnx.Variable
    shift: nnx.Variable
    dtype: DTypeLike | None = None  # the norm's

    def __call__(self, x: SparseTensor, use_running_average: bool | None = None) -> SparseTensor:
        """`x` itself if the norm is `folded`, and otherwise `x * gain + shift`.

        Args:
            x: has features `[capacity, C]`.
            use_running_average: lets callers of the norm stay as they are. False is refused.
        """
        if use_running_average is not None and not use_running_average:
            raise ValueError(
                "use_running_average=False needs a BatchNorm, but quantize has folded this one; name it in skip="
            )
        if self.folded is None:
            x = floating_tensor("x", tensor_argument(x, self.gain.shape[0], "num_features"))
            x = x.with_features(_scaled(x.features, x.grid, self.gain[...], self.shift[...]))
        return x if self.dtype is None else x.astype(self.dtype)


@mesh_jit()
def _scaled(features: jax.Array, grid: Grid, gain: jax.Array, shift: jax.Array) -> jax.Array:
    epilogue = Epilogue(grid._fault, gain, shift, dtype=features.dtype)
    return epilogue.finish(features.astype(accumulator_dtype(features.dtype)), grid.mask)


def retire(norm: nn.BatchNorm, kept: tuple[np.ndarray, np.ndarray] | None = None) -> None:
    """Makes the norm a `FoldedNorm`, in place. `kept` is its gain and shift, unless the convolution has taken them."""
    _set_children(norm, scale=None, bias=None, mean=None, var=None)
    if kept is None:
        _set_children(norm, folded=nnx.Variable(jnp.ones((), bool)))
    else:
        gain, shift = (nnx.Variable(jnp.array(each.astype(np.float32))) for each in kept)
        _set_children(norm, folded=None, gain=gain, shift=shift)
    change_class(norm, FoldedNorm)


def _set_children(module: nnx.Module, **children: object) -> None:
    for name, child in children.items():
        setattr(module, name, nnx.data(child))


publish("sparsejax.quant", FoldedNorm, Int8)
