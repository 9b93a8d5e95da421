"""The norms' residual, activation and derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support.norms import check_norm, norm_operands, our_norm, padded_grid, textbook_norm
from support.oracle import assert_close, assert_equal, normal
from support.tensors import line


@pytest.fixture(scope="module")
def grid():
    return padded_grid(np.random.default_rng(0))


@pytest.mark.parametrize(
    ("groups", "with_residual", "activation"),
    [(None, False, "relu"), (None, True, "relu"), (None, True, None), (None, True, jnp.tanh), (3, True, "h_swish")],
)
def test_results_and_gradients(rng, grid, groups, with_residual, activation):
    check_norm(rng, grid, 21, groups, with_residual, activation)


@pytest.mark.parametrize(("groups", "dtype"), [(None, jnp.bfloat16), (None, np.float32), (2, np.float32)])
def test_many_rows_on_each_backend(rng, backend, groups, dtype):
    with sj.default_backend(None):
        grid = padded_grid(rng, 700)
    check_norm(rng, grid, 70, groups, True, "relu", dtype)


def test_a_large_mean_costs_no_digits(rng, backend):
    """Quarters about a million are exact in float32, and their squares are not."""
    quarters = rng.integers(-8, 9, (700, 40)) / 4
    out, _ = jax.jit(sj.batch_norm)(
        sj.sparse_tensor(np.float32(1e6 + quarters), np.arange(700)[:, None], backend="xla")
    )
    assert_close(out.features, (quarters - quarters.mean(0)) / np.sqrt(quarters.var(0) + 1e-5))


@pytest.mark.parametrize(("groups", "activation"), [(None, "relu"), (2, "h_swish")])
def test_forward_mode_and_second_derivatives(rng, grid, groups, activation):
    operands = norm_operands(rng, grid, 4, True)
    tangents, weights = tuple(normal(rng, *each.shape) for each in operands), normal(rng, grid.capacity, 4)

    def derivatives(norm, operands):
        def loss(operands):
            return (jnp.sin(norm(grid, groups, *operands, activation=activation)) * weights).sum()

        def along(operands):
            return sum((each * tangent).sum() for each, tangent in zip(jax.grad(loss)(operands), tangents, strict=True))

        return jax.jvp(jax.value_and_grad(loss), (operands,), (tangents,))[1], jax.grad(along)(operands)

    run = jax.jit(lambda operands: [derivatives(norm, operands) for norm in (our_norm, textbook_norm)])
    jax.tree.map(assert_close, *run(operands))


def test_given_statistics_have_gradients_too(rng, grid):
    features, scale, bias = norm_operands(rng, grid, 3, False)
    mask, running = np.asarray(grid.mask), (normal(rng, 3), 1 + normal(rng, 3) ** 2)

    def ours(features, scale, bias, running):
        options = {"scale": scale, "bias": bias, "use_running_average": True, "activation": "relu"}
        return sj.batch_norm(sj.SparseTensor(features, grid), running=running, **options)[0].features[mask]

    def expected(features, scale, bias, running):
        return jax.nn.relu(
            (features[mask] - running[0][None]) * (scale / jnp.sqrt(running[1] + 1e-5))[None] + bias[None]
        )

    def slopes(norm):
        return jax.jit(jax.grad(lambda operands: jnp.sin(norm(*operands)).sum()))((features, scale, bias, running))

    jax.tree.map(assert_close, slopes(ours), slopes(expected))


def test_the_gradients_of_a_norm_pooled_over_an_axis(rng, grid):
    """Two halves that pool their statistics are one batch."""
    operands, halves = (
        norm_operands(rng, grid, 5, True),
        functools.partial(jax.tree.map, lambda a: a.reshape(2, 45, -1)),
    )
    weights = normal(rng, grid.capacity, 5)

    def pooled(features, scale, bias, residual):
        def half(features, residual, mask):
            x = sj.sparse_tensor(features, np.arange(45)[:, None], mask=mask[:, 0])
            options = {"axis_name": "half", "residual": residual, "activation": jax.nn.relu}
            return sj.batch_norm(x, scale=scale, bias=bias, **options)[0].features

        return jax.jit(jax.vmap(half, axis_name="half"))(*halves((features, residual, grid.mask))).reshape(90, 5)

    def slopes(norm):
        return jax.jit(jax.value_and_grad(lambda operands: (norm(*operands) * weights).sum()))(operands)

    jax.tree.map(assert_close, slopes(pooled), slopes(functools.partial(textbook_norm, grid, None, activation="relu")))


def test_a_residual_on_other_sites_is_refused():
    with pytest.raises(sj.GridError, match="x and residual"):
        sj.batch_norm(line([1, 2]), residual=line([1, 3]))
    out, _ = jax.jit(lambda x, other: sj.batch_norm(x, residual=other, activation="relu"))(line([1, 2]), line([1, 3]))
    assert not out.grid.ok and np.isnan(out.features).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"residual": np.ones((2, 3), "f")}, ValueError, "residual"),
        ({"residual": line([1, 2, 3])}, ValueError, "residual must have features"),
        ({"activation": "gelu"}, ValueError, "activation"),
        ({"activation": 3}, TypeError, "activation must be a function"),
    ],
)
def test_a_bad_ending_is_named(options, error, message):
    with pytest.raises(error, match=message):
        sj.group_norm(line([1, 2]), 1, **options)


def test_a_wider_residual_widens_the_result():
    x = line([1, 2], [1, 3]).astype(jnp.bfloat16)
    with jax.numpy_dtype_promotion("standard"):
        out, _ = sj.batch_norm(x, epsilon=0, residual=np.float32([[1.001], [2]]), activation="relu")
    assert_equal(out.features, np.float32([[1.001], [2]]) + np.float32([[-1], [1]]))
