"""Our lowering as a compiler: each primitive that it takes, in each dtype, runs in the simulator against JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.pallas import blocks
from sparsejax.backends.gpu.triton._arithmetic import DTYPES, FLOATS, NUMBERS, WORDS
from sparsejax.backends.gpu.triton._printer import PRIMITIVES
from support import ptx
from support.oracle import assert_equal
from support.simulating import compiled, compiler_of

SIDE = 32  # each operand is a matrix, and between them two hold every pair of so many edge values
FLOAT_EDGES = [
    *(np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -0.75, 1.5, 2.5, -2.5, 7, 1e-4, 1 / 3, 1 + 2**-8, 1 + 3 * 2**-11),
    *(127, 127.9, 128, -128.9, -129, 300, 65504, 65520, 2**31 - 128, 2**31, -(2**31), -3e9, 2**32 - 256, 2**32, 3e38),
]
INTEGER_EDGES = [
    *(0, 1, -1, 2, -2, 3, -3, 7, -7, 8, 9, 31, 32, 33, -32, 64, 100, 127, -128, 128, 255, 256, 2049, 65519, 65520),
    *(2**24 + 1, 2**24 + 3, 2**24 + 2**16 + 1, 2**30, 2**31 - 1, -(2**31), 1 - 2**31),
]
APPROXIMATE = {"div": 2e-7, "rsqrt": 2e-7, "log": 2e-7, "exp2": 1e-5}  # in float32; JAX's exp2 goes by way of exp
UNSIGNED_ZERO = {"max", "min", "reduce_max", "reduce_min", "reduce_sum"}  # XLA leaves open which of two zeros wins


def edges(dtype):
    values = np.float32(FLOAT_EDGES) if dtype in FLOATS else np.int64(INTEGER_EDGES)
    with np.errstate(over="ignore"):
        return (values % 2 if dtype == np.bool_ else values).astype(dtype)


def all_pairs(dtype):
    return np.stack(np.meshgrid(edges(dtype), edges(dtype), indexing="ij"))


def as_matrix(value):
    return lax.broadcast_in_dim(value, (SIDE, SIDE), tuple(range(value.ndim)))


def unary(function):
    return lambda x, y: [function(x)]


def binary(function):
    """With a constant on either side too, which Triton folds in ways of its own."""

    def uses(x, y):
        constants = edges(x.dtype)[[0, 2, 4, 12, -2]]
        return [function(x, y), *(function(x, each) for each in constants), function(constants[-1], y)]

    return uses


def reduction(function):
    def uses(x, y):
        if function is lax.reduce_sum and x.dtype in FLOATS:  # so that the order of a sum does not matter
            x, y = (jnp.where(abs(each) < np.inf, jnp.sign(each), each) for each in (x, y))
        # Each row and column has other values, so that only a few are left with a NaN.
        upper = lax.iota(np.int32, SIDE)[:, None] <= lax.iota(np.int32, SIDE)[None]
        values = jnp.where(upper, y, jnp.ones_like(y))
        return [function(x, (1,)), *(function(values, axes) for axes in [(0,), (1,), (0, 1)])]

    return uses


def iotas(x, y):
    return [lax.broadcasted_iota(dtype, (SIDE, SIDE), axis) for dtype in NUMBERS for axis in range(2)]


def broadcasts(x, y):
    column = x.astype(np.float32).max(1).astype(x.dtype)
    spread = [lax.broadcast_in_dim(column, (SIDE, SIDE), (axis,)) for axis in range(2)]
    return [
        *spread,
        jnp.broadcast_to(column[:, None], (SIDE, SIDE)),
        *(jnp.full_like(x, each) for each in edges(x.dtype)),
    ]


def bitcasts(x, y):
    return [lax.bitcast_convert_type(x, to) for to in NUMBERS if to.itemsize == x.dtype.itemsize and to != x.dtype] or [
        x
    ]


def conversions(x, y):
    accepted = [to for to in DTYPES if not (x.dtype in WORDS and to == jnp.bfloat16)]
    return [lax.convert_element_type(each, to) for to in accepted for each in (x, *edges(x.dtype)[[5, 12]])]


UNARY = {
    **{name: getattr(lax, name) for name in ("square", "neg", "abs", "sign", "exp2", "log", "rsqrt", "clz")},
    "not": lax.bitwise_not,
    "transpose": lambda x: x.T,
    "stop_gradient": lax.stop_gradient,
}
BINARY = {
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "div", "rem", "max", "min")},
    **{name: getattr(lax, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{name: getattr(lax, name) for name in ("shift_left", "shift_right_logical", "shift_right_arithmetic")},
}
USES = {
    **{name: unary(function) for name, function in UNARY.items()},
    **{name: binary(function) for name, function in BINARY.items()},
    **{name: reduction(getattr(lax, name)) for name in ("reduce_sum", "reduce_max", "reduce_min")},
    "cumsum": lambda x, y: [lax.cumsum(x, 0), lax.cumsum(y, 1)],
    "select_n": lambda x, y: [lax.select_n(x < y, x, y), lax.select_n(np.True_, x, y)],
    "broadcast_in_dim": broadcasts,
    "convert_element_type": conversions,
    "bitcast_convert_type": bitcasts,
}


def run(program, operands, out, capability=90, grid=(1,), **options):
    call = blocks.call(program, "test", out, grid, compiler_of("triton", capability))
    code, programs, arguments = compiled("triton", capability, call, operands)
    return ptx.launch(code, programs, operands, out, arguments=arguments, **options)


def both_ways(function, operands, capability=90):
    """The results of a function of square blocks, from the simulator and from JAX."""

    def matrices(*blocks):
        return list(map(as_matrix, function(*blocks)))

    def program(*refs):
        side = blocks.span(0, SIDE, SIDE)
        results = matrices(*(blocks.load(ref, side, side) for ref in refs[: len(operands)]))
        for ref, block in zip(refs[len(operands) :], results, strict=True):
            blocks.store(ref, side, side, block)

    expected = jax.device_get(matrices(*map(jnp.asarray, operands)))  # with no `jit`, which would simplify `x - 0`
    return run(program, list(operands), jax.eval_shape(matrices, *operands), capability), expected


def assert_same(name, ours, theirs):
    if ours.dtype not in FLOATS:
        return np.testing.assert_array_equal(ours, theirs, name, strict=True)
    # XLA on a CPU takes a number that is not normal for zero.
    ours, theirs = (np.where(abs(each) < 2**-126, 0 * each, each) for each in np.float64([ours, theirs]))
    np.testing.assert_allclose(ours, theirs, APPROXIMATE.get(name, 0), err_msg=name)
    if name not in UNSIGNED_ZERO:
        np.testing.assert_array_equal(np.signbit(ours)[ours == 0], np.signbit(theirs)[ours == 0], f"{name}'s zeros")
    return None


def test_every_primitive_has_a_test():
    assert set(PRIMITIVES) == {*USES, "dot_general", "iota", "program_id"}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize(
    ("dtype", "capability"), [*itertools.product(DTYPES, [90]), *itertools.product(FLOATS, [80])], ids=str
)
def test_the_primitives_on_their_edge_values(dtype, capability, part):
    """Many in one kernel, since each compilation takes longer than its simulation."""
    names = [name for name in USES if dtype in PRIMITIVES[name]][part::4]
    operands = all_pairs(dtype)
    owners = [name for name in names for _ in jax.eval_shape(USES[name], *operands)]
    results = both_ways(lambda x, y: [each for name in names for each in USES[name](x, y)], operands, capability)
    for name, ours, theirs in zip(owners, *results, strict=True):
        assert_same(name, ours, theirs)


def test_iota():
    for ours, theirs in zip(*both_ways(iotas, all_pairs(np.int32)), strict=True):
        assert_same("iota", ours, theirs)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", PRIMITIVES["dot_general"], ids=str)
def test_products(rng, dtype, capability):
    """Of small integers, so that every order of a sum is exact, and of those that only full precision can hold."""
    operands = rng.integers(-128, 128, (2, SIDE, SIDE)).astype(dtype)
    sums = np.int32 if dtype == np.int8 else np.float32
    if dtype != np.int8:
        operands[0, 3, 5], operands[0, 8, 9], operands[1, 20, 2] = np.inf, -np.inf, np.nan

    def products(x, y):
        plain = [blocks.dot(x, y, axes, "default", sums) for axes in itertools.product(range(2), repeat=2)]
        longer = x * np.float32(33) if dtype == np.float32 else x  # more digits than TF32 has
        return [*plain, blocks.dot(longer, y, (1, 0), "highest", sums)]

    for ours, theirs in zip(*both_ways(products, operands, capability), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("first", "end"), [(0, 5), (-2, 1), (3, 3), (4, -1)])
def test_loops(first, end):
    """They nest, may take no step, and may pass one value that they carry on to another."""

    def loops(x, y):
        def step(outer, state):
            old, new = state
            return lax.fori_loop(np.int32(0), outer, lambda inner, total: total + inner * x, new), old + outer

        bounds = x.min() + first, x.min() + end
        lagging = lax.fori_loop(*bounds, lambda _, state: (state[0] + 1, state[0]), (x, x))
        return *lax.fori_loop(*bounds, step, (x, jax.nn.relu(y))), *lagging

    operands = np.stack(np.meshgrid(*np.int32([range(SIDE), range(-9, SIDE - 9)])))
    jax.tree.map(assert_equal, *both_ways(loops, operands))


def test_program_ids():
    def program(base_ref, out_ref):
        x, y, z = map(pl.program_id, range(3))
        blocks.store_number(out_ref, y * 4 + z, (x * base_ref[0] + y) * base_ref[0] + z, x)

    x, y, z = np.indices((2, 3, 4))
    assert_equal(
        run(program, [np.int32([10])], [blocks.integers(2, 12)], grid=(2, 3, 4))[0],
        (100 * x + 10 * y + z).reshape(2, 12),
    )


@pytest.mark.parametrize("matrix", [True, False])
@pytest.mark.parametrize("rows", [2**25, 2**25 + 1, 2**26 + 1], ids=["up to 2^31", "past 2^31", "past 2^32"])
def test_loads_at_far_offsets(rows, matrix):
    wanted = np.int32([0, rows // 2, rows - 1, rows])
    array = np.zeros((rows, 64), np.int8)  # only the pages that are touched take memory
    array[wanted[:3]] = np.arange(192).reshape(3, 64) - 99

    def program(array_ref, rows_ref, out_ref):
        few, columns = blocks.span(0, 4, 4), blocks.span(0, 64, 64)
        far = blocks.row_span(blocks.load_vector(rows_ref, few, 0), rows)
        indices = far.indices[:, None], columns.indices[None]
        blocks.store(out_ref, few, columns, array_ref.load(indices, far.valid[:, None], 7, matrix=matrix))

    (found,) = run(program, [array, wanted], [jax.ShapeDtypeStruct((4, 64), np.int8)])
    assert_equal(found, np.concatenate([np.arange(192).reshape(3, 64) - 99, np.full((1, 64), 7)]))


@pytest.mark.parametrize("matrix", [True, False])
def test_stores_past_2_to_the_31(matrix):
    def program(row_ref, out_ref):
        columns = blocks.span(0, 64, 64)
        blocks.store(out_ref, blocks.span(0, 1, 1, row_ref[0]), columns, columns.indices[None], matrix=matrix)

    out = jax.ShapeDtypeStruct((2**25 + 1, 64), np.int8)
    (result,) = run(program, [np.int32([2**25])], [out], fills_results=False)
    assert_equal(result[-1], np.arange(64))
    assert_equal(result[0], np.full(64, -1))  # as the simulator leaves what is never written
