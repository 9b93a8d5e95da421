"""The attention layer, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import nn
from support import attention as oracle
from support.oracle import assert_close, normal, random_sites


@pytest.mark.parametrize("rotary", [False, True])
def test_the_layer(rng, rotary):
    coords, batch = random_sites(rng, 30, (6, 6), 2)
    x = sj.sparse_tensor(normal(rng, 30, 20), coords + 2**24, batch, batch_size=2, capacity=32)
    layer = nn.Attention(20, 2, rotary=rotary, rotary_base=100, rngs=nnx.Rngs(0))
    layer.qkv.bias[...], layer.proj.bias[...] = normal(rng, 60), normal(rng, 20)
    out = nnx.jit(nn.Attention.__call__)(layer, x)

    def linear(layer, rows):
        return np.float64(rows) @ np.asarray(layer.kernel[...]) + np.asarray(layer.bias[...])

    query, key, value = linear(layer.qkv, x.features[:30]).reshape(30, 3, 2, 10).transpose(1, 0, 2, 3).copy()
    for heads in (query, key) if rotary else ():  # two pairs for each axis, and two channels that stay
        heads.view(np.complex128)[..., :4] *= np.exp(1j * np.kron(coords, [1, 0.1]))[:, None]
    seen = {row: np.flatnonzero(batch == batch[row]) for row in range(30)}
    mixed = oracle.attention(query, key, value, value, seen, 10**-0.5)[0]
    assert_close(out.features, np.pad(linear(layer.proj, mixed.reshape(30, 20)), ((0, 2), (0, 0))))


def test_the_layer_refuses_groups_of_other_sites_and_heads_too_small_to_turn():
    x, other = sj.sparse_tensor(np.ones((2, 2), "f"), [[0], [1]]), sj.sample_groups(sj.make_grid([[0], [2]]))
    layer = nn.Attention(2, 1, rngs=nnx.Rngs(0))
    with pytest.raises(sj.GridError, match="x and groups"):
        layer(x, other)
    out = nnx.jit(nn.Attention.__call__)(layer, x, other)
    assert np.isnan(out.features).all() and not out.grid.ok
    with pytest.raises(ValueError, match="rotary needs two channels"):
        nn.Attention(2, 2, rotary=True, rngs=nnx.Rngs(0))(x)


@pytest.mark.parametrize("grouping", ["windows", "patches"])
def test_a_far_site_costs_the_others_no_digits(rng, backend, grouping):
    layer, features = nn.Attention(8, 1, rotary=True, rngs=nnx.Rngs(0)), 3 * normal(rng, 9, 8)

    @jax.jit
    def near_rows(start, far):
        x = sj.sparse_tensor(features, jnp.append(start + jnp.arange(8), far)[:, None])
        groups = sj.window_groups(x.grid, 4) if grouping == "windows" else sj.patch_groups(x.grid, 4)
        return layer(x, groups).features[:8]

    expected = near_rows(0, 100)
    assert_close(near_rows(0, -(2**26)) if grouping == "windows" else near_rows(0, 2**26), expected)
    assert_close(near_rows(2**29, 2**29 + 100), expected)
