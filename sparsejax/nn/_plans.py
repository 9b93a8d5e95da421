"""How a layer comes by its plan: given, kept under its key, or built."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from sparsejax._core.window import Window
from sparsejax._values import geometry
from sparsejax._values.grid import Grid, same_sites, single_grid, with_fault
from sparsejax._values.neighbor_plan import NeighborPlan
from sparsejax._values.plan import Plan, single_plan
from sparsejax._values.tensor import Key, SparseTensor, checked_key


def key_argument(indice_key: Key | None) -> Key | None:
    return None if indice_key is None else checked_key("indice_key", indice_key)


def find_plan(
    x: SparseTensor,
    build: Callable[[], Plan],
    window: Window,
    *,
    indice_key: Key | None,
    plan: Plan | None,
    out_grid: Grid | None = None,
    transposed: bool = False,
    submanifold: bool = False,
) -> tuple[Plan, SparseTensor]:
    """The plan to run on `x`, and `x` with that plan kept under `indice_key`."""
    if x.grid.ndim != len(window.kernel_size):
        raise ValueError(f"x has {x.grid.ndim} spatial axes, but the layer has {len(window.kernel_size)}")
    if plan is not None and out_grid is not None:
        raise ValueError("pass plan= or out_grid=, not both: a plan has its own out_grid")

    def checked(candidate: Plan, name: str) -> Plan:
        same_edges = candidate._window == window and candidate.transposed == transposed
        if not same_edges or (submanifold and not candidate.submanifold):
            raise ValueError(
                f"{name} has {geometry.describe(candidate._window)}, transposed={candidate.transposed}, "
                f"submanifold={candidate.submanifold}, but the layer has {geometry.describe(window)}, "
                f"transposed={transposed}, submanifold={submanifold}"
            )
        return on_grid(candidate, x.grid, name, out_grid)

    kept = None if indice_key is None else x.plans.get(indice_key)
    reusable = None if kept is None else checked(kept, f"the plan under indice_key={indice_key!r}")
    if plan is None:
        plan = build() if reusable is None else reusable
    else:
        plan = checked(single_plan("plan", plan), "plan")
        plan = plan if reusable is None else _inherit(plan, reusable.out_grid)
    # Keeping the checked plan spares later layers on this grid the same check.
    return plan, x if indice_key is None or plan is kept else x.with_plans({indice_key: plan})


def edge_counts(plan: Plan | NeighborPlan) -> jax.Array:
    """int32 `[taps]`: the edges through each tap."""
    return jnp.diff(plan._edges.tap_starts)


def on_output(features: jax.Array, plan: Plan, x: SparseTensor) -> SparseTensor:
    """The result of running `plan` on `x`, which keeps its plans."""
    return x.with_features(features) if plan.out_grid is x.grid else SparseTensor(features, plan.out_grid, x.plans)


def on_grid(plan: Plan, grid: Grid, name: str, out_grid: Grid | None = None) -> Plan:
    """The plan, faulty unless it starts from the sites of `grid` and ends on those of any `out_grid`."""
    if plan.in_grid is grid and out_grid is None:
        return plan
    start = with_fault(grid, same_sites(grid, plan.in_grid, f"x and the input of {name}"))
    end = plan.out_grid
    if out_grid is not None:
        single_grid("out_grid", out_grid)
        start = with_fault(start, same_sites(out_grid, end, f"out_grid and the output of {name}"))
    return _inherit(Plan(start, plan._out_grid, plan._edges, plan._window, plan.transposed), start)


def _inherit(plan: Plan, grid: Grid) -> Plan:
    end = with_fault(plan.out_grid, grid._fault)
    in_grid, out_grid = (end, None) if plan.submanifold else (plan.in_grid, end)
    return Plan(in_grid, out_grid, plan._edges, plan._window, plan.transposed)
