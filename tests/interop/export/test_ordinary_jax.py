"""What users write around the layers gives JAX's numbers, also at the ends of each dtype's range."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from support.exporting import assert_same, check_against_jax, exported
from support.oracle import normal

pytestmark = pytest.mark.usefixtures("standard_promotion")

FLOATS = np.float32([0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.3, 7, -20, 100, -100, 3e9, -3e9, np.inf, -np.inf, np.nan])
COMPARING = [jnp.equal, jnp.not_equal, jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal]
COMPARING += [jnp.maximum, jnp.minimum, lambda a, b: jnp.where(a < b, a, b), lambda a, b: lax.clamp(b, a, a | b)]
ALONG_AN_AXIS = [jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.sort, jnp.argsort, jnp.any, jnp.all, jnp.flip]
ALONG_AN_AXIS += [jnp.cumsum, jnp.sum]


def integers(dtype):
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    ends = np.array([least, least + 1, greatest, greatest - 1, greatest // 3], dtype)
    return np.concatenate([ends, np.array([0, 1, 2, 7, -1, -7, 31, 32, 33, 2**31, 2**32 - 5, 2**53 + 1]).astype(dtype)])


def all_pairs(values):
    return np.meshgrid(values, values)


def check_each(functions, *arrays):
    """Entry by entry, since the sizes differ widely."""

    def run(*arrays):
        return [function(*arrays) for function in functions]

    results, wrong = exported(run, *arrays)(*arrays), []
    for index, (function, result, expected) in enumerate(zip(functions, results, jax.jit(run)(*arrays), strict=True)):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        is_float = jnp.issubdtype(result.dtype, jnp.floating)
        same = np.isclose(result, expected, 1e-5, 1e-6, equal_nan=True) if is_float else result == np.asarray(expected)
        if not same.all():
            wrong.append((index, function.__name__, result[~same][:4], np.asarray(expected)[~same][:4]))
    assert not wrong, "\n".join(map(str, wrong))


def along_rows(function):
    return lambda a, b: function(jnp.stack([a, b, a[::-1]], 1), axis=1)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64])
def test_integers(dtype):
    binary = [jnp.add, jnp.subtract, jnp.multiply, lax.div, lax.rem, jnp.floor_divide, jnp.remainder]
    binary += [jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor, lambda a, b: (a + b) // 2]
    binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, lambda a, b: a @ b]
    unary = [jnp.negative, jnp.abs, jnp.sign, jnp.invert, lax.clz, jnp.square, lambda a: a**3, lax.cummax, lax.cummin]
    unary += [lambda a, to=to: a.astype(to) for to in (bool, np.int8, np.uint32, np.int32, np.float32)]
    with jax.enable_x64(dtype == np.int64):
        reductions = map(along_rows, [*ALONG_AN_AXIS, jnp.prod, jnp.cumprod])
        check_each([*binary, *COMPARING, *reductions], *all_pairs(integers(dtype)))
        check_each(unary, integers(dtype))


def test_a_sort_by_two_words():
    high, low = (each.ravel() for each in all_pairs(integers(np.uint32)))
    check_against_jax(lambda *words: lax.sort((*words, jnp.arange(len(low))), num_keys=2), (high, low))


def test_bools():
    functions = [jnp.logical_and, jnp.logical_or, jnp.logical_xor, lambda a, b: ~a, *COMPARING[:-1]]
    check_each([*functions, *map(along_rows, ALONG_AN_AXIS)], *all_pairs(np.array([True, False, False])))


def test_floats():
    binary = [jnp.add, jnp.subtract, jnp.multiply, jnp.divide, lax.rem, jnp.power, jnp.arctan2, jnp.logaddexp]
    binary += [*COMPARING[:-1], jnp.hypot, jnp.copysign, lambda a, b: lax.top_k(a, 5)[1], lambda a, b: lax.cummax(b)]
    binary += [lambda a, b: jnp.clip(a, b, 1), lambda a, b: lax.clamp(-1.0, a, b)]
    check_each([*binary, *map(along_rows, ALONG_AN_AXIS)], *all_pairs(FLOATS))
    unary = [jnp.abs, jnp.sign, jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.trunc, jnp.sqrt, lax.rsqrt, jnp.cbrt]
    unary += [jnp.exp, jnp.exp2, jnp.expm1, jnp.log, jnp.log1p, jnp.log2, jnp.tanh, jnp.sinh, jnp.cosh, lax.erf]
    unary += [lax.erfc, jnp.arcsinh, jnp.arccosh, jnp.arctanh, jnp.tan, jnp.copy, lax.stop_gradient, jax.device_put]
    unary += [lax.optimization_barrier, lambda a: 1e9 * jnp.log1p(a * 1e-9), lambda a: 1e9 * jnp.expm1(a * 1e-9)]
    unary += [jax.grad(lambda a: (a * a + a).sum()), jax.grad(lambda a: jnp.tanh(a).sum())]
    unary += [jnp.arcsin, jnp.arccos, jnp.arctan, jnp.isfinite, jnp.isnan, jnp.isinf, jnp.nan_to_num, jnp.square]
    unary += [jnp.reciprocal, lambda a: a**-2, lambda a: lax.bitcast_convert_type(a, np.int32), jnp.sin, jnp.cos]
    unary += [nnx.relu, nnx.leaky_relu, nnx.elu, nnx.gelu, nnx.silu, nnx.sigmoid, nnx.softplus, nnx.hard_swish]
    unary += [lambda a, to=to: a.astype(to) for to in (bool, np.int8, np.uint8, np.int32, np.uint32, np.float16)]
    check_each([*unary, lambda a: a.astype(jnp.bfloat16).astype(np.float32)], FLOATS)


def test_indices_out_of_range(rng):
    def scatters(name):
        return lambda x, i: getattr(x.at[i], name)(jnp.ones_like(x[i]) * i[:, None, None])

    functions = [lambda x, i: x[i], lambda x, i: x[:, i, 1:], lambda x, i: x[i, :, i], lambda x, i: jnp.take(x, i, 1)]
    functions += [lambda x, i: jnp.take_along_axis(x, i[None, None], 2), lambda x, i: jnp.take(i, i)]
    functions += [lambda x, i: jax.vmap(lambda j: lax.dynamic_slice(x, (j, 1, j), (2, 2, 2)))(i)]
    functions += [lambda x, i: lax.dynamic_slice_in_dim(x, i[0], 3), lambda x, i: jax.nn.one_hot(i, 4)]
    functions += [lambda x, i: lax.dynamic_update_slice(x, -x[:2, :2], (i[0], i[1], 0))]
    functions += [*map(scatters, ("add", "subtract", "multiply", "min", "max")), lambda x, i: x.at[i, 1:3].set(2)]
    functions += [
        lambda x, i: x.at[:, i].add(1, mode="clip"),
        lambda x, i: jax.vmap(lambda r, j: r.at[j].set(0))(x, i[:5]),
    ]
    functions += [lambda x, i: jnp.searchsorted(jnp.sort(x.ravel()), i / 4), lambda x, i: jnp.bincount(i, length=4)]
    functions += [lambda x, i: jnp.nonzero(i > 0, size=9)[0], lambda x, i: jnp.unique(i, size=9)]
    check_each(functions, normal(rng, 5, 4, 3), np.int32([9, -1, 0, 2, 2, -7, 4]))


def test_shapes(rng):
    functions = [lambda x: x[::2, ::-1, 1], lambda x: jnp.roll(x, 2, 1), lambda x: jnp.tile(x, (2, 1, 2))]
    functions += [lambda x: jnp.repeat(x, 2, 1), lambda x: jnp.pad(x, 1, constant_values=3), jnp.transpose, jnp.tril]
    functions += [lambda x: lax.pad(x, 2.0, [(-1, 2, 2), (0, -1, 0), (0, 0, 1)]), lambda x: jnp.split(x, [1], 1)[1]]
    functions += [lambda x: lax.reshape(x, (12, 5), (2, 0, 1)), lambda x: jnp.concatenate([x[:0], x]), lambda x: x[:0]]
    functions += [lambda x: x[:, :0].sum(1), lambda x: x[..., :0] @ x[0, :0], lambda x: jnp.unstack(x, axis=1)[2]]
    functions += [lambda x: jnp.einsum("abc,dbc->bda", x, x), lambda x: jnp.einsum("abc,ad->dcb", x, x[..., 0])]
    functions += [lambda x: jnp.cumsum(x, 1), lambda x: lax.cumsum(x, 1, reverse=True), lambda x: x.var((0, 2))]
    functions += [lambda x: lax.cummin(x, 2, reverse=True), nnx.softmax, nnx.log_softmax, jnp.linalg.norm]
    check_each(functions, normal(rng, 5, 4, 3))


def test_equal_sizes_hide_no_wrong_axis(rng):
    products = ["ab,ac->bc", "ab,ca->bc", "ab,bc->ac", "ab,cb->ac", "ab,ab->a", "ab,ba->", "ab,cd->acbd", "ab,cb->bca"]
    functions = [lambda x, each=each: jnp.einsum(each, x[0, 0], x[1, 1]) for each in products]
    functions += [lambda x: jnp.einsum("abcd,cead->cabe", x, -x), lambda x: x[0, 0, 0] @ x[1], lambda x: x @ x[0, 0, 0]]
    for layout in itertools.product(("NCHW", "NHWC"), ("OIHW", "HWIO"), ("NCHW", "NHWC")):
        for spread in ((1, 1), (2, 1)):
            window = (1, 1), [(1, 0), (2, 1)], spread, None, layout
            functions += [lambda x, window=window: lax.conv_general_dilated(x, x[::-1], *window)]
    functions += [lambda x: lax.conv_general_dilated(x, x[::-1], (1, 2), "SAME", None, None, ("WCHN", "IOWH", "CNWH"))]
    functions += [
        lambda x: lax.broadcast_in_dim(x[0, 0], x.shape, (0, 2)),
        lambda x: lax.slice(x, (0, 1, 0, 1), x.shape, (2, 1, 3, 2)),
    ]
    functions += [lambda x: x + lax.broadcasted_iota(x.dtype, x.shape, 2), lambda x: lax.rev(x, (0, 2))]
    functions += [
        lambda x: lax.select_n(jnp.abs(x).astype(int) % 3, x, -x, x.T),
        lambda x: lax.pow(x, x.astype(int) % 3),
    ]
    functions += [
        lambda x: x.prod((1, 3)),
        lambda x: (x > 0).all((0, 2)),
        lambda x: jax.image.resize(x[0, 0], (3, 5), "linear"),
    ]
    functions += [lambda x: lax.reduce_sum(x, ()), lambda x: lax.reduce_max(x, ()), lambda x: lax.reduce_or(x > 0, ())]
    functions += [lambda x: checkpoint_name(x, "kept")]
    check_each(functions, np.round(3 * normal(rng, 3, 3, 3, 3)))


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_windows(rng, dtype):
    def pool(neutral, combine):
        window = (2, 3, 2), (2, 1, 1), [(1, 2), (0, -1), (1, 1)], (1, 2, 1), (2, 1, 3)
        return lambda x: lax.reduce_window(x, np.array(neutral, dtype), combine, *window)

    least, greatest = (-np.inf, np.inf) if dtype == np.float32 else (-128, 127)
    pools = [pool(0, lax.add), pool(least, lax.max), pool(greatest, lax.min)]
    check_each(pools, (40 * normal(rng, 5, 5, 4)).astype(dtype))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_dense_convolutions(rng, axes):
    def conv(stride, ends, spread, dilation, groups):
        window = (stride,) * axes, [ends] * axes, (spread,) * axes, (dilation,) * axes
        return lambda x, kernel: lax.conv_general_dilated(x, kernel[:, : 4 // groups], *window, None, groups)

    functions = [conv(2, (1, 0), 1, 1, 1), conv(1, (0, 3), 1, 2, 2), conv(1, (1, 2), 2, 1, 1), conv(1, (4, 0), 3, 2, 2)]
    functions += [conv(1, (-1, 2), 1, 1, 1), conv(1, (-1, 1), 2, 1, 1), conv(2, (1, 1), 2, 1, 1)]
    layout = ["N" + "DHW"[-axes:] + "C", "DHW"[-axes:] + "IO", "N" + "DHW"[-axes:] + "C"]
    functions += [
        lambda x, kernel: lax.conv_general_dilated(
            jnp.moveaxis(x, 1, -1), kernel.T, (1,) * axes, "SAME", dimension_numbers=layout
        )
    ]
    check_each(functions, *(np.round(4 * normal(rng, 2, 4, *[size] * axes)) for size in (5, 2)))


def test_a_dense_head(rng):
    rngs = nnx.Rngs(0)
    layers = [nnx.Conv(4, 6, (3, 2), 2, feature_group_count=2, rngs=rngs), nnx.BatchNorm(6, rngs=rngs), nnx.relu]
    layers += [nnx.ConvTranspose(6, 4, (2, 2), (2, 2), rngs=rngs), nnx.LayerNorm(4, rngs=rngs)]
    layers += [lambda x: nnx.max_pool(x, (3, 3), padding="SAME"), lambda x: nnx.avg_pool(x, (2, 2), (2, 2))]
    layers += [nnx.Conv(4, 4, (3, 3), kernel_dilation=2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)]
    model = nnx.Sequential(*layers, nnx.Linear(4, 3, rngs=rngs))
    model.eval()
    image = normal(rng, 2, 9, 8, 4)
    spoiled = image.copy()
    spoiled[0, 0, 0, 0] = np.nan
    check_against_jax(lambda image: model(image), (image,), (spoiled,), tolerance=1e-4)


def test_control_flow(rng):
    def halve(x):
        return lax.while_loop(lambda state: state[0] > 0.1, lambda state: (state[0] / 2, state[1] + 1), (x, 0))

    def function(x, count):
        scanned = lax.scan(lambda total, row: (total * x[0] + row, total), x[1], x, reverse=True)
        looped = lax.fori_loop(0, count, lambda i, total: total + x[i], x[0])
        chosen = lax.switch(count, [jnp.sin, jnp.cos, jax.checkpoint(jnp.tanh)], x)
        return scanned, looped, chosen, jax.vmap(halve)(x[0]), lax.map(jnp.sum, x[:0]), jax.grad(lambda x: x.max())(x)

    check_against_jax(function, *((normal(rng, 4, 3), np.int32(count)) for count in (0, 1, 3)))


def test_a_branch_that_is_not_taken_does_not_run():
    def function(x):
        return lax.cond(x > 0, lambda: lax.while_loop(lambda y: y < 9, lambda y: 2 * y, x), lambda: x)

    run = exported(function, np.float32(1))
    assert_same(run(np.float32(1)), np.float32(16))
    assert_same(run(np.float32(0)), np.float32(0))
