"""Sums, products, quotients, powers and rounding. Integers wrap, and no operand stops the runtime."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax.backends.onnx._nodes import elementwise
from sparsejax.interop._export.rewrite import Rewrite, is_float, operator, with_sign_of


def _multiply(left: jax.Array, right: jax.Array, *, out_dtype: np.dtype | None = None) -> jax.Array:
    if out_dtype is None:
        return elementwise("Mul", left, right)
    return lax.mul(left.astype(out_dtype), right.astype(out_dtype))


def _negate(operand: jax.Array) -> jax.Array:
    """ONNX negates nothing unsigned."""
    return 0 - operand if jnp.issubdtype(operand.dtype, jnp.unsignedinteger) else elementwise("Neg", operand)


def _sign(operand: jax.Array) -> jax.Array:
    """`Sign` is free to change NaN and -0, and some runtimes get it wrong for int64."""
    if operand.dtype == np.int32:
        return elementwise("Sign", operand)
    sign = (operand > 0).astype(operand.dtype) - (operand < 0).astype(operand.dtype)
    return jnp.where(sign == 0, operand, sign) if is_float(operand) else sign


def _divide(dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    """An integer division by 0, or of the least integer by -1, would stop the runtime."""
    if is_float(dividend):
        return elementwise("Div", dividend, divisor)
    zero, minus_one = ((divisor == np.array(each).astype(divisor.dtype)).astype(divisor.dtype) for each in (0, -1))
    minus_one *= int(jnp.issubdtype(divisor.dtype, jnp.signedinteger))
    quotient = elementwise("Div", dividend, divisor + zero + 2 * minus_one)
    return lax.sub(lax.mul(quotient, 1 - zero - 2 * minus_one), zero)


def _remainder(dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    if is_float(dividend):
        return elementwise("Mod", dividend, divisor, fmod=1)
    return lax.sub(dividend, lax.mul(_divide(dividend, divisor), divisor))


def _power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    if exponent.dtype != base.dtype:
        return lax.pow(base, exponent.astype(base.dtype))
    return elementwise("Pow", base, exponent)


def _integer_power(base: jax.Array, *, y: int) -> jax.Array:
    """By squaring. `Pow` takes integers through floats, which round and do not wrap."""
    if y < 0:
        return 1 / _integer_power(base, y=-y)
    if y < 2:
        return base if y else jnp.ones_like(base)
    even_part = _integer_power(base * base, y=y // 2)
    return even_part * base if y % 2 else even_part


def _round(operand: jax.Array, *, rounding_method: lax.RoundingMethod) -> jax.Array:
    to_even = elementwise("Round", operand)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return to_even
    return jnp.where(abs(operand - to_even) == 0.5, with_sign_of(operand, abs(operand) + 0.5), to_even)


REWRITES: dict[str, Rewrite] = {
    "abs": operator("Abs"),
    "add": operator("Add"),
    "add_any": operator("Add"),
    "ceil": operator("Ceil"),
    "div": _divide,
    "floor": operator("Floor"),
    "integer_pow": _integer_power,
    "mul": _multiply,
    "neg": _negate,
    "one_minus_square": lambda operand: (1 + operand) * (1 - operand),
    "pow": _power,
    "rem": _remainder,
    "round": _round,
    "sign": _sign,
    "square": lambda operand: operand * operand,
    "sub": operator("Sub"),
}
