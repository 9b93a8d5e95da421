"""A convolution whose epilogue does the work of the norm after it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from sparsejax import _kernels
from sparsejax._core.affine import Pair, Statistics
from sparsejax._core.dtypes import accumulator_dtype, promoted
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.pytree import PyTree, static
from sparsejax._core.tracing import mesh_jit
from sparsejax._ops.conv import run_conv
from sparsejax._ops.normalise import Method, Normalising, Parameters, given_statistics
from sparsejax._values.grid import Grid
from sparsejax._values.plan import Plan
from sparsejax.backends._settings import Settings


class FrozenNorm(PyTree):
    """A norm that only scales and shifts each channel. With no `running` mean and variance `[C]`, its parameters do."""

    running: Pair | None
    parameters: Parameters
    epsilon: float = static(default=0.0)

    def statistics(self, channels: int, dtype: DTypeLike) -> Statistics:
        return given_statistics(*self.running or (jnp.zeros(channels), jnp.ones(channels)), dtype)

    def after(self, epilogue: Epilogue, dtype: DTypeLike) -> Epilogue:
        """The epilogue with this norm after its scale and shift, which come out in `dtype`."""
        if self.running is None and all(each is None for each in self.parameters):
            return epilogue
        parts = epilogue.scale, epilogue.shift, *self.parameters
        scale, shift, gain, bias = (
            np.array(default, dtype) if each is None else each.astype(dtype)
            for each, default in zip(parts, (1, 0, 1, 0), strict=True)
        )
        if self.running is not None:
            mean, var = (each.astype(dtype) for each in self.running)
            gain, shift = gain * lax.rsqrt(var + self.epsilon), shift - mean
        scale, shift = jnp.broadcast_arrays(scale * gain, shift * gain + bias)
        return dataclasses.replace(epilogue, scale=scale, shift=shift)


@mesh_jit("groups", "settings", "activation")
def folded_conv(
    features: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    plan: Plan,
    groups: int,
    settings: Settings,
    norm: FrozenNorm,
    grid: Grid,
    residual: jax.Array | None,
    activation: str,
) -> jax.Array:
    """`activation(norm(run_conv(...)) + residual)` in one kernel. `grid` is the plan's output, with any later fault."""
    return _folded(groups, settings, activation, *promoted(features, kernel), bias, norm, residual, plan, grid)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _folded(
    groups: int,
    settings: Settings,
    activation: str,
    features: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    norm: FrozenNorm,
    residual: jax.Array | None,
    plan: Plan,
    grid: Grid,
) -> jax.Array:
    wide = accumulator_dtype(features.dtype)
    shift = None if bias is None else bias.astype(wide)
    epilogue = norm.after(Epilogue(grid._fault, None, shift, residual, activation=activation), wide)
    kernel = kernel.reshape(plan._window.taps, *kernel.shape[-2:])
    return _kernels.conv(features, kernel, None, epilogue, plan._edges_onto(grid), settings=settings, groups=groups)


@_folded.defjvp
def _folded_jvp(
    groups: int, settings: Settings, activation: str, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[jax.Array, jax.Array]:
    """The norm's slopes need the convolution's own result, so under differentiation the two run apart."""
    *arrays, plan, grid = primals

    def apart(
        features: jax.Array, kernel: jax.Array, bias: jax.Array | None, norm: FrozenNorm, residual: jax.Array | None
    ) -> jax.Array:
        sums = run_conv(features, kernel, bias, plan, groups, settings._replace(forward_mode=True))
        statistics, method = norm.statistics(sums.shape[1], sums.dtype), Method(None, False, norm.epsilon, settings)
        return Normalising(sums, statistics, norm.parameters, method)(grid, residual, activation)

    return jax.jvp(apart, tuple(arrays), tangents[: len(arrays)])
