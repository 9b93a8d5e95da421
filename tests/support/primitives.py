"""For each primitive that can be exported, calls that reach it, and operands of each dtype to call them on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES = list(map(jnp.dtype, DTYPES.split()))


class Operands(NamedTuple):
    many: np.ndarray  # a vector of the edge values, and of random ones of all sizes
    a: np.ndarray  # with `b`, each pair of the edge values and a few others
    b: np.ndarray
    mixed: np.ndarray  # [5, 6, 19]; edge values in no order
    terms: np.ndarray  # [5, 6, 19]; numbers whose sums and products do not depend on their order
    indices: np.ndarray  # a vector of int32, in range and out of it


def is_float(dtype):
    return jnp.issubdtype(dtype, jnp.floating)


def edge_values(dtype):
    if dtype == np.bool_:
        return np.array([False, True])
    if not is_float(dtype):
        near_powers = [2**bits + step for bits in (7, 8, 15, 16, 24, 31, 32, 53, 63) for step in (-1, 0, 1)]
        sizes, limits = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, *near_powers], jnp.iinfo(dtype)
        values = {*sizes, *(-each for each in sizes), limits.max, limits.max - 1, limits.max // 3}
        return np.array(sorted(each for each in values if limits.min <= each <= limits.max), dtype)
    limits = jnp.finfo(dtype)
    eps, tiny, greatest = map(float, (limits.eps, limits.tiny, limits.max))
    sizes = [0, tiny, 1e-20, 1e-6, eps, 0.3, 0.5 - eps / 4, 0.5, 1 - eps / 2, 1, 1 + eps, 1.5, np.pi / 2, 2, 2.5, 3]
    sizes += [np.pi, 4, 9, 20, 27, 89, 128, 256, 710, 1 / eps + 1, 2.0**31, 2.0**32, 2.0**63, 2.0**64, greatest, np.inf]
    return _normal([*sizes, *np.negative(sizes), np.nan], dtype)


def _normal(values, dtype):
    """On a CPU, XLA takes subnormal numbers for 0."""
    values = np.asarray(values, np.float64)
    with np.errstate(over="ignore"):
        return np.where(abs(values) < float(jnp.finfo(dtype).tiny), np.copysign(0, values), values).astype(dtype)


def random_values(rng, dtype, count):
    if not is_float(dtype):
        bits = rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)
        return (bits & 1 if dtype == np.bool_ else bits).astype(dtype)
    exponents = rng.uniform(-1, 1, count) * rng.choice([2, 7, jnp.finfo(dtype).maxexp - 2], count)
    return _normal(rng.choice([-1, 1], count) * 2**exponents, dtype)


def operands_of(rng, dtype):
    edges, shape = edge_values(dtype), (5, 6, 19)
    few = np.concatenate([edges, random_values(rng, dtype, 8)])
    mixed = terms = rng.choice(few, shape)
    if is_float(dtype):
        terms = rng.choice([-2, -1, -1, -0.5, 0, 0.5, 1, 1, 1, 2], shape).astype(dtype)
        terms[0, 0, 0], terms[1, 2, 17], terms[4, 2, 3] = np.nan, np.inf, -np.inf
        mixed[0], mixed[:, 0, :3], mixed[1, 1], mixed[1, 2] = terms[1], -np.inf, np.inf, -np.inf
        mixed[2, 3] = rng.choice([-0.0, 0], shape[2])
    many = np.concatenate([edges, random_values(rng, dtype, 1000)])
    return Operands(many, *np.meshgrid(few, few), mixed, terms, np.int32([9, -1, 0, 2, 2**31 - 1, -(2**31), 4, -7]))


def _unary(function):
    return [lambda v: function(v.many)]


def _binary(function):
    """Runtimes have other code for an operand that is one number, and rewrite some nodes if it is a constant."""
    cases = [lambda v: function(v.a, v.b), lambda v: function(v.many, v.b[-1, 0])]
    return [*cases, lambda v: function(np.ones((), v.a.dtype), v.many), lambda v: function(v.many, _two(v))]


def _two(v):
    return np.array(2).astype(v.a.dtype)


def _reduction(function, field):
    along = [lambda v, axes=axes: function(getattr(v, field), axes) for axes in [(0,), (1,), (2,), (2, 0), ()]]
    return [
        *along,
        lambda v: function(getattr(v, field)[:, :0], (1,)),
        lambda v: function(getattr(v, field)[3, 1], (0,)),
    ]


def _along_an_axis(function, field):
    return [lambda v, axis=axis: function(getattr(v, field), axis) for axis in (0, 2)]


def _running(function, field):
    return [lambda v: function(getattr(v, field), 0), lambda v: function(getattr(v, field), 2, reverse=True)]


def _pool(combine, neutral, field):
    """The first windows hold only padding."""
    window = (2, 1, 2), (2, 1, 1), [(2, 1), (0, -1), (1, 1)], (1, 2, 1), (1, 1, 3)
    return [lambda v: lax.reduce_window(getattr(v, field), np.array(neutral(v.a.dtype), v.a.dtype), combine, *window)]


def _ends(dtype):
    if dtype == np.bool_:
        return False, True
    return (-np.inf, np.inf) if is_float(dtype) else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)


def _scatter(name, field, indices=lambda v: v.indices % 7):
    def scatter(v):
        array = getattr(v, field)
        return getattr(array[0].at[indices(v)], name)(array[1:3].reshape(-1, 19)[:8])

    return [scatter]


def _small(array):
    """Large integers would be rounded on their way into a sum of floats."""
    return lax.rem(array, np.array(100, array.dtype)) if jnp.issubdtype(array.dtype, jnp.integer) else array


def _conv(axes=1, stride=1, ends=(1, 0), spread=1, dilation=1, groups=1, **options):
    def conv(v):
        terms = _small(v.terms) if options else v.terms
        image, kernel = terms[2:4, :4, :8], terms[2:4, 1 : 1 + 4 // groups, 8:10]
        image, kernel = (each.reshape(*each.shape[:2], *[1] * (axes - 1), -1) for each in (image, kernel))
        window = (stride,) * axes, [ends] * axes, (spread,) * axes, (dilation,) * axes
        return lax.conv_general_dilated(image, kernel, *window, None, groups, **options)

    return conv


def _floats(array):
    """The array. For other dtypes it raises what JAX does when it does not allow them."""
    lax.ceil(array)
    return array


def _total_order(name):
    """Only `searchsorted` compares like this, and only floats."""
    return [lambda v: getattr(primitives, f"{name}_p").bind(*map(_floats, (v.a, v.b)))]


def _bitcasts(v):
    """To the integers of the same width, and from those to float32."""
    dtype = v.a.dtype
    if dtype == np.bool_ or (is_float(dtype) and dtype != np.float32):
        return lax.bitcast_convert_type(v.many, dtype)
    targets = [f"{kind}{8 * dtype.itemsize}" for kind in ("int", "uint")] + ["float32"] * (dtype.itemsize == 4)
    return [lax.bitcast_convert_type(v.many, jnp.dtype(each)) for each in targets]


def _index(v):
    """The edge values of an integer dtype serve as indices too."""
    return v.indices if is_float(v.a.dtype) or v.a.dtype == bool else v.a[0]


def _at_each_index(function):
    return lambda v: lax.map(lambda index: function(v.mixed[:, 0, :2], index, np.zeros((), index.dtype)), _index(v))


def _closed_call(v):
    """As the gradient of a `scan` makes, in the versions of JAX that have it."""
    return jax.grad(lambda rows: lax.scan(lambda total, row: (total * row, None), rows[0], rows)[0][0])(v.terms[2])


_UNARY = """
    abs acos acosh asin asinh atan atanh cbrt ceil clz cos cosh erf erfc exp exp2 expm1 floor is_finite log log1p
    logistic neg rsqrt sign sin sinh sqrt square tan tanh optimization_barrier
"""
_BINARY = """
    add atan2 div eq ge gt le lt max min mul ne pow rem shift_left shift_right_arithmetic shift_right_logical sub
"""
_ROW = lax.GatherDimensionNumbers((1,), (0,), (0,))

CASES = {name: _unary(getattr(lax, name)) for name in _UNARY.split()}
CASES |= {name: _binary(getattr(lax, name)) for name in _BINARY.split()}
CASES |= {name: _binary(getattr(lax, f"bitwise_{name}")) for name in ("and", "or", "xor")}
CASES |= {name: _total_order(name) for name in ("eq_to", "le_to", "lt_to")}
CASES["pow"] += [lambda v: lax.pow(v.a[:, :8].T, jnp.broadcast_to(v.indices[:, None], (8, len(v.a))))]
CASES["mul"] += [lambda v, to=to: lax.mul(v.a, v.b, out_dtype=to) for to in (np.int16, np.float32)]
CASES |= {
    "not": _unary(lax.bitwise_not),
    "add_any": [lambda v: primitives.add_jaxvals_p.bind(v.a, v.b)],
    "integer_pow": [
        *(lambda v, y=y: primitives.integer_pow_p.bind(v.many, y=y) for y in (0, 1, 2, 3, 21)),
        *(lambda v, y=y: lax.integer_pow(_floats(v.a[0]), y) for y in (-1, -3)),
    ],
    "round": [lambda v, method=method: lax.round(v.many, method) for method in lax.RoundingMethod],
    # Older versions of JAX lack these two, and so never ask for them.
    "log2": _unary(getattr(lax, "log2", lax.log)),
    "one_minus_square": _unary(getattr(lax, "one_minus_square", lax.square)),
    "clamp": [
        lambda v: lax.clamp(lax.neg(v.a), v.b, v.a[::-1, ::-1]),
        lambda v: lax.clamp(lax.neg(v.a[0, 1]), v.many, _two(v)),
    ],
    "select_n": [
        lambda v: lax.select(v.a < v.b.T[::-1, ::-1], v.a, v.b),
        lambda v: lax.select(v.terms > _two(v), v.mixed, v.terms),
        lambda v: lax.select(v.indices[0] > 0, v.many, v.many[::-1]),
        lambda v: jnp.where(_two(v) < v.a[:1].T, v.a, v.b[-1, 0]),
        lambda v: lax.select_n(v.indices % 3, *v.mixed[2, :3, :8]),
    ],
    "convert_element_type": [lambda v, to=to: lax.convert_element_type(v.many, to) for to in DTYPES],
    "bitcast_convert_type": [_bitcasts],
    "reduce_sum": _reduction(lax.reduce_sum, "terms"),
    "reduce_prod": _reduction(lax.reduce_prod, "terms"),
    "reduce_max": _reduction(lax.reduce_max, "mixed"),
    "reduce_min": _reduction(lax.reduce_min, "mixed"),
    "reduce_and": _reduction(lambda array, axes: lax.reduce_and(array.astype(bool), axes), "mixed")[2::3],
    "reduce_or": _reduction(lambda array, axes: lax.reduce_or(~array.astype(bool), axes), "mixed")[::5],
    "argmax": _along_an_axis(lambda array, axis: lax.argmax(array, axis, np.int32), "mixed"),
    "argmin": _along_an_axis(lambda array, axis: lax.argmin(array, axis, np.uint8), "mixed"),
    "cumsum": _running(lax.cumsum, "terms"),
    "cumprod": _running(lax.cumprod, "terms"),
    "cummax": _running(lax.cummax, "mixed")[:1],
    "cummin": _running(lax.cummin, "mixed")[1:],
    "reduce_window_sum": _pool(lax.add, lambda dtype: 0, "terms"),
    "reduce_window_max": _pool(lax.max, lambda dtype: _ends(dtype)[0], "mixed"),
    "reduce_window_min": _pool(lax.min, lambda dtype: _ends(dtype)[1], "mixed"),
    "sort": [lambda v: lax.sort(v.mixed, 1), lambda v: lax.sort((v.a[::-1].ravel(), v.b[::-1].ravel()), num_keys=2)],
    "top_k": [lambda v: lax.top_k(v.mixed, 7)],
    "dot_general": [
        lambda v: lax.dot_general(v.terms, v.terms[::-1], (([2], [2]), ([1], [1]))),
        lambda v: lax.dot_general(*_small(v.terms[2:4]), (([0], [0]), ([], [])), preferred_element_type=np.float64),
        lambda v: lax.dot(v.terms[0, :, :0], v.terms[1, :0]),
    ],
    "conv_general_dilated": [
        _conv(stride=2, dilation=2, groups=2),
        _conv(axes=2, spread=3, ends=(2, -1), groups=2),
        _conv(axes=4, ends=(0, 0), preferred_element_type=np.float64),
    ],
    "gather": [
        lambda v: lax.gather(v.mixed[0], _index(v)[:, None], _ROW, (1, 19), mode="clip"),
        lambda v: lax.gather(v.mixed[0], v.indices[:, None], _ROW, (1, 19), mode="fill"),
    ],
    "scatter": _scatter("set", "mixed", lambda v: v.indices),
    "scatter-add": _scatter("add", "terms"),
    "scatter-sub": _scatter("subtract", "terms"),
    "scatter-mul": _scatter("multiply", "terms"),
    "scatter-max": _scatter("max", "mixed"),
    "scatter-min": _scatter("min", "mixed"),
    "dynamic_slice": [_at_each_index(lambda array, *start: lax.dynamic_slice(array, start, (2, 1)))],
    "dynamic_update_slice": [_at_each_index(lambda array, *start: lax.dynamic_update_slice(array, array[3:], start))],
    "broadcast_in_dim": [lambda v: lax.broadcast_in_dim(v.mixed[:, :1, 0], (2, 5, 3), (1, 2))],
    "concatenate": [lambda v: lax.concatenate([v.mixed, v.mixed[:, :0], v.terms], 1)],
    "iota": [lambda v: lax.broadcasted_iota(v.a.dtype, (2, 300), 1)],
    "pad": [
        lambda v: lax.pad(v.mixed[2], v.b[-1, 0], [(-1, 2, 2), (3, -20, 0)]),
        lambda v: lax.pad(v.mixed[2, :0], v.a[0, -9], [(1, 1, 1), (0, 0, 0)]),
    ],
    "reshape": [lambda v: lax.reshape(v.mixed, (30, 19), (2, 0, 1)), lambda v: v.many[:1].reshape(())],
    "rev": [lambda v: lax.rev(v.mixed, (0, 2))],
    "slice": [lambda v: lax.slice(v.mixed, (1, 0, 2), (5, 5, 19), (2, 1, 5))],
    "split": [lambda v: lax.split(v.mixed, (2, 0, 4), 1)],
    "squeeze": [lambda v: lax.squeeze(v.mixed[:1, :, :1], (0, 2))],
    "stack": [lambda v: jnp.stack([v.mixed, v.terms], 2)],
    "tile": [lambda v: jnp.tile(v.mixed[2], (2, 3))],
    "transpose": [lambda v: lax.transpose(v.mixed, (2, 0, 1))],
    "unstack": [lambda v: jnp.unstack(v.mixed[:, :2], axis=1)],
    "copy": _unary(jnp.copy),
    "device_put": _unary(jax.device_put),
    "name": _unary(lambda array: checkpoint_name(array, "kept")),
    "stop_gradient": _unary(primitives.stop_gradient_p.bind),
    "jit": _unary(jax.jit(lambda array: array[::-1])),
    "custom_jvp_call": _unary(jax.nn.relu),
    "custom_vjp_call": _unary(jax.custom_gradient(lambda array: (array[::-1], lambda slope: slope))),
    "closed_call": [_closed_call],
    "remat2": _unary(jax.checkpoint(lambda array: array[::-1])),
    "cond": [lambda v, i=i: lax.switch(v.indices[i], [lambda: v.a, lambda: v.b, lambda: v.a[::-1]]) for i in (0, 1)],
    "platform_index": [lambda v: lax.platform_dependent(cpu=lambda: v.a, default=lambda: v.b)],
    "scan": [lambda v: lax.scan(lambda last, row: (row, last), v.terms[0], v.mixed, reverse=True)],
    "while": [lambda v: lax.fori_loop(0, v.indices[3], lambda _, rows: jnp.roll(rows, 1, 0), v.mixed)],
}
