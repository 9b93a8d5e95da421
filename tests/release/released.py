"""What a user's program looked like at format version 1, commit 3905fc3. The recorder and the tests share it."""

from pathlib import Path

import numpy as np
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn

RECORDED = Path(__file__).parent / "version_1"


def build_model(seed):
    rngs = nnx.Rngs(seed)
    return nn.Sequential(
        models.UNet(2, 4, widths=(4, 4), blocks=1, ndim=2, rngs=rngs),
        nn.SparseConv2d(4, 4, 3, stride=2, padding=1, indice_key="down", groups=2, rngs=rngs),
        nn.BatchNorm(4, rngs=rngs),
        nn.SparseInverseConv2d(4, 4, 3, indice_key="down", rngs=rngs),
        nn.MaxPool(2),
        nn.GroupNorm(4, 2, rngs=rngs),
    )


def inputs():
    """Features, coordinates and samples, in no order."""
    rng = np.random.default_rng(0)
    batch, *columns = np.unravel_index(rng.choice(200, 60, replace=False), (2, 10, 10))
    return rng.standard_normal((60, 2)).astype("f"), np.stack(columns, 1) - 3, batch


def tensor():
    return sj.sparse_tensor(*inputs(), batch_size=2, capacity=64)


def run_plan(plan):
    """A convolution of fixed numbers on a lattice plan or a neighbour list."""
    if isinstance(plan, sj.NeighborPlan):
        convolve, rows, window = sj.neighbor_conv, plan.num_inputs, (plan.kernel_volume,)
    else:
        convolve, rows, window = sj.conv, plan.in_grid.capacity, plan.kernel_size
    rng = np.random.default_rng(1)
    return convolve(rng.standard_normal((rows, 2)).astype("f"), rng.standard_normal((*window, 2, 3)).astype("f"), plan)
