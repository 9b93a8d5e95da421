"""Buckets, and capacities that are a share of the input's."""

import jax
import numpy as np
import pytest

import sparsejax as sj
from support.operations import GENERATING, MASK, SITES, result_of
from support.oracle import column


def test_bucket_is_the_least_that_holds_the_rows():
    buckets = sorted(size << shift for size in (64, 96) for shift in range(25))
    for rows in [*range(300), 2**20 + 1, 3 * 2**19, 2**30]:
        assert sj.bucket(rows) == next(size for size in buckets if size >= rows)


@pytest.mark.parametrize("rows", [-1, 2**30 + 1, 1.5])
def test_bucket_refuses(rows):
    with pytest.raises((ValueError, TypeError), match="rows"):
        sj.bucket(rows)


def test_bucketed_rounds_only_the_defaults_of_concrete_values():
    sites, ones = column(range(0, 140, 2)), np.ones((70, 1), "f")
    traced = jax.jit(sj.make_grid)
    with sj.bucketed():
        x = sj.sparse_tensor(ones, sites)
        assert (x.grid.capacity, x.grid.count) == (96, 70)
        assert sj.make_grid(sites, capacity=71).capacity == 71 and traced(sites).capacity == 70
        assert sj.refine(x.grid, 2).capacity == 192 and sj.prune(x, x.grid.coords[:, 0] < 9).grid.capacity == 64
        assert (
            sj.from_dense(ones[None]).grid.capacity == 96 and sj.from_dense(ones[None], capacity=70).grid.capacity == 70
        )
        assert sj.point_plan(sites.astype("f"), sites.astype("f"), 1, 1).capacity == 96
    assert sj.make_grid(sites).capacity == 70


@pytest.mark.parametrize("name", GENERATING)
def test_a_float_is_a_share_of_the_input(name):
    inputs = {"union_add": 16, "from_dense to_dense": 36}.get(name, 8)
    out = jax.eval_shape(
        lambda *arrays: result_of(lambda x: GENERATING[name](x, 1.3), *arrays), np.ones((8, 2), "f"), SITES, MASK
    )
    assert out.grid.capacity == -(-13 * inputs // 10)


@pytest.mark.parametrize(("share", "rows"), [(0.1, 3), (np.float32(0.1), 3), (1e-9, 1), (1.0, 30)])
def test_a_share_rounds_up_but_not_by_a_rounding_error(share, rows):
    assert (
        jax.eval_shape(lambda sites: sj.coarsen(sj.make_grid(sites), 2, capacity=share), column(range(30))).capacity
        == rows
    )


@pytest.mark.parametrize("share", [0.0, -1.0, np.nan, np.inf, 1e9, 1e308])
def test_bad_shares(share):
    with pytest.raises(ValueError, match="capacity"):
        sj.coarsen(sj.make_grid(SITES[:4]), 2, capacity=share)
