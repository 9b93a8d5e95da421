"""`map` takes every function that treats each row alone, and refuses the others."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import sparsejax as sj

pytestmark = pytest.mark.usefixtures("standard_promotion")

# As many channels as rows, so that no shape gives a wrong axis away.
ROWS, ACTIVE = 8, 5
FEATURES, MATRIX, OTHER = np.random.default_rng(0).normal(size=(3, ROWS, ROWS)).astype(np.float32)
LABELS = np.arange(ROWS) % 3


def tensor():
    return sj.sparse_tensor(FEATURES[:ACTIVE], np.arange(ACTIVE)[:, None], capacity=ROWS)


@jax.custom_vjp
def rounded(f):
    return jnp.round(f)


rounded.defvjp(lambda f: (jnp.round(f), None), lambda _, change: (change,))


@jax.custom_jvp
def centred(f):
    return f - f.mean(0)


centred.defjvp(lambda f, change: (centred(*f), centred(*change)))


def halved(row):
    return lax.while_loop(lambda row: abs(row).max() > 0.3, lambda row: row / 2, row)


def attention(f, axis):
    return jax.nn.softmax(jnp.einsum("nhd,ngd->nhg", f, f), axis) @ f


def matrices(f):
    return f[:, :4].reshape(-1, 2, 2) + 4 * np.eye(2)


def window_sum(f, size):
    return lax.reduce_window(f, 0.0, lax.add, size, (1, 1), "SAME")


def convolved(f, size):
    return lax.conv_general_dilated(
        f[None], jnp.ones((size, ROWS, 2)), (1,), "SAME", None, None, ("NWC", "WIO", "NWC")
    )[0]


def checked(f):
    jax.debug.callback(lambda _: None, jnp.isnan(f).any())
    return f


ALONE = {
    "activations": lambda f: jax.nn.gelu(jax.nn.softplus(jax.nn.relu(f)), False) + jax.nn.glu(jnp.tile(f, 2)),
    "linear": lambda f: f @ MATRIX + (MATRIX @ f.T).T,
    "layer norm": lambda f: jax.nn.standardize(f) / jnp.linalg.norm(f, axis=1, keepdims=True),
    "softmax": lambda f: jax.nn.log_softmax(f) + jax.nn.logsumexp(f, 1, keepdims=True),
    "dropout": lambda f: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, f.shape), f, 0),
    "the same rows": lambda f: jnp.concatenate([f * OTHER, jnp.asarray(MATRIX)[LABELS]], 1),
    "heads": lambda f: attention(f.reshape(-1, 2, 4), 2).reshape(f.shape),
    "heads as rows": lambda f: jax.nn.standardize(f.reshape(-1, 4)).ravel().reshape(f.shape),
    "heads first": lambda f: jnp.tanh(f.reshape(-1, 2, 4).swapaxes(0, 1).reshape(-1, 4)).reshape(2, -1, 4).sum(0),
    "channels": lambda f: jnp.pad(f[:, ::-1][:, 1:6:2], ((0, 0), (1, 2)), "reflect")[:, [0, 3]].repeat(2, 1),
    "stacks": lambda f: jnp.stack(jnp.split(f, 2, 1)).max(0) + jnp.stack(jnp.unstack(f[:, :4], axis=1), 1),
    "order": lambda f: jnp.sort(f) + jnp.roll(f.cumsum(1), 1, 1) + lax.top_k(f, 1)[0] + jnp.median(f, 1)[:, None],
    "picks": lambda f: jnp.take_along_axis(f, f.argsort(), 1) * jax.nn.one_hot(f.argmax(1), ROWS),
    "table": lambda f: jnp.asarray(MATRIX)[f.argmax(1)] + jnp.interp(f, jnp.arange(3.0), jnp.arange(3.0) ** 2),
    "writes": lambda f: f.at[:, 0].set(f[:, 1]).at[:, np.array([2, 3])].add(f[:, :2]).at[0].mul(2),
    "dynamic": lambda f: lax.dynamic_update_slice(f, lax.dynamic_slice_in_dim(f, jnp.int32(1), 2, 1), (0, 3)),
    "windows": lambda f: window_sum(f, (1, 3))[:, :2] + convolved(f, 1) + abs(jnp.fft.rfft(f))[:, :2],
    "matrices": lambda f: (jnp.linalg.inv(matrices(f)) * jnp.linalg.eigvalsh(matrices(f))[:, None]).reshape(-1, 4),
    "vmap": jax.vmap(lambda row: halved(MATRIX @ row).at[row.argmax()].set(row[row.argmin()])),
    "gradient": jax.vmap(jax.grad(lambda row: jnp.tanh(row @ MATRIX).sum())),
    "scan over layers": lambda f: lax.scan(lambda f, matrix: (jnp.tanh(f @ matrix), None), f, np.stack([MATRIX] * 2))[
        0
    ],
    "scan over rows": lambda f: lax.map(jax.nn.softmax, f) + lax.map(jnp.sort, f, batch_size=2),
    "control": lambda f: lax.cond(True, lambda: lax.fori_loop(0, 2, lambda _, f: f * f, f), lambda: -f),
    "wrapped": jax.jit(jax.checkpoint(lambda f: rounded(lax.optimization_barrier(f)).astype(jnp.float16))),
    "a test": checked,
    "a constant": lambda f: jnp.ones((ROWS, 2)),
}
MIXING = {
    "mean": lambda f: f - f.mean(0),
    "greatest": lambda f: f / abs(f).max(),
    "softmax": functools.partial(jax.nn.softmax, axis=0),
    "first row": lambda f: f - f[0],
    "other rows": lambda f: f[LABELS],
    "reversed": lambda f: f[::-1],
    "rolled": lambda f: jnp.roll(f, 1, 0),
    "running sum": lambda f: f.cumsum(0),
    "sorted": lambda f: jnp.sort(f, 0),
    "top": lambda f: f + lax.top_k(f.T, 1)[0],
    "product": lambda f: MATRIX @ f,
    "pairs": lambda f: f @ f.T,
    "transposed": lambda f: f.T,
    "with its transpose": lambda f: f + f.T,
    "shuffled": lambda f: f.reshape(2, 4, -1).swapaxes(0, 1).reshape(f.shape),
    "pairs of rows": lambda f: jax.nn.standardize(f.reshape(4, -1)).reshape(f.shape),
    "attention": lambda f: attention(f[None], 2)[0],
    "segments": lambda f: jax.ops.segment_sum(f, LABELS, ROWS),
    "window": lambda f: window_sum(f, (3, 1)),
    "convolution": lambda f: convolved(f, 3),
    "spectrum": lambda f: abs(jnp.fft.fft(f, axis=0)),
    "inverse": jnp.linalg.inv,
    "vmap over channels": jax.vmap(jax.nn.softmax, 1, 1),
    "scan": lambda f: lax.scan(lambda last, row: (row, row - last), jnp.zeros(ROWS), f)[1],
    "all rows in each step": lambda f: lax.map(lambda row: f @ row, f),
    "later steps": lambda f: lax.fori_loop(0, 3, lambda _, pair: (f, pair[0].T), (OTHER, OTHER))[1] + f,
    "stopping": halved,
    "branch": lambda f: lax.cond((f > 0).any(), lambda: f, lambda: -f),
    "a test as a number": lambda f: jnp.where((f > 0).all(0), f, 0),
    "closure": lambda f: jax.jit(lambda: f - f.mean(0))(),
    "custom derivative": centred,
    "remat": jax.checkpoint(centred),
}
WAYS = {
    "eager": lambda function: tensor().map(function),
    "jit": lambda function: jax.jit(lambda x: x.map(function))(tensor()),
    "vmap": lambda function: jax.eval_shape(jax.vmap(lambda x: x.map(function)), sj.stack([tensor()] * 2)),
    "grad": lambda function: jax.grad(lambda f: tensor().with_features(f).map(function).features.sum())(FEATURES),
}


@pytest.mark.parametrize("name", ALONE)
def test_a_function_of_each_row_is_taken(name):
    function = ALONE[name]
    spoiled = np.where(np.arange(ROWS)[:, None] < ACTIVE, FEATURES, 9 * OTHER)
    expected = jax.jit(function)(spoiled)[:ACTIVE]  # which also shows that the padding does not matter to it
    np.testing.assert_allclose(WAYS["jit"](function).features[:ACTIVE], expected, rtol=1e-5, atol=1e-5)
    assert WAYS["vmap"](function).shape == (2, ROWS, expected.shape[1])


@pytest.mark.parametrize("name", ["activations", "control", "wrapped"])
def test_the_results_and_gradients_without_jit_are_the_functions_own(name):
    function = ALONE[name]
    np.testing.assert_array_equal(WAYS["eager"](function).features[:ACTIVE], function(jnp.asarray(FEATURES))[:ACTIVE])
    expected = jax.grad(lambda f: function(f)[:ACTIVE].sum())(FEATURES)
    np.testing.assert_allclose(WAYS["grad"](function), expected, rtol=1e-6)


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("way", ["eager", "jit", "vmap"])
def test_a_function_that_mixes_rows_is_refused(name, way):
    with pytest.raises(ValueError, match=r"fn must (treat each row alone, but it mixes|keep each row)"):
        WAYS[way](MIXING[name])


@pytest.mark.parametrize("way", WAYS)
def test_a_function_that_has_run_before_is_still_seen(way):
    function = jax.jit(MIXING["mean"])
    for _ in range(3):
        function(tensor().features)
        with pytest.raises(ValueError, match=r"`reduce_sum`.*BatchNorm.*global_pool"):
            WAYS[way](function)


def test_what_cannot_be_seen_into_is_refused_by_name():
    with pytest.raises(ValueError, match=r"cannot tell whether `pure_callback`.*with_features"):
        tensor().map(lambda f: jax.pure_callback(np.tanh, f, f))


def test_an_activation_is_checked_too():
    with pytest.raises(ValueError, match="activation must treat each row alone"):
        sj.layer_norm(tensor(), activation=MIXING["softmax"])


def test_the_function_runs_once_and_what_it_keeps_is_valid():
    kept = []
    tensor().map(lambda f: kept.append(2 * f) or f)
    np.testing.assert_array_equal([each[:ACTIVE] for each in kept], [2 * FEATURES[:ACTIVE]])


def test_the_check_adds_nothing_to_the_program(monkeypatch):
    def program():
        def loss(x):
            return x.map(ALONE["activations"]).map(ALONE["wrapped"]).features.sum()

        return jax.jit(jax.grad(loss, allow_int=True)).lower(tensor()).as_text()

    with_check = program()
    monkeypatch.setattr("sparsejax._values.row_functions.call_on_rows", lambda name, function, rows: function(rows))
    assert with_check == program()
