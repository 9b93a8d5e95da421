"""Worked examples of failures that users have met in other libraries' layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import nn
from support.oracle import assert_equal, channel, column, taps


def test_indice_key_reused_wrongly():
    wide, tall = (nn.SubMConv2d(1, 1, size, indice_key="a", rngs=nnx.Rngs(0)) for size in [(1, 3), (3, 1)])
    with pytest.raises(ValueError, match=r"indice_key='a' has kernel_size=\(1, 3\)"):
        tall(wide(sj.sparse_tensor(channel([1]), [[0, 0]])))
    layer = nn.SubMConv1d(1, 1, indice_key="a", rngs=nnx.Rngs(0))
    plans = layer(sj.sparse_tensor(channel([1, 2]), column([0, 1]))).plans
    other = sj.sparse_tensor(channel([1, 2]), column([0, 5])).with_plans(plans)
    with pytest.raises(sj.GridError, match=r"indice_key='a'.*row 1"):
        layer(other)
    out = jax.jit(layer)(other)
    assert np.isnan(out.features).all() and not out.grid.ok


def test_inverse_restores_the_sites():
    options = {"indice_key": "a", "kernel_init": lambda *_: jnp.asarray(taps([1, 10])), "rngs": nnx.Rngs(0)}
    down = nn.SparseConv1d(1, 1, 2, stride=2, use_bias=False, **options)
    up = nn.SparseInverseConv1d(1, 1, 2, bias_init=nnx.initializers.constant(0.5), **options)
    out = up(down(sj.sparse_tensor(channel([1, 2, 3]), column([4, 0, 1]), spatial_shape=(5,))))
    assert (out.grid.coords[:, 0].tolist(), out.grid.spatial_shape) == ([4, 0, 1], (5,))
    assert_equal(out.features, channel([0.5, 32.5, 320.5]))


def test_half_precision_batch_norm():
    norm = nn.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
    out = norm(sj.sparse_tensor(channel([300, -300], np.float16), column([0, 1])))
    assert out.features.dtype == np.float16
    assert_equal(out.features, channel([1, -1]))
    assert_equal(norm.var[...], [180000])


@pytest.mark.parametrize("values", [[5], []])
def test_batch_norm_of_one_row_or_none(values):
    norm = nn.BatchNorm(1, rngs=nnx.Rngs(0))
    x = sj.sparse_tensor(channel(values), column(range(len(values)), int), capacity=4)
    assert_equal(norm(x).features, np.zeros((4, 1)))
    gradients = nnx.grad(lambda norm, f: jnp.exp(norm(x.with_features(f)).features).sum(), argnums=(0, 1))(
        norm, x.features
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert (norm.mean[...].tolist(), norm.var[...].tolist()) == ([0], [1])
