"""NumPy input is padded on the host, so a new number of rows compiles nothing."""

import contextlib

import jax
import numpy as np
import pytest

import sparsejax as sj
from support.compiling import compilations
from support.oracle import assert_equal, column, normal

MAKERS = {
    "make_grid": lambda features, sites, **size: sj.make_grid(sites, **size),
    "sparse_tensor": lambda features, sites, **size: sj.sparse_tensor(features, sites, spatial_shape=(200,), **size),
    "merged": lambda features, sites, **size: sj.sparse_tensor(features, sites, duplicates="mean", **size),
    "collate": lambda features, sites, **size: sj.collate([(features[:9], sites[:9]), (features, sites)], **size),
    "voxelize": lambda features, sites, **size: sj.voxelize(sites.astype("f"), features, 1, **size),
}


@pytest.mark.parametrize("given", [True, False], ids=["given", "bucketed"])
@pytest.mark.parametrize("name", MAKERS)
def test_a_new_row_count_compiles_nothing(name, given):
    def make(rows):
        return MAKERS[name](np.ones((rows, 2)), column(range(rows)), capacity=96 if given else None)

    with contextlib.nullcontext() if given else sj.bucketed():
        with compilations() as first:
            jax.jit(lambda x: x + 1)(0)  # proves that compilations are seen
            make(70)
        with compilations() as later:
            for rows in (71, 80, 87):
                make(rows)
    assert first and not later


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_padded_points_give_the_same_bits(rng, reduce):
    points, features = normal(rng, 1100, 1), normal(rng, 1100, 2)
    padded, plain = (
        sj.voxelize(kind(points), features, 2, capacity=9, reduce=reduce) for kind in (np.array, jax.device_put)
    )
    traced = jax.jit(lambda points: sj.voxelize(points, features, 2, capacity=9, reduce=reduce))(points)
    for x, rows in (plain, traced):
        assert_equal(padded[0].features, x.features)
        assert_equal(padded[1], rows)


def test_a_short_batch_keeps_its_batch_size():
    sample = np.ones((2, 1), "f"), column([3, 4])
    assert sj.global_pool(sj.collate([sample], batch_size=3), "sum").tolist() == [[2], [0], [0]]
    with pytest.raises(ValueError, match="2 samples, but batch_size is 1"):
        sj.collate([sample, sample], batch_size=1)
