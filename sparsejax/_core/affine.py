"""What a norm's kernels hand each other."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core.pytree import PyTree, static

Pair = tuple[jax.Array, jax.Array]  # each `[samples, C]`


class Statistics(NamedTuple):
    """Each `[samples, C]`. The mean is `centre + drift`, and so keeps its digits however large it is."""

    centre: jax.Array
    drift: jax.Array
    var: jax.Array
    size: jax.Array  # the count of the numbers that went into them, as a float

    @classmethod
    def about(cls, centre: jax.Array, drift: jax.Array, square: jax.Array, size: jax.Array) -> Self:
        """From the means of the distance from `centre`, and of its square."""
        var = square - jnp.square(drift)
        return cls(centre, drift, var - lax.stop_gradient(jnp.minimum(var, 0)), size)  # rounding may take it below 0


class Affine(PyTree):
    """The operands of `activation(standard * scale + bias + residual)`, from which its slopes follow.

    `standard` is `(features - mean) / sqrt(var + epsilon)`, with the statistics of each row's sample.

    Attributes:
        features: `[rows, C]`.
        scale, bias: `[C]`, in the accumulator's dtype. One that is `None` is left out.
        residual: `[rows, C]`, if there is one and the activation's slope takes it.
        result: `[rows, C]`, which may stand in for all the rest as the argument of a ReLU's slope.
        activation: one of `ACTIVATIONS`.
    """

    features: jax.Array
    statistics: Statistics
    scale: jax.Array | None = None
    bias: jax.Array | None = None
    residual: jax.Array | None = None
    result: jax.Array | None = None
    activation: str = static(default="identity")
    epsilon: float = static(default=0.0)

    def reciprocal_spread(self) -> jax.Array:
        """`1 / sqrt(var + epsilon)`, or 1 for a sample with no row."""
        return lax.rsqrt(jnp.where(self.statistics.size > 0, self.statistics.var + self.epsilon, 1))

    def scaled(self, values: jax.Array) -> jax.Array:
        return values if self.scale is None else values * self.scale[None]

    def kept(self, result: jax.Array) -> Self:
        """Without the residual, where that can be spared. The next layer keeps the `result` in any case."""
        if self.residual is None or self.activation == "h_swish":
            return self
        return dataclasses.replace(self, residual=None, result=result if self.activation == "relu" else None)
