"""Sites whose number, after a window of 3, follows from a gap: a run gains two sites, and sites far apart triple."""

import numpy as np

import sparsejax as sj


def sites(gap, count=8):
    return (gap * np.arange(count, dtype=np.int32))[:, None]


def reached(coords, times=1):
    """How many sites that many windows of 3 reach."""
    return len({site - back for site in np.ravel(coords).tolist() for back in range(2 * times + 1)})


def spread(grid, capacity=None):
    return sj.conv_plan(grid, 3, capacity=capacity).out_grid


def tensor(coords, **options):
    return sj.sparse_tensor(np.arange(1, len(coords) + 1, dtype="f")[:, None], coords, **options)
