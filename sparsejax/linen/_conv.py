"""The convolutions. Each learns its input's channels and spatial axes from its input."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import linen
from jax import lax
from jax.typing import DTypeLike

from sparsejax import nn
from sparsejax._core import arguments
from sparsejax._core.arguments import Ints
from sparsejax._core.capacities import Capacity
from sparsejax._values.grid import Grid
from sparsejax._values.plan import Plan
from sparsejax._values.tensor import Key, SparseTensor, single_tensor
from sparsejax.linen._twin import NO_RNGS, fields_of, parameter, run_twin
from sparsejax.nn._base import Initializer, public_errors
from sparsejax.nn._initialisers import uniform


class _Conv(linen.Module):
    features: int
    kernel_size: Ints = 3
    _: dataclasses.KW_ONLY
    indice_key: Key | None = None
    groups: int = 1
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    kernel_init: Initializer | None = None
    bias_init: Initializer | None = None


def _convolve(module: _Conv, kind: type[_Conv], x: SparseTensor, **given: Plan | Grid | None) -> SparseTensor:
    ndim, in_features = single_tensor("x", x).grid.ndim, x.shape[1]

    def default_init(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        taps = math.prod(arguments.per_axis("kernel_size", module.kernel_size, ndim, 1))
        return uniform(taps * in_features // module.groups)(key, shape, dtype)

    twin = getattr(nn, f"{kind.__name__}{ndim}d")(
        in_features,
        arguments.integer("features", module.features, 1),
        **fields_of(module, kind, "features", "kernel_init", "bias_init"),
        kernel_init=parameter(module, "kernel", module.kernel_init or default_init),
        bias_init=parameter(module, "bias", module.bias_init or default_init),
        rngs=NO_RNGS,
    )
    return run_twin(module, twin, x, **given)


class SubMConv(_Conv):
    """A submanifold convolution: the output's sites are exactly the input's. See `sparsejax.nn.SubMConv3d`.

    The parameters are `kernel [*kernel_size, in_features // groups, features]` and `bias [features]`.

    Args:
        features: the output's channels.
        kernel_size, dilation: the window's size and the step between its taps: each an int, or one for each axis.
        padding: `"SAME"`, or integers, which have no effect, as in spconv: the window is always centred.
        indice_key: a str or int under which the output keeps the plan, for later layers on these sites to reuse.
        groups: splits the channels into this many independent runs.
        use_bias: whether to add `bias` to each active output row.
        dtype: the dtype to compute in and return. By default, what the features and the kernel promote to.
        param_dtype: the parameters' dtype, by default float32.
        precision: of the products, as in `jax.lax`.
        kernel_init, bias_init: functions of `(key, shape, dtype)`. By default both are uniform in ±1/√fan_in.
        parent, name: as for any Linen module.
    """

    _: dataclasses.KW_ONLY
    dilation: Ints = 1
    padding: Ints | str | None = None

    @linen.compact
    def __call__(self, x: SparseTensor, *, plan: Plan | None = None) -> SparseTensor:
        """Features `[capacity, features]` on the grid of `x`.

        Args:
            x: has features `[capacity, in_features]`.
            plan: a submanifold plan of the layer's window on the sites of `x`, to run in place of building one.
        """
        return _convolve(self, SubMConv, x, plan=plan)


class _GeneratingConv(_Conv):
    _: dataclasses.KW_ONLY
    stride: Ints = 1
    padding: Ints = 0
    dilation: Ints = 1
    capacity: Capacity = None

    @linen.compact
    @public_errors
    def __call__(self, x: SparseTensor, *, plan: Plan | None = None, out_grid: Grid | None = None) -> SparseTensor:
        """Features `[rows out, features]` on the sites that `x` reaches.

        Args:
            x: has features `[rows in, in_features]`.
            plan: a plan of the layer's geometry from the sites of `x`, to run in place of building one.
            out_grid: the output's sites and rows, in place of those that the layer would generate. Not with `plan`.
        """
        kind = SparseConvTranspose if isinstance(self, SparseConvTranspose) else SparseConv
        return _convolve(self, kind, x, plan=plan, out_grid=out_grid)


class SparseConv(_GeneratingConv):
    """A convolution onto every site that it reaches. See `sparsejax.nn.SparseConv3d`.

    The parameters are `kernel [*kernel_size, in_features // groups, features]` and `bias [features]`.

    Args:
        features: the output's channels.
        kernel_size, stride, padding, dilation: as in a dense convolution: each an int, or one for each axis.
        capacity: the output's rows, or as a float a share of the input's. `fit_capacities` overrides it.
        indice_key: a str or int under which the output keeps the plan, for a `SparseInverseConv` to run backwards.
        groups: splits the channels into this many independent runs.
        use_bias: whether to add `bias` to each active output row.
        dtype: the dtype to compute in and return. By default, what the features and the kernel promote to.
        param_dtype: the parameters' dtype, by default float32.
        precision: of the products, as in `jax.lax`.
        kernel_init, bias_init: functions of `(key, shape, dtype)`. By default both are uniform in ±1/√fan_in.
        parent, name: as for any Linen module.
    """


class SparseConvTranspose(_GeneratingConv):
    """A transposed convolution onto every site that it reaches. See `sparsejax.nn.SparseConvTranspose3d`.

    The parameters are `kernel [*kernel_size, in_features // groups, features]` and `bias [features]`.

    Args:
        features: the output's channels.
        kernel_size, stride, padding, dilation, output_padding: as in a dense transposed convolution: each an int, or
            one for each axis.
        capacity: the output's rows, or as a float a share of the input's. `fit_capacities` overrides it.
        indice_key: a str or int under which the output keeps the plan, for a `SparseInverseConv` to run backwards.
        groups: splits the channels into this many independent runs.
        use_bias: whether to add `bias` to each active output row.
        dtype: the dtype to compute in and return. By default, what the features and the kernel promote to.
        param_dtype: the parameters' dtype, by default float32.
        precision: of the products, as in `jax.lax`.
        kernel_init, bias_init: functions of `(key, shape, dtype)`. By default both are uniform in ±1/√fan_in.
        parent, name: as for any Linen module.
    """

    _: dataclasses.KW_ONLY
    output_padding: Ints = 0


class SparseInverseConv(_Conv):
    """Runs an earlier layer's plan backwards, onto that layer's input sites. See `sparsejax.nn.SparseInverseConv3d`.

    The parameters are `kernel [*kernel_size, in_features // groups, features]` and `bias [features]`.

    Args:
        features: the output's channels.
        kernel_size, indice_key: those of the paired convolution or pool.
        groups: splits the channels into this many independent runs.
        use_bias: whether to add `bias` to each active output row.
        dtype: the dtype to compute in and return. By default, what the features and the kernel promote to.
        param_dtype: the parameters' dtype, by default float32.
        precision: of the products, as in `jax.lax`.
        kernel_init, bias_init: functions of `(key, shape, dtype)`. By default both are uniform in ±1/√fan_in.
        parent, name: as for any Linen module.
    """

    @linen.compact
    def __call__(self, x: SparseTensor, *, plan: Plan | None = None) -> SparseTensor:
        """Features `[rows out, features]` on the paired layer's input grid.

        Args:
            x: has features `[rows in, in_features]`, on the paired layer's output grid.
            plan: a plan from the sites of `x`, which is run as it is, so pass `plan.inverse()`.
        """
        return _convolve(self, SparseInverseConv, x, plan=plan)
