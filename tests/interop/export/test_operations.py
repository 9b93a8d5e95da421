"""Every public operation gives in onnxruntime what it gives under `jit`, faults included."""

import functools

import numpy as np
import pytest

from support import operations
from support.exporting import check_against_jax
from support.operations import MASK, OPERATIONS, apply
from support.oracle import normal

SITES = operations.SITES.astype(np.int32)


def results_of(operation, features, sites, mask):
    out, grid = apply(operation, features, sites, mask)
    return out if grid is None else (out, grid.coords, grid.batch, grid.mask, grid.ok)


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation(rng, name):
    features = normal(rng, 8, 2)
    check_against_jax(
        functools.partial(results_of, OPERATIONS[name]),
        (features, SITES, MASK),
        (np.where(MASK[:, None], features, np.nan), 9 - SITES, MASK),
        (features * np.nan, SITES, np.zeros(8, bool)),
        (features, np.minimum(SITES, 4), MASK),  # a duplicate
        (features, SITES - 1, MASK),  # a site outside the lattice
    )
