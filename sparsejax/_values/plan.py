"""Plans: which input row reaches which output row, through which tap."""

import dataclasses
import functools

import jax

from sparsejax import _kernels
from sparsejax._core import arguments, faults
from sparsejax._core.arguments import Ints
from sparsejax._core.edges import Edges, Side
from sparsejax._core.faults import Kind
from sparsejax._core.pytree import PyTree, static
from sparsejax._core.rows import clipped_rows
from sparsejax._core.site_keys import Sites
from sparsejax._core.tracing import eager_jit, is_concrete
from sparsejax._core.window import Window
from sparsejax._values import geometry
from sparsejax._values.grid import Grid, Index, single_grid, with_fault
from sparsejax._values.make_grid import Shape, counted_capacity, generated_grid
from sparsejax.backends._settings import Settings, requested_settings

_FIRST_GUESS = 8  # generated sites for each input row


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
    _edges: Edges
    _window: Window = static()
    transposed: bool = static()

    def __init__(self, in_grid: Grid, out_grid: Grid | None, pairs: Edges, window: Window, transposed: bool) -> None:
        # The ends come from these grids, which may have gained a fault, and with it a row, since the pairs were found.
        source, target = _side(pairs.source.slots, in_grid), _side(pairs.target.slots, out_grid or in_grid)
        edges = dataclasses.replace(pairs, source=source, target=target)
        self._set_shared_fields(
            in_grid=in_grid, _out_grid=out_grid, _edges=edges, _window=window, transposed=transposed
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
        return Plan(self.out_grid, back, self._edges.transpose(), self._window, not self.transposed)

    def __repr__(self) -> str:
        return (
            f"Plan({geometry.describe(self._window)}, transposed={self.transposed}, "
            f"submanifold={self.submanifold}, in_grid={self.in_grid}, out_grid={self.out_grid})"
        )


def single_plan(name: str, plan: object) -> Plan:
    checked = arguments.instance(name, plan, Plan)
    single_grid(name, checked.in_grid)
    return checked


def _side(slots: jax.Array, grid: Grid) -> Side:
    return Side(slots, grid._index.rows, grid.count)


def linked_plan(in_grid: Grid, out_grid: Grid | None, window: Window, transposed: bool, settings: Settings) -> Plan:
    """The plan between two grids. A submanifold plan has no `out_grid`."""
    fine, coarse = (out_grid, in_grid) if transposed and out_grid else (in_grid, out_grid)
    fine_slots, coarse_slots, tap_starts = _link(
        fine._index, None if coarse is None else coarse._index, window, settings
    )
    sources, targets = (coarse_slots, fine_slots) if transposed else (fine_slots, coarse_slots)
    centre = geometry.centre_tap(window) if out_grid is None else None
    edges = Edges(_side(sources, in_grid), _side(targets, out_grid or in_grid), tap_starts, centre=centre)
    return Plan(in_grid, out_grid, edges, window, transposed)


def submanifold_plan(grid: Grid, kernel_size: Ints, *, dilation: Ints = 1, backend: str | None = None) -> Plan:
    """A plan whose output sites are its input sites, with `padding = dilation * ((kernel_size - 1) // 2)`."""
    window = geometry.submanifold_window(single_grid("grid", grid).ndim, kernel_size, dilation)
    return linked_plan(grid, None, window, False, requested_settings(backend))


def conv_plan(
    grid: Grid,
    kernel_size: Ints,
    *,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    capacity: int | None = None,
    out_grid: Grid | None = None,
    backend: str | None = None,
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
    return window_plan(grid, window, False, 0, capacity, out_grid, backend)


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
    backend: str | None = None,
) -> Plan:
    """A plan from `grid`, the coarse lattice, to a fine one. The arguments are those of `conv_plan`.

    `output_padding` lengthens the high end of a bounded output, and `out_grid` overrides it.
    """
    window = geometry.make_window(single_grid("grid", grid).ndim, kernel_size, stride, padding, dilation)
    return window_plan(grid, window, True, output_padding, capacity, out_grid, backend)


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
    capacity: int | None,
    out_grid: Grid | None,
    backend: str | None = None,
) -> Plan:
    extra = geometry.make_output_padding(grid.ndim, output_padding)
    capacity, settings = arguments.optional_capacity(capacity), requested_settings(backend)
    if out_grid is None:
        shape = geometry.output_shape(grid.spatial_shape, window, transposed, extra)
        out_grid = reached_grid(grid, grid._index, window, transposed, shape, capacity, settings)
    else:
        for attribute in ("ndim", "batch_size"):
            ours, theirs = getattr(grid, attribute), getattr(single_grid("out_grid", out_grid), attribute)
            if ours != theirs:
                raise ValueError(f"out_grid must have the input's {attribute}, {ours}; got {theirs}")
        out_grid = with_fault(out_grid, grid._fault)
    return linked_plan(grid, out_grid, window, transposed, settings)


def reached_grid(
    grid: Grid, index: Index, window: Window, transposed: bool, shape: Shape, capacity: int | None, settings: Settings
) -> Grid:
    """The sites within `shape` that have an edge to those in `index`, which are the grid's or some of them."""
    bound = geometry.site_bound(grid, window, transposed, shape)
    if capacity is None and bound > grid.capacity and not is_concrete(index):
        raise ValueError(
            f"capacity= is needed: the coordinates are traced, and with {geometry.describe(window)} the "
            f"{grid.capacity} input rows may generate up to {bound} sites. Pass capacity=, or for a model "
            "call nn.fit_capacities."
        )
    reach = functools.partial(_reach, index, window, transposed, grid.batch_size, shape, settings)
    # The bound can be far above the need. The count is exact even if the sites do not fit, so a guess does no harm.
    rows = min(bound, _FIRST_GUESS * grid.capacity if capacity is None else capacity)
    sites, too_far = reach(rows)
    fault = faults.report(too_far, inherited=grid._fault)
    counted = counted_capacity(sites.needed, capacity, bound, fault)
    if capacity is None and counted > rows:
        sites, _ = reach(counted)
    return generated_grid(sites, counted, grid.batch_size, shape, fault)


@eager_jit("window", "transposed", "batch_size", "out_shape", "settings", "capacity")
def _reach(
    index: Index, window: Window, transposed: bool, batch_size: int, out_shape: Shape, settings: Settings, capacity: int
) -> tuple[Sites, jax.Array]:
    sites, far_slot = _kernels.reach_sites(
        index.keys,
        index.box,
        settings=settings,
        window=window,
        transposed=transposed,
        batch_size=batch_size,
        out_shape=out_shape,
        capacity=max(capacity, 1),
    )
    far_row = clipped_rows(index.rows, far_slot) if len(index.rows) else 0
    return sites, faults.record(Kind.GENERATED, far_slot < len(index.rows), far_row)


@eager_jit("window", "settings")
def _link(
    fine: Index, coarse: Index | None, window: Window, settings: Settings
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """With no `coarse`, the kernel gets one grid twice, and can tell that half the taps mirror the others."""
    coarse = coarse or fine
    return _kernels.link(fine.keys, fine.box, coarse.keys, coarse.box, settings=settings, window=window)
