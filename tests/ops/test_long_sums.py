"""A million equal numbers, added one by one in float32, come out 1% off. No reduction here does that."""

import jax
import numpy as np
import pytest

import sparsejax as sj

ROWS = 1_000_000
TENTHS, ZEROS = np.full((ROWS, 1), 0.1, "f"), np.zeros(ROWS, np.int32)


def one_voxel(features):
    return sj.sparse_tensor(features, [[0]])


def gradient(function):
    return lambda tenths, zeros: jax.vjp(lambda x: function(one_voxel(x), zeros), tenths[:1])[1](tenths / ROWS)[0]


def many_voxels(tenths, zeros):
    return sj.sparse_tensor(
        tenths, jax.lax.broadcasted_iota(np.int32, (ROWS, 1), 0) + zeros[:, None], zeros, mask=zeros == 0
    )


def normalising_sum(side):
    """Each edge's share of its sum is a millionth. Only the first edge has a tap whose kernel is not 0."""

    def run(tenths, zeros):
        plan = sj.neighbor_plan(zeros, zeros.at[0].set(1), [0, ROWS], num_inputs=1, kernel_volume=2)
        kernel = np.float32([[[0]], [[ROWS]]])
        return sj.neighbor_conv(tenths[:1], kernel, plan, edge_importance=tenths[:, 0], normalize=side)

    return run


MEANS = {
    "voxelize": lambda tenths, zeros: sj.voxelize(tenths, tenths, 1, capacity=1)[0].features,
    "global_pool": lambda *arrays: sj.global_pool(many_voxels(*arrays)),
    "batch_norm": lambda *arrays: sj.batch_norm(many_voxels(*arrays), running=np.float32([[0], [1]]), momentum=0)[1][0],
    "gather's gradient": gradient(lambda x, zeros: x.gather(zeros)),
    "interpolate's gradient": gradient(lambda x, zeros: sj.interpolate(x, zeros[:, None].astype("f") + 0.5, 1)),
    "normalize by output": normalising_sum("output"),
    "normalize by input": normalising_sum("input"),
}


@pytest.mark.slow
@pytest.mark.parametrize("mean", MEANS.values(), ids=MEANS)
def test_the_mean_of_a_million_tenths(mean):
    assert jax.jit(mean)(TENTHS, ZEROS).item() == pytest.approx(0.1, rel=1e-5)
