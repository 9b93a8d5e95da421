"""Reads the recorded cases in `peers/`, and pads them to a few capacities so that they share compiled programs."""

import json
from pathlib import Path

import numpy as np
import pytest

import sparsejax as sj
from support.oracle import site_rows

PEERS = Path(__file__).parent / "peers"


def cases(peer, *patterns):
    paths = sorted(path for pattern in patterns for path in (PEERS / peer).glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=[path.stem for path in paths])


def load(path):
    """The arrays that a defect of the peer spoils are under `wrong_<name>`."""
    case = dict(np.load(path))
    spec = json.loads(str(case.pop("spec")))
    return spec, {f"wrong_{name}" if name in spec["peer_wrong"] else name: array for name, array in case.items()}


def padded(array, rows=None, fill=0):
    """With more rows: by default 256, or 1024 if that is too few."""
    rows = rows or (256 if len(array) <= 256 else 1024)
    return np.concatenate([array, np.full((rows - len(array), *array.shape[1:]), fill, array.dtype)])


def grid_of(sites, spec, shape=None, rows=None):
    """From rows of sample and coordinates."""
    sites, mask = padded(sites, rows), padded(np.ones(len(sites), bool), rows)
    return sj.make_grid(sites[:, 1:], sites[:, 0], batch_size=spec["batch_size"], spatial_shape=shape, mask=mask)


def rows_of(grid, sites):
    """Our row for each of the peer's sites, which must be all of ours."""
    rows = site_rows(grid)
    assert set(rows) == set(map(tuple, sites.tolist()))
    return np.array([rows[tuple(site)] for site in sites.tolist()])
