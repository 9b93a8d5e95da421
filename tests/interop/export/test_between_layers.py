"""The steps between layers, which work on a convolution's whole tiles and leave out masks that change nothing."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import sparsejax as sj
from sparsejax import interop, nn
from support.exporting import check_against_jax
from support.oracle import normal, random_sites

pytestmark = pytest.mark.usefixtures("standard_promotion")
ROWS = 70  # not a whole number of tiles


def clouds(rng):
    for count in (ROWS, 30, 0):
        mask = rng.permutation(ROWS) < count
        yield np.where(mask[:, None], normal(rng, ROWS, 3), np.nan), random_sites(rng, ROWS, (6, 6, 6))[0], mask


def test_steps_on_tensors(rng):
    first, second = nn.SubMConv3d(3, 3, rngs=nnx.Rngs(0)), nn.SubMConv3d(6, 2, rngs=nnx.Rngs(1))

    def steps(features, coords, mask):
        x = sj.sparse_tensor(features, coords, mask=mask)
        y = first(x)
        joined = [sj.concat([(y + x).map(nnx.relu), y * x / 3]), sj.concat([x, y.map(nnx.gelu)]) - 1]
        return [each.features for each in (*joined, *map(second, joined))]

    duplicated = normal(rng, ROWS, 3), np.zeros((ROWS, 3), np.int32), np.arange(ROWS) < 9
    check_against_jax(steps, *clouds(rng), duplicated)


def test_a_result_beside_other_arrays(rng):
    layer, other = nn.SubMConv3d(3, 3, rngs=nnx.Rngs(0)), normal(rng, ROWS, 3)

    def steps(features, coords, mask):
        y = layer(sj.sparse_tensor(features, coords, mask=mask)).features
        one_row = layer(sj.sparse_tensor(other[:1], coords[:1])).features
        broadcast = [y * other[0], y - other[:, :1], y + one_row, other * one_row, jnp.where(y > other, 1, y)]
        joined = [jnp.concatenate([y, other], axis) for axis in (0, 1)]
        narrow = [jnp.concatenate([(y > 0).astype(dtype), (other > 0).astype(dtype)], 1) for dtype in (bool, np.int16)]
        halves = (y > 0).astype(jnp.bfloat16) + (other > 0).astype(jnp.bfloat16)
        return broadcast, joined, narrow, halves.astype(np.float32), y.sum(0)

    check_against_jax(steps, *clouds(rng))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_masks_on_rows(rng, dtype):
    def steps(x, first, second):
        once = jnp.where(first[:, None], x, 7)
        again = [jnp.where(mask[:, None], once * 2 + once, -1) for mask in (first, second, ~first)]
        mixed = jnp.where(first[:, None], once + jnp.where(second[:, None], x, 3), 0)
        return once - 1, again, mixed, jnp.where(first[:, None], once[::-1], 0), jnp.where(first[:, None], 0, once)

    x, masks = (9 * normal(rng, 20, 3)).astype(dtype), rng.random((2, 20)) < 0.5
    check_against_jax(steps, (x, *masks), (x, np.ones(20, bool), np.zeros(20, bool)))


def test_what_looks_like_a_relu():
    def steps(x):
        near = [jnp.where(x <= 1, 0, x), jnp.where(x <= 0, 1, x), jnp.where(-x <= 0, 0, x), jnp.where(x <= 0, x, 0)]
        return jnp.where(x <= 0, 0, x), near

    check_against_jax(steps, (np.float32([-np.inf, -2, 0, 0.5, 3, np.inf, np.nan]),))


def test_a_choice_between_many_integers(rng):
    ends = rng.choice(np.int32([-(2**31), -1, 0, 2**31 - 1]), (2, 2000))
    check_against_jax(lambda which, a, b: [lax.select(which, a, b), jnp.where(which, 5, b)], (ends[0] < ends[1], *ends))


def test_a_block_written_in_steps_copies_its_rows_once():
    layer = nn.SubMConv1d(2, 2, rngs=nnx.Rngs(0))

    def copies(between):
        def run(features, coords):
            return layer(between(layer(sj.sparse_tensor(features, coords)))).features

        examples = jax.ShapeDtypeStruct((ROWS, 2), np.float32), jax.ShapeDtypeStruct((ROWS, 1), np.int32)
        return collections.Counter(node.op_type for node in interop.export_onnx(run, *examples).graph.node)

    added = copies(lambda x: (x + x).map(nnx.relu)) - copies(lambda x: x)
    assert (added["ScatterND"], added["Max"]) == (1, 1)
