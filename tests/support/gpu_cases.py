"""Plans whose edges are hard on the GPU kernels' masks."""

import jax
import numpy as np

import sparsejax as sj
from support.oracle import column, random_sites
from support.plans import with_pairs


def _ragged():
    coords, _ = random_sites(np.random.default_rng(0), 70, (12, 12))
    return sj.conv_plan(sj.make_grid(coords, mask=np.arange(70) % 9 > 0), (2, 1), stride=(1, 2), capacity=67)


def _scrambled():
    rng = np.random.default_rng(0)
    return with_pairs(_ragged(), lambda leaf: rng.integers(-99, 199, leaf.shape, np.int32))


AWKWARD_PLANS = {
    "ragged": _ragged,
    "empty": lambda: sj.submanifold_plan(sj.make_grid(np.zeros((0, 1), int), capacity=5), 2),
    "overflowed": lambda: jax.jit(lambda c: sj.conv_plan(sj.make_grid(c), 2, capacity=3))(column([0, 5, 9, 11])),
    "duplicates": lambda: jax.jit(lambda c: sj.submanifold_plan(sj.make_grid(c), 2))(column([4, 4, 2**31 - 1, 5, 4])),
    "scrambled": _scrambled,
}
# Inputs, outputs, groups and tiles.
AWKWARD_LAYERS = [(3, 19, 1, {"outputs": 16}), (34, 6, 2, {"inputs": 16, "splits": 2}), (5, 5, 5, {"rows": 128})]
