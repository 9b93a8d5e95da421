"""The linear layer and the layer norm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support.oracle import assert_close, assert_equal, column, normal
from support.row_wise import ACTIVATIONS, check_layer_norm, check_linear, slope

BACKENDS = [name for name in ("native", "xla") if name in sj.available_backends()]


@pytest.fixture(params=BACKENDS)
def backend(request):
    with sj.default_backend(request.param):
        yield


def tensor(features, **options):
    return sj.sparse_tensor(features, column(range(len(features))), **options)


@pytest.mark.parametrize(
    ("inputs", "outputs", "activation", "dtype"),
    [
        (1, 1, None, np.float32),
        (19, 83, "exact_gelu", np.float32),
        (600, 290, "relu", np.float32),
        (34, 21, "silu", jnp.bfloat16),
        (7, 16, "tanh_gelu", np.float16),
    ],
)
def test_a_linear_layer_and_its_gradients(backend, rng, inputs, outputs, activation, dtype):
    check_linear(rng, inputs, outputs, activation, dtype)


@pytest.mark.parametrize(
    ("channels", "activation", "dtype"),
    [(1, None, np.float32), (35, "h_swish", np.float32), (64, "exact_gelu", jnp.bfloat16), (9, None, np.float16)],
)
def test_a_layer_norm_and_its_gradients(backend, rng, channels, activation, dtype):
    check_layer_norm(rng, channels, activation, dtype)


def test_many_rows(rng):
    check_linear(rng, 20, 17, "silu", rows=9000)
    check_layer_norm(rng, 17, "silu", rows=9000)


@pytest.mark.parametrize("activation", ["silu", "exact_gelu", "tanh_gelu"])
def test_an_activation_and_its_slope_are_right_near_zero_and_far_from_it(backend, activation):
    far = np.geomspace(12, 1e12, 40)
    values = np.concatenate([np.linspace(-12, 12, 4001), far, -far]).astype(np.float32)[:, None]
    x = tensor(values)
    out, change = jax.jvp(
        lambda rows: sj.linear(x.with_features(rows), np.ones((1, 1), "f"), activation=activation).features,
        (values,),
        (np.ones_like(values),),
    )
    wide = values.astype(np.float64)
    assert (abs(np.asarray(out) - ACTIVATIONS[activation](wide)) <= 4e-7 * np.maximum(abs(wide), 1)).all()
    expected = np.where(abs(wide) < 50, slope(activation, wide), wide > 0)
    assert_close(change, expected)


@pytest.mark.parametrize("activation", ["relu", "silu", "exact_gelu", "tanh_gelu"])
def test_a_nan_spoils_its_own_row_only(backend, activation):
    out = sj.linear(tensor(np.float32([[np.nan], [np.inf], [0]])), np.ones((1, 1), "f"), activation=activation)
    assert_equal(out.features[:, 0], [np.nan, np.inf, 0])


def test_a_layer_norm_loses_no_digits_to_an_offset(backend):
    rows = np.float32([[1e7, 1e7 + 2] * 9, [0.1] * 18])
    assert_close(sj.layer_norm(tensor(rows), epsilon=1e-12).features, [[-1, 1] * 9, [0] * 18])


def test_a_function_is_taken_as_it_is(rng):
    """JAX's GELU is the one with tanh, which differs from the exact one by up to 5e-4."""
    rows = 3 * normal(rng, 50, 4)
    for function, expected in [(jax.nn.gelu, ACTIVATIONS["tanh_gelu"]), (jnp.sin, np.sin)]:
        out = sj.linear(tensor(rows), np.eye(4, dtype="f"), activation=function)
        assert_close(out.features, expected(rows.astype(np.float64)))


def test_dtypes_promote(rng):
    x, kernel = tensor(normal(rng, 5, 2, dtype=jnp.bfloat16)), normal(rng, 2, 2, dtype=jnp.bfloat16)
    assert sj.linear(x, kernel, bias=np.ones(2, "f")).dtype == sj.layer_norm(x, scale=np.ones(2, "f")).dtype == x.dtype
    assert sj.linear(x, kernel.astype("f")).dtype == np.float32
    with jax.numpy_dtype_promotion("standard"):
        assert sj.linear(x, kernel, residual=x.astype("f")).dtype == np.float32


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_float32_bias_gets_a_float32_sum(backend, dtype):
    x, kernel = tensor(np.ones((257, 1), dtype)), np.ones((1, 1), dtype)
    pullback = jax.vjp(lambda bias: sj.linear(x, kernel, bias=bias).features, np.zeros(1, "f"))[1]
    assert_equal(*pullback(np.full((257, 1), 256, dtype)), [257 * 256])  # which neither dtype holds


def test_second_derivatives(rng):
    rows, kernel, scale = normal(rng, 4, 3), normal(rng, 3, 3), normal(rng, 3)
    grid = sj.make_grid(column(range(4)), mask=np.arange(4) != 1)

    def ours(rows, kernel, scale):
        x = sj.linear(sj.SparseTensor(rows, grid), kernel, bias=scale, activation="exact_gelu")
        return (sj.layer_norm(x, scale=scale, residual=x, activation="silu").features ** 2).sum()

    def plain(rows, kernel, scale):
        x = jax.nn.gelu(rows[np.array([0, 2, 3])] @ kernel + scale[None], approximate=False)
        return (jax.nn.silu(jax.nn.standardize(x, algorithm="stable") * scale[None] + x) ** 2).sum()

    found, expected = (jax.jit(jax.hessian(each, (0, 1, 2)))(rows, kernel, scale) for each in (ours, plain))
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), found, expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": np.ones((3, 2), "f")}, TypeError, "x must be"),
        ({"kernel": np.ones((3, 4), "f")}, ValueError, "kernel"),
        ({"kernel": np.ones((2, 4), int)}, TypeError, "kernel"),
        ({"bias": np.ones(2, "f")}, ValueError, "bias"),
        ({"residual": np.ones((3, 2), "f")}, ValueError, "residual"),
        ({"activation": "gelu"}, ValueError, "activation.*exact_gelu.*tanh_gelu"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        sj.linear(**{"x": tensor(np.ones((3, 2), "f")), "kernel": np.ones((2, 4), "f")} | options)
