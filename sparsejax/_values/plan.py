"""Plans: which input row reaches which output row, through which tap."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sparsejax._core import arguments, faults
from sparsejax._core.arguments import Capacity, Ints
from sparsejax._core.edges import Edges, Side
from sparsejax._core.faults import Kind
from sparsejax._core.pytree import PyTree, static
from sparsejax._core.tracing import eager_jit, is_concrete
from sparsejax._core.window import Window
from sparsejax._values import geometry
from sparsejax._values.grid import Grid, Index, single_grid, with_fault
from sparsejax._values.make_grid import Shape, counted_capacity, generated_grid, no_sites
from sparsejax.backends import _kernels
from sparsejax.backends._portable_sites import Sites
from sparsejax.backends._select import requested_backend


class Pairs(NamedTuple):
    fine: jax.Array  # [taps, pair capacity]; slots in the fine grid's sorted order
    coarse: jax.Array  # [taps, pair capacity]
    counts: jax.Array  # [taps]
    fine_schedule: Any = None  # for the GPU kernels that write to that grid
    coarse_schedule: Any = None


class Plan(PyTree):
    """The edges `fine = stride * coarse - padding + dilation * tap` between two grids.

    A plan serves any weights and any channel count. Build one with `submanifold_plan`, `conv_plan` or
    `conv_transpose_plan`.

    Attributes:
        in_grid: the grid that features come from.
        transposed: whether they go from the coarse grid to the fine one.
    """

    in_grid: Grid
    _out_grid: Grid | None
    _pairs: Pairs
    _window: Window = static()
    transposed: bool = static()

    def __init__(self, in_grid: Grid, out_grid: Grid | None, pairs: Pairs, window: Window, transposed: bool) -> None:
        self._set_shared_fields(
            in_grid=in_grid, _out_grid=out_grid, _pairs=pairs, _window=window, transposed=transposed
        )

    @property
    def out_grid(self) -> Grid:
        """The grid that features go to. It carries the faults of both grids."""
        return self.in_grid if self._out_grid is None else self._out_grid

    @property
    def submanifold(self) -> bool:
        """Whether this is a submanifold plan, or the inverse of one."""
        return self._out_grid is None

    @property
    def kernel_size(self) -> tuple[int, ...]:
        return self._window.kernel_size

    @property
    def stride(self) -> tuple[int, ...]:
        return self._window.stride

    @property
    def padding(self) -> tuple[int, ...]:
        return self._window.padding

    @property
    def dilation(self) -> tuple[int, ...]:
        return self._window.dilation

    def inverse(self) -> "Plan":
        """The same edges the other way, through the same taps: from `out_grid` back to `in_grid`."""
        back = None if self.submanifold else with_fault(single_grid("plan", self.in_grid), self.out_grid._fault)
        return Plan(self.out_grid, back, self._pairs, self._window, not self.transposed)

    def __repr__(self) -> str:
        return (
            f"Plan({geometry.describe(self._window)}, transposed={self.transposed}, "
            f"submanifold={self.submanifold}, in_grid={self.in_grid}, out_grid={self.out_grid})"
        )


def single_plan(name: str, plan: object) -> Plan:
    checked = arguments.instance(name, plan, Plan)
    single_grid(name, checked.in_grid)
    return checked


def plan_edges(plan: Plan) -> Edges:
    fine, coarse = (plan.out_grid, plan.in_grid) if plan.transposed else (plan.in_grid, plan.out_grid)
    edges = _edges(plan._pairs, fine._index, coarse._index, fine.count, coarse.count)
    return edges.reversed() if plan.transposed else edges


def _edges(pairs: Pairs, fine: Index, coarse: Index, fine_count: Any = None, coarse_count: Any = None) -> Edges:
    return Edges(
        Side(pairs.fine, fine.rows, fine_count, pairs.fine_schedule),
        Side(pairs.coarse, coarse.rows, coarse_count, pairs.coarse_schedule),
        pairs.counts,
    )


def submanifold_plan(grid: Grid, kernel_size: Ints, *, dilation: Ints = 1) -> Plan:
    """A plan whose output sites are its input sites, with `padding = dilation * ((kernel_size - 1) // 2)`."""
    window = geometry.submanifold_window(single_grid("grid", grid).ndim, kernel_size, dilation)
    return Plan(grid, None, _link(grid._index, grid._index, window), window, False)


def conv_plan(
    grid: Grid,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    capacity: int | None = None,
    out_grid: Grid | None = None,
) -> Plan:
    """A plan from `grid`, the fine lattice, to a coarse one.

    Args:
        grid: the input sites.
        kernel_size, stride, padding, dilation: each an int, or one for each axis.
        capacity: the rows of the generated output grid. By default, exactly those needed for a concrete
            `grid`; for a traced one, `capacity_bound` if that is no more than `grid.capacity`.
        out_grid: the output sites, which overrides `capacity`. By default they are all the sites that have
            an edge, sorted by sample and coordinates.

    Raises:
        CapacityError: the sites do not fit. With a traced `grid` the output grid records it instead.
    """
    window = geometry.make_window(single_grid("grid", grid).ndim, kernel_size, stride, padding, dilation)
    return window_plan(grid, window, False, 0, capacity, out_grid)


def conv_transpose_plan(
    grid: Grid,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    output_padding: Ints = 0,
    capacity: int | None = None,
    out_grid: Grid | None = None,
) -> Plan:
    """A plan from `grid`, the coarse lattice, to a fine one. The arguments are those of `conv_plan`.

    `output_padding` lengthens the high end of a bounded output, and `out_grid` overrides it.
    """
    window = geometry.make_window(single_grid("grid", grid).ndim, kernel_size, stride, padding, dilation)
    return window_plan(grid, window, True, output_padding, capacity, out_grid)


def capacity_bound(
    grid: Grid,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    output_padding: Ints = 0,
    transposed: bool = False,
) -> int:
    """The most rows that a plan of this geometry can generate from any grid of this capacity and shape."""
    ndim = arguments.instance("grid", grid, Grid).ndim
    window = geometry.make_window(ndim, kernel_size, stride, padding, dilation)
    extra = geometry.make_output_padding(ndim, output_padding)
    shape = geometry.output_shape(grid.spatial_shape, window, transposed, extra)
    return geometry.site_bound(grid, window, transposed, shape)


def window_plan(
    grid: Grid,
    window: Window,
    transposed: bool,
    output_padding: Ints,
    capacity: Capacity,
    out_grid: Grid | None,
) -> Plan:
    extra = geometry.make_output_padding(grid.ndim, output_padding)
    capacity = arguments.optional_capacity(capacity)
    if out_grid is None:
        shape = geometry.output_shape(grid.spatial_shape, window, transposed, extra)
        out_grid = reached_grid(grid, grid._index, window, transposed, shape, capacity)
    else:
        for attribute in ("ndim", "batch_size"):
            ours, theirs = getattr(grid, attribute), getattr(single_grid("out_grid", out_grid), attribute)
            if ours != theirs:
                raise ValueError(f"out_grid must have the input's {attribute}, {ours}; got {theirs}")
        out_grid = with_fault(out_grid, grid._fault)
    fine, coarse = (out_grid, grid) if transposed else (grid, out_grid)
    return Plan(grid, out_grid, _link(fine._index, coarse._index, window), window, transposed)


def reached_grid(grid: Grid, index: Index, window: Window, transposed: bool, shape: Shape, capacity: Capacity) -> Grid:
    """The sites within `shape` that have an edge to those in `index`, which are the grid's or some of them."""
    bound = geometry.site_bound(grid, window, transposed, shape)
    if capacity is None and bound > grid.capacity and not is_concrete(index):
        raise ValueError(
            f"capacity= is needed: the coordinates are traced, and with {geometry.describe(window)} the "
            f"{grid.capacity} input rows may generate up to {bound} sites. Pass capacity=, or for a model "
            "call nn.fit_capacities."
        )
    rows = min(bound, capacity) if isinstance(capacity, int) else bound
    sites, too_far = _reach(index, window, transposed, grid.batch_size, shape, rows)
    fault = faults.report(too_far, inherited=grid._fault)
    return generated_grid(sites, counted_capacity(sites.needed, capacity, bound, fault), grid.batch_size, shape, fault)


@eager_jit("window", "transposed", "batch_size", "out_shape", "capacity")
def _reach(
    index: Index, window: Window, transposed: bool, batch_size: int, out_shape: Shape, capacity: int
) -> tuple[Sites, jax.Array]:
    if not len(index.rows):
        return no_sites(len(window.kernel_size)), jnp.asarray(faults.NONE)
    *sites, far_slot = _kernels.reach_sites(
        index.keys,
        index.box,
        window=window,
        transposed=transposed,
        batch_size=batch_size,
        out_shape=out_shape,
        capacity=max(capacity, 1),
        backend=requested_backend(),
    )
    far_row = index.rows.at[far_slot].get(mode="clip")
    return Sites(*sites), faults.record(Kind.GENERATED, far_slot < len(index.rows), far_row)


@eager_jit("window")
def _link(fine: Index, coarse: Index, window: Window) -> Pairs:
    if not len(fine.rows) or not len(coarse.rows):
        none = jnp.zeros((window.taps, 0), jnp.int32)
        return Pairs(none, none, jnp.zeros(window.taps, jnp.int32))
    operands = (fine.keys, fine.box, coarse.keys, coarse.box)
    pairs = Pairs(*_kernels.link(*operands, window=window, backend=requested_backend()))
    if not _holds_schedules():
        return pairs
    # XLA drops a schedule that a program never reads.
    edges, schedule = _edges(pairs, fine, coarse), _kernels.gpu_module().schedule
    return pairs._replace(fine_schedule=schedule(edges.reversed()), coarse_schedule=schedule(edges))


def _holds_schedules() -> bool:
    """This only saves work: the GPU kernels build a schedule that a plan lacks, and the others ignore it."""
    return jax.default_backend() == "gpu"
