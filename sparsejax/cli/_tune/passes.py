"""The programs that a trial runs: each pass of a layer, as a model launches it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

import sparsejax as sj
from sparsejax._core.affine import Statistics
from sparsejax._ops.conv import product_settings, run_measured_conv
from sparsejax._ops.folded_conv import FrozenNorm, folded_conv
from sparsejax._ops.normalise import Parameters
from sparsejax.backends.gpu._tile_table import Pass
from sparsejax.cli._tune.layers import Layer


class Arrays(NamedTuple):
    features: jax.Array
    kernel: jax.Array
    cotangent: jax.Array


class Outcome(NamedTuple):
    values: jax.Array
    moments: Statistics | None = None


def _forward(arrays: Arrays, layer: Layer) -> Outcome:
    """With a batch norm's moments, which cost one more pass over the result if the taps are split."""
    operands = arrays.features, arrays.kernel, None, layer.plan
    return Outcome(*run_measured_conv(*operands, layer.groups, product_settings(None, None), None))


def _feature_grad(arrays: Arrays, layer: Layer) -> Outcome:
    _, pullback = jax.vjp(lambda x: sj.conv(x, arrays.kernel, layer.plan, groups=layer.groups), arrays.features)
    return Outcome(*pullback(arrays.cotangent))


def _kernel_grad(arrays: Arrays, layer: Layer) -> Outcome:
    return Outcome(sj.conv_kernel_grad(arrays.features, arrays.cotangent, layer.plan, groups=layer.groups))


PASSES: Mapping[Pass, Callable[[Arrays, Layer], Outcome]] = {
    "forward": _forward,
    "feature_grad": _feature_grad,
    "kernel_grad": _kernel_grad,
}


def other_forward_passes(arrays: Arrays, layer: Layer) -> list[Outcome]:
    """The same sizes also serve a layer with no norm, and one that applies a frozen norm, a shortcut and a ReLU."""
    (features, kernel, residual), plan, groups = arrays, layer.plan, layer.groups
    bias = residual[0].astype(jnp.float32)
    norm, settings = FrozenNorm(None, Parameters(jnp.full_like(bias, 2), bias)), product_settings(None, None)
    return [
        Outcome(sj.conv(features, kernel, plan, bias=bias, groups=groups)),
        Outcome(folded_conv(features, kernel, None, plan, groups, settings, norm, plan.out_grid, residual, "relu")),
    ]
