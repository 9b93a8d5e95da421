"""Triton for the primitives that treat each entry alone, with JAX's results wherever Triton's own would differ."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

FLOATS = tuple(map(np.dtype, (jnp.bfloat16, np.float16, np.float32)))
SIGNED = tuple(map(np.dtype, (np.int8, np.int32)))
WORDS = tuple(map(np.dtype, (np.int32, np.uint32)))
INTEGERS = tuple(map(np.dtype, (np.int8, np.int32, np.uint32)))
BOOL, FLOAT32 = np.dtype(bool), np.dtype(np.float32)
NUMBERS, BITS, DTYPES = (*FLOATS, *INTEGERS), (BOOL, *INTEGERS), (BOOL, *FLOATS, *INTEGERS)


class Rule(NamedTuple):
    dtypes: tuple[np.dtype, ...]  # that its operands may have
    write: Callable[..., str]  # from their dtype and their names to an expression


def type_of(dtype: np.dtype) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype}"


def constant(value: float, dtype: np.dtype) -> str:
    number = np.asarray(value).astype(dtype)
    if dtype in FLOATS and ((number == 0 and np.signbit(number)) or not np.isfinite(number)):
        bits = np.dtype(f"u{dtype.itemsize}")  # Triton would take -0.0 for 0.0, and the rest have no literal
        return bitcast(f"tl.full((), {number.view(bits)}, {type_of(bits)})", dtype)
    return f"tl.full((), {number.item()!r}, {type_of(dtype)})"


def bitcast(value: str, to: np.dtype) -> str:
    return f"{value}.to({type_of(to)}, bitcast=True)"


def convert(value: str, dtype: np.dtype, to: np.dtype) -> str:
    """JAX takes a float that is out of range to the nearest integer, and NaN to 0. Triton leaves those undefined."""
    if dtype not in FLOATS or to not in INTEGERS:
        return f"{value}.to({type_of(to)})"
    wide, limits = f"{value}.to(tl.float32)", np.iinfo(to)
    inside = f"tl.where({wide} > {float(limits.min)}, {wide}.to({type_of(to)}), {constant(limits.min, to)})"
    clipped = f"tl.where({wide} >= {limits.max + 1.0}, {constant(limits.max, to)}, {inside})"
    return f"tl.where({value} == {value}, {clipped}, {constant(0, to)})"


def _plain(form: str) -> Callable[..., str]:
    return lambda dtype, *values: form.format(*values)


def _wrapping(function: str) -> Callable[..., str]:
    """Triton's operators would also write a check for overflow, which it drops only after it has paid for it."""
    return lambda dtype, left, right: f"tl.{function}({left}, {right}, sanitize_overflow=False)"


def _extreme(function: str) -> Callable[..., str]:
    def write(dtype: np.dtype, left: str, right: str) -> str:
        return f"tl.{function}({left}, {right}, propagate_nan=tl.PropagateNan.ALL).to({type_of(dtype)})"

    return write


def _negative(dtype: np.dtype, value: str) -> str:
    return f"{value} * {constant(-1, dtype)}" if dtype in FLOATS else f"-{value}"  # Triton's `0 - x` is never -0.0


def _sign(dtype: np.dtype, value: str) -> str:
    return f"tl.where({value} > 0, {constant(1, dtype)}, tl.where({value} < 0, {constant(-1, dtype)}, {value}))"


def _safe_divisor(dtype: np.dtype, left: str, right: str) -> str:
    """1 where the division is undefined in Triton: by 0, or of the least number by -1."""
    overflows = f" | (({left} == {constant(np.iinfo(dtype).min, dtype)}) & ({right} == -1))" if dtype in SIGNED else ""
    return f"tl.where(({right} == 0){overflows}, {constant(1, dtype)}, {right})"


def _quotient(dtype: np.dtype, left: str, right: str) -> str:
    """Both round an integer toward zero."""
    if dtype in FLOATS:
        return f"{left} / {right}"
    return f"tl.where({right} == 0, {constant(-1, dtype)}, {left} // {_safe_divisor(dtype, left, right)})"


def _remainder(dtype: np.dtype, left: str, right: str) -> str:
    return f"tl.where({right} == 0, {left}, {left} % {_safe_divisor(dtype, left, right)})"


def _as_kind(value: str, dtype: np.dtype, kind: str) -> str:
    """The same bits, as a signed ("i") or an unsigned ("u") integer."""
    return value if dtype.kind == kind else bitcast(value, np.dtype(f"{kind}{dtype.itemsize}"))


def _logical_shift(operator: str) -> Callable[..., str]:
    """In JAX a count that is negative, or as large as the width, shifts everything out."""

    def write(dtype: np.dtype, value: str, count: str) -> str:
        value, count = (_as_kind(each, dtype, "u") for each in (value, count))
        shifted = bitcast(f"({value} {operator} {count})", dtype)
        return f"tl.where({count} < {8 * dtype.itemsize}, {shifted}, {constant(0, dtype)})"

    return write


def _arithmetic_shift(dtype: np.dtype, value: str, count: str) -> str:
    unsigned = np.dtype(f"u{dtype.itemsize}")
    limited = f"tl.minimum({_as_kind(count, dtype, 'u')}, {constant(8 * dtype.itemsize - 1, unsigned)})"
    return bitcast(f"({_as_kind(value, dtype, 'i')} >> {_as_kind(limited, unsigned, 'i')})", dtype)


def _leading_zeros(dtype: np.dtype, value: str) -> str:
    return bitcast(f"libdevice.clz({_as_kind(value, dtype, 'i')})", dtype)


RULES = {
    "add": Rule(NUMBERS, _wrapping("add")),
    "sub": Rule(NUMBERS, _wrapping("sub")),
    "mul": Rule(NUMBERS, _wrapping("mul")),
    "square": Rule(NUMBERS, lambda dtype, value: _wrapping("mul")(dtype, value, value)),
    "div": Rule((FLOAT32, *INTEGERS), _quotient),
    "rem": Rule(INTEGERS, _remainder),
    "max": Rule(NUMBERS, _extreme("maximum")),
    "min": Rule(NUMBERS, _extreme("minimum")),
    "neg": Rule(NUMBERS, _negative),
    "abs": Rule((*FLOATS, *SIGNED), _plain("tl.abs({})")),
    "sign": Rule((*FLOATS, *SIGNED), _sign),
    "exp2": Rule((FLOAT32,), _plain("libdevice.exp2({})")),
    "log": Rule((FLOAT32,), _plain("libdevice.log({})")),
    "rsqrt": Rule((FLOAT32,), _plain("libdevice.rsqrt({})")),
    "eq": Rule(DTYPES, _plain("{} == {}")),
    "ne": Rule(DTYPES, _plain("{} != {}")),
    "lt": Rule(DTYPES, _plain("{} < {}")),
    "le": Rule(DTYPES, _plain("{} <= {}")),
    "gt": Rule(DTYPES, _plain("{} > {}")),
    "ge": Rule(DTYPES, _plain("{} >= {}")),
    "and": Rule(BITS, _plain("{} & {}")),
    "or": Rule(BITS, _plain("{} | {}")),
    "xor": Rule(BITS, _plain("{} ^ {}")),
    "not": Rule(BITS, _plain("~{}")),
    "shift_left": Rule(INTEGERS, _logical_shift("<<")),
    "shift_right_logical": Rule(INTEGERS, _logical_shift(">>")),
    "shift_right_arithmetic": Rule(INTEGERS, _arithmetic_shift),
    "clz": Rule(WORDS, _leading_zeros),
}
