"""What a norm's kernels hand each other."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from sparsejax._core.epilogue import Epilogue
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
        return cls(centre, drift, jnp.maximum(square - jnp.square(drift), 0), size)  # rounding may take it below 0


class Affine(PyTree):
    """The operands of `activation((features - centre) * scale + shift + residual)`, from which its slopes follow.

    Attributes:
        features: `[rows, C]`.
        centre, scale, shift: `[samples, C]`.
        residual: `[rows, C]`, if there is one and the activation's slope takes it.
        result: `[rows, C]`, which may stand in for all the rest as the argument of a ReLU's slope.
        activation: one of `ACTIVATIONS`.
    """

    features: jax.Array
    centre: jax.Array
    scale: jax.Array
    shift: jax.Array
    residual: jax.Array | None = None
    result: jax.Array | None = None
    activation: str = static(default="identity")

    def epilogue(self, fault: Any) -> Epilogue:
        return Epilogue(fault, self.scale, self.shift, self.residual, activation=self.activation)

    def kept(self, result: jax.Array) -> Self:
        """Without the residual, where that can be spared. The next layer keeps the `result` in any case."""
        if self.residual is None or self.activation == "h_swish":
            return self
        return dataclasses.replace(self, residual=None, result=result if self.activation == "relu" else None)

    def without_activation(self) -> Self:
        return dataclasses.replace(self, residual=None, result=None, activation="identity")
