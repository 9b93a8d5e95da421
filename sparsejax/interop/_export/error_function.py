"""`erf` and `erfc`. ONNX has only the first, runtimes have it only for float32, and `1 - erf` loses the tail."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import chebyshev

from sparsejax.backends.onnx._nodes import elementwise
from sparsejax.backends.onnx._support import is_supported
from sparsejax.interop._export.rewrite import Rewrite, polynomial, with_sign_of

_KNEE = 3.0  # `_KNEE / (_KNEE + x)` takes the whole tail into a short range, on which `erfc(x) * exp(x²)` is smooth
# For each dtype: where the tail underflows, and the degree that gives all its digits.
_FITS: dict[np.dtype, tuple[float, int]] = {np.dtype(np.float32): (10.1, 8), np.dtype(np.float64): (26.5, 22)}


@functools.cache
def _tail_coefficients(end: float, degree: int) -> list[float]:
    """Of `erfc(x) * exp(x²) / nearness`, in powers of `nearness - 1 / 2`."""
    nearness = np.interp(chebyshev.chebpts2(8 * degree), (-1, 1), (_KNEE / (_KNEE + end), 1))
    places = (_KNEE / nearness - _KNEE).astype(np.float32).astype(np.float64)  # so that their squares are exact
    nearness = _KNEE / (_KNEE + places)
    values = np.array([math.erfc(x) * math.exp(x * x) for x in places]) / nearness
    fit = chebyshev.Chebyshev.fit(nearness - 0.5, values, degree)
    return list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))


def _erfc(x: jax.Array, **_: object) -> jax.Array:
    nearness = _KNEE / (_KNEE + abs(x))
    tail = polynomial(_tail_coefficients(*_FITS[x.dtype]), nearness - 0.5) * nearness * jnp.exp(-(x * x))
    return abs(2 * (x < 0).astype(x.dtype) - tail)


def _erf(x: jax.Array, **_: object) -> jax.Array:
    if is_supported("Erf", x.dtype):
        return jnp.minimum(elementwise("Erf", x), jnp.maximum(x, 1))  # older runtimes give 1 for NaN
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
    return jnp.where(abs(x) < 0.5, x * polynomial(series, x * x), with_sign_of(x, 1 - lax.erfc(abs(x))))


REWRITES: dict[str, Rewrite] = {"erf": _erf, "erfc": _erfc}
