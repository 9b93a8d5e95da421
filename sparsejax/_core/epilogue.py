"""How every result is finished: its last arithmetic, a fault's NaN, the zeros in the padding, and its dtype.

`backends/native/csrc/kernels/epilogue.h` does the same in C++.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.faults import Record
from sparsejax._core.pytree import PyTree, static


def _exact_gelu(value: jax.Array) -> jax.Array:
    """That of `jax.nn` uses `erfc`, which on a CPU takes longer than the matrix products around it."""
    wide = value.astype(accumulator_dtype(value.dtype))
    return (wide / 2 * (1 + lax.erf(wide * 0.5**0.5))).astype(value.dtype)


def _tanh_gelu(value: jax.Array) -> jax.Array:
    """`jax.nn.gelu`, by way of the logistic function. Where `tanh` is near ±1, its slope would lose two digits."""
    return value * jax.nn.sigmoid(value * (1 + 0.044715 * value * value) * (8 / math.pi) ** 0.5)


_SMOOTH: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "exact_gelu": _exact_gelu,
    "tanh_gelu": _tanh_gelu,
}
# Each activation as a caller may pass it.
FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "h_swish": jax.nn.hard_swish,
    "silu": jax.nn.silu,
    "exact_gelu": _exact_gelu,
    "tanh_gelu": jax.nn.gelu,
}
ACTIVATIONS = ("identity", "relu", "h_swish")  # those that every kernel takes
ROW_ACTIVATIONS = ("identity", *FUNCTIONS)  # those of the linear layer and the layer norm
_ONE_BITS, _NAN_BITS = np.array([1, np.nan], np.float32).view(np.int32)
_INT32 = np.iinfo(np.int32)
_UNDER_A_HALF = np.nextafter(np.float32(0.5), np.float32(0))


class Epilogue(PyTree):
    """Turns `sums [rows, C]` into `activation(sums * scale + shift + residual)`, rounded once to `dtype`.

    A part that is `None` is left out. Integer sums are finished as int8 libraries do it: `shift` is added first and
    exactly, and then any `scale` turns the total into a code. They have no residual, and no NaN to show a fault.

    Attributes:
        fault: a record. After a fault the active rows are NaN, and so are the gradients of all that went into them.
        scale, shift: `[C]`. Outside a kernel they may also have as many axes as the sums.
        residual: shaped like the sums.
        gate_scale: for codes and `"h_swish"`, `[C]`: from a total to the real value that decides the gate.
        activation: one of `ACTIVATIONS`, or for a row-wise kernel of `ROW_ACTIVATIONS`.
        dtype: by default that of the sums.
    """

    fault: Record
    scale: jax.Array | None = None
    shift: jax.Array | None = None
    residual: jax.Array | None = None
    gate_scale: jax.Array | None = None
    activation: str = static(default="identity")
    dtype: DTypeLike | None = static(default=None)

    @property
    def only_shifts(self) -> bool:
        """Whether this commutes with summing, so that a kernel may start its sums from the shift."""
        return self.scale is None and self.residual is None and self.activation == "identity"

    def finish(self, sums: jax.Array, active: jax.Array | None = None) -> jax.Array:
        """The result. Rows outside `active [rows]` may hold anything; they become zeros and reach no gradient."""

        def masked(rows: jax.Array) -> jax.Array:
            return rows if active is None else jnp.where(active[:, None], rows, jnp.zeros((), rows.dtype))

        if not jnp.issubdtype(sums.dtype, jnp.inexact):
            return masked(self.arithmetic(sums))
        residual = None if self.residual is None else masked(self.residual)
        # A product spoils the gradients too, which a `where` would not. It comes first, since relu hides a NaN's slope.
        value = dataclasses.replace(self, residual=residual).affine(masked(sums)) * one_or_nan(
            self.fault[0] != 0, sums.dtype
        )
        return masked(self._activated(value))

    def arithmetic(self, sums: jax.Array) -> jax.Array:
        """The result with no fault or padding."""
        if jnp.issubdtype(sums.dtype, jnp.inexact):
            return self._activated(self.affine(sums))
        if self.shift is not None:
            sums = _saturating_add(sums, _aligned(self.shift, sums))
        return sums if self.scale is None else self._codes(sums.astype(jnp.float32), self.scale)

    def with_fault_in_shift(self, channels: int, sums_dtype: DTypeLike) -> Self:
        """For a kernel that reads no record. The result has a `shift [channels]`, which is NaN after a fault."""
        shift = jnp.zeros(channels, sums_dtype) if self.shift is None else self.shift.astype(sums_dtype)
        return dataclasses.replace(self, fault=None, shift=Epilogue(self.fault).finish(shift))  # type: ignore[arg-type]

    def affine(self, sums: jax.Array) -> jax.Array:
        """What goes into the activation."""
        value = sums if self.scale is None else sums * _aligned(self.scale, sums)
        for term in (self.shift, self.residual):
            value = value if term is None else value + _aligned(term, sums)
        return value

    def times_slope(self, change: jax.Array, value: jax.Array) -> jax.Array:
        """`change` times the activation's slope at `value`."""
        if self.activation == "relu":
            return jnp.where(value <= 0, jnp.zeros_like(change), change)
        if self.activation == "h_swish":
            return change * jnp.where(value <= -3, 0, jnp.where(value >= 3, 1, value * (1 / 3) + 0.5))
        return change if self.activation == "identity" else jax.jvp(_SMOOTH[self.activation], (value,), (change,))[1]

    def _activated(self, value: jax.Array) -> jax.Array:
        if self.activation == "relu":
            value = jnp.where(value <= 0, jnp.zeros_like(value), value)  # keeps a NaN, which a GPU's maximum drops
        elif self.activation == "h_swish":
            value = _gated(value, value)
        elif self.activation != "identity":
            value = _SMOOTH[self.activation](value)
        return value if self.dtype is None else value.astype(self.dtype)

    def _codes(self, total: jax.Array, scale: jax.Array) -> jax.Array:
        """This only multiplies, and clips before each addition, so no compiler can fuse its way to other bits."""
        value = total * _aligned(scale, total)
        if self.activation == "h_swish":
            assert self.gate_scale is not None
            value = _gated(value, total * _aligned(self.gate_scale, total))
        value = jnp.clip(value, 0 if self.activation == "relu" else -128, 127)
        # Truncating after this step rounds half away from zero.
        nudged = value + jnp.where(value < 0, -_UNDER_A_HALF, _UNDER_A_HALF)
        return lax.convert_element_type(nudged, jnp.int32).astype(jnp.int8)


def activation_name(function: object, among: Sequence[str] = ACTIVATIONS) -> str | None:
    """Which of those activations a function of the features is, if any."""
    return next((name for name, known in FUNCTIONS.items() if function is known and name in among), None)


compiled_finish = jax.jit(Epilogue.finish)  # for callers that may be outside `jit`


def _aligned(part: jax.Array, sums: jax.Array) -> jax.Array:
    return lax.broadcast_to_rank(part.astype(sums.dtype), sums.ndim)


def one_or_nan(spoiled: ArrayLike, dtype: DTypeLike) -> jax.Array:
    # Chosen as bits, so that a sound program holds no NaN for `jax.debug_nans` to find.
    return lax.bitcast_convert_type(jnp.where(spoiled, _NAN_BITS, _ONE_BITS), jnp.float32).astype(dtype)


def _gated(value: jax.Array, gate: jax.Array) -> jax.Array:
    return value * (jnp.clip(gate, -3, 3) + 3) * np.array(1 / 6, value.dtype)


def _saturating_add(sums: jax.Array, shift: jax.Array) -> jax.Array:
    least, greatest = _INT32.min - jnp.minimum(shift, 0), _INT32.max - jnp.maximum(shift, 0)
    return jnp.minimum(jnp.maximum(sums, least), greatest) + shift
