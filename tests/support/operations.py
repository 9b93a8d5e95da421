"""Every pool, norm and change of structure, as a function of one small tensor."""

import functools

import jax.numpy as jnp
import numpy as np

import sparsejax as sj
from sparsejax import nn
from support.oracle import column

SITES, BATCH = column([4, 0, 1, 5, 2, 9, 3, 0]), np.array([0, 0, 0, 0, 2, 0, 0, 2])


MASK = np.arange(8) != 5


GENERATING = {
    "max_pool": lambda x, rows: nn.MaxPool(3, stride=2, capacity=rows)(x),
    "avg_pool": lambda x, rows: nn.AvgPool(3, stride=2, capacity=rows)(x),
    "upsample": lambda x, rows: nn.UpsamplingNearest(2, capacity=rows)(x, mask=np.arange(x.grid.capacity) != 1),
    "prune": lambda x, rows: sj.prune(x, np.arange(x.grid.capacity) != 1, capacity=rows),
    "union_add": lambda x, rows: sj.union_add(x, nn.MaxPool(2)(x), capacity=rows),
}


OPERATIONS = {name: functools.partial(operation, rows=16) for name, operation in GENERATING.items()} | {
    "prune_by_score": lambda x: sj.prune(x, x.grid.mask, score=x.features[:, 0], capacity=4),
    "group_norm": lambda x: sj.group_norm(x, 1, scale=jnp.array([2.0, 3.0]), bias=jnp.ones(2)),
    "interpolate": lambda x: sj.interpolate(x, column([0.7, 5.9, 9.5, 1.2], "f"), 1, batch=[0, 0, 0, 2]),
    **{f"global_{reduce}": nn.GlobalPool(reduce) for reduce in ("mean", "max")},
}


def apply(operation, features, sites, mask):
    out = operation(sj.SparseTensor(features, sj.make_grid(sites, BATCH[: len(sites)], batch_size=3, mask=mask)))
    return (out.features, out.grid) if isinstance(out, sj.SparseTensor) else (out, None)
