"""A loss that builds its own plan, and a batch of samples with the oracle's gradients for it."""

import jax
import jax.numpy as jnp
import numpy as np

import sparsejax as sj
from support import oracle
from support.oracle import normal, random_sites

ROWS = 30


def down_plan(coords, mask):
    return sj.conv_plan(sj.make_grid(coords, mask=mask), 2, stride=2, capacity=ROWS)


def loss(kernel, features, coords, mask):
    return jnp.square(sj.conv(features, kernel, down_plan(coords, mask))).sum() / 2


def expected_gradients(kernel, features, coords, mask):
    plan, bias = down_plan(coords, mask), np.zeros(kernel.shape[-1])
    out = oracle.conv(features, kernel, bias, np.zeros((ROWS, len(bias))), plan)[0]
    _, d_features, d_kernel, _ = oracle.conv(features, kernel, bias, out, plan)
    return d_kernel, d_features


def batch_with_gradients(rng):
    """A kernel, four samples of which one is empty, and the gradients of their summed loss."""
    coords = np.stack([random_sites(rng, ROWS, (8, 8))[0] for _ in range(4)])
    mask = np.arange(ROWS) < np.array([[30], [11], [0], [24]])
    kernel, features = normal(rng, 2, 2, 2, 3), normal(rng, 4, ROWS, 2)
    d_kernels, d_features = zip(
        *(expected_gradients(kernel, *each) for each in zip(features, coords, mask, strict=True)), strict=True
    )
    return (kernel, features, coords, mask), (sum(d_kernels), np.stack(d_features))


def mapped(kernel, *samples):
    return jax.vmap(loss, (None, 0, 0, 0))(kernel, *samples).sum()
