"""Plans of every kind on one grid, which has two samples, masked rows and padding."""

import dataclasses

import numpy as np

import sparsejax as sj
from support.oracle import random_sites

PLANS = {
    "submanifold": lambda grid: sj.submanifold_plan(grid, 3),
    "uneven": lambda grid: sj.submanifold_plan(grid, (2, 1, 4), dilation=(2, 1, 2)),
    "large": lambda grid: sj.submanifold_plan(grid, 7),
    "strided": lambda grid: sj.conv_plan(grid, 3, stride=2, padding=1, capacity=300),
    "transposed": lambda grid: sj.conv_transpose_plan(grid, 2, stride=(2, 1, 3), padding=(1, 0, 0), capacity=1300),
    "inverse": lambda grid: sj.conv_plan(grid, 3, stride=2, padding=1, capacity=300).inverse(),
}


def build_plans():
    rng = np.random.default_rng(1)
    coords, batch = random_sites(rng, 170, (7, 8, 9), 2)
    grid = sj.make_grid(coords - 3, batch, batch_size=2, mask=rng.random(170) < 0.9, capacity=181)
    return {name: build(grid) for name, build in PLANS.items()} | {"small": sj.submanifold_plan(grid, (1, 2, 2))}


def with_pairs(plan, change):
    """The plan with `change` applied to both ends' slots and to the taps' starts."""
    edges = plan._edges
    source, target = (side._replace(slots=change(side.slots)) for side in (edges.source, edges.target))
    edges = dataclasses.replace(edges, source=source, target=target, tap_starts=change(edges.tap_starts))
    return sj.Plan(plan.in_grid, plan._out_grid, edges, plan._window, plan.transposed)
