"""Roots, exponentials, logarithms and angles, with small results as exact as large ones.

Runtimes have many of the operators only for float32. The formulas that stand in for them keep float64's digits.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax.backends.onnx._nodes import elementwise
from sparsejax.backends.onnx._support import is_supported
from sparsejax.interop._export.rewrite import Function, Rewrite, has_sign_bit, operator, polynomial, with_sign_of

_VAST = 2.0**30  # from here on, float64 cannot tell x² + 1 from x²
# They add up to π in twice float64's digits. All but the last are so short that their products are exact.
_ROUGH_PI = float(np.float32(math.pi))
_PARTS_OF_PI = _ROUGH_PI, math.pi - _ROUGH_PI, math.sin(math.pi)


def _operator_or(op_type: str, formula: Function) -> Rewrite:
    return lambda x, **_: elementwise(op_type, x) if is_supported(op_type, x.dtype) else formula(x)


def _cbrt(x: jax.Array, **_: object) -> jax.Array:
    """A step of Newton's method makes up for the rounding of a third."""
    root = abs(x) ** (1 / 3)
    better = root + (abs(x) / (root * root) - root) / 3
    return with_sign_of(x, jnp.where(jnp.isnan(better), root, better))


def _log1p(x: jax.Array, **_: object) -> jax.Array:
    """The quotient makes up for the rounding of the sum."""
    total = 1 + x
    return jnp.where((total == 1) | (total == np.inf), x, jnp.log(total) * (x / (total - 1)))


def _expm1(x: jax.Array, **_: object) -> jax.Array:
    """Likewise for the rounding of a power that is near 1."""
    power = jnp.exp(x)
    return jnp.where(power == 1, x, jnp.where(abs(x) < 1, (power - 1) * (x / jnp.log(power)), power - 1))


def _logistic(x: jax.Array, **_: object) -> jax.Array:
    """onnxruntime's `Sigmoid` is 0 from -18 down."""
    return elementwise("Reciprocal", 1 + jnp.exp(-x))


def _tanh(x: jax.Array, **_: object) -> jax.Array:
    """onnxruntime's can exceed 1."""
    return lax.clamp(np.array(-1, x.dtype), elementwise("Tanh", x), np.array(1, x.dtype))


def _wave(x: jax.Array, phase: float, afar: jax.Array) -> jax.Array:
    """`sin(x + phase * π)`, or `afar` where `x` is large. onnxruntime's `Sin` of float64 is inexact near its zeros."""
    half_turns = jnp.round(x / np.pi + phase)
    rest = x
    for part in _PARTS_OF_PI:
        rest -= (half_turns - phase) * part
    near = elementwise("Sin", rest) * (1 - 2 * abs(lax.rem(half_turns, 2.0)))
    return jnp.where((x != 0) & (abs(x) < 2**24), near, afar)


def _sin(x: jax.Array, **_: object) -> jax.Array:
    return _wave(x, 0, elementwise("Sin", x)) if x.dtype == np.float64 else elementwise("Sin", x)


def _cos(x: jax.Array) -> jax.Array:
    return _wave(x, 0.5, 1 - 2 * elementwise("Sin", x / 2) ** 2)


def _atan(x: jax.Array) -> jax.Array:
    """Taylor's series, for a quarter of an angle of up to 45°."""
    slope = jnp.minimum(abs(x), 1 / abs(x))
    for _ in range(2):
        slope /= 1 + jnp.sqrt(1 + slope * slope)
    angle = 4 * slope * polynomial([(-1) ** n / (2 * n + 1) for n in range(12)], slope * slope)
    return with_sign_of(x, jnp.where(abs(x) > 1, np.pi / 2 - angle, angle))


def _atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    slope = jnp.where(abs(y) == abs(x), (y != 0).astype(y.dtype), abs(y / x))  # not 0 / 0 or inf / inf
    return with_sign_of(y, jnp.where(has_sign_bit(x), np.pi - jnp.arctan(slope), jnp.arctan(slope)))


def _cosh(x: jax.Array) -> jax.Array:
    root = jnp.exp(abs(x) / 2)  # the whole power overflows before the result does
    return root / 2 * root + 0.5 / root / root


def _asinh(x: jax.Array) -> jax.Array:
    moderate = jnp.log1p(abs(x) + x * x / (1 + jnp.sqrt(1 + x * x)))
    return with_sign_of(x, jnp.where(abs(x) < _VAST, moderate, jnp.log(abs(x)) + math.log(2)))


def _acosh(x: jax.Array) -> jax.Array:
    moderate = jnp.log1p(x - 1 + jnp.sqrt(x - 1) * jnp.sqrt(x + 1))
    return jnp.where(x < _VAST, moderate, jnp.log(x) + math.log(2))


REWRITES: dict[str, Rewrite] = {
    "sqrt": operator("Sqrt"),
    "rsqrt": lambda x, **_: elementwise("Reciprocal", jnp.sqrt(x)),
    "cbrt": _cbrt,
    "exp": operator("Exp"),
    "exp2": lambda x, **_: lax.pow(np.array(2, x.dtype), x),
    "expm1": _expm1,
    "log": operator("Log"),
    "log2": lambda x, **_: jnp.log(x) / math.log(2),
    "log1p": _log1p,
    "logistic": _logistic,
    "sin": _sin,
    "cos": _operator_or("Cos", _cos),
    "tan": _operator_or("Tan", lambda x: jnp.sin(x) / jnp.cos(x)),
    "asin": _operator_or("Asin", lambda x: _atan2(x, jnp.sqrt((1 - x) * (1 + x)))),
    "acos": _operator_or("Acos", lambda x: _atan2(jnp.sqrt((1 - x) * (1 + x)), x)),
    "atan": _operator_or("Atan", _atan),
    "atan2": _atan2,
    "sinh": _operator_or("Sinh", lambda x: jnp.tanh(x) * jnp.cosh(x)),
    "cosh": _operator_or("Cosh", _cosh),
    "tanh": _tanh,
    "asinh": _operator_or("Asinh", _asinh),
    "acosh": _operator_or("Acosh", _acosh),
    "atanh": _operator_or("Atanh", lambda x: (jnp.log1p(x) - jnp.log1p(-x)) / 2),
}
