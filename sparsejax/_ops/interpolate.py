"""From voxels back to points."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core import arguments, faults
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.faults import Kind, Record
from sparsejax._core.jax_compat import vary_together
from sparsejax._core.positions import lattice_cells, spacing_fault
from sparsejax._core.rows import fit_rows
from sparsejax._core.tracing import mesh_jit, numpy_for
from sparsejax._values.grid import Grid
from sparsejax._values.segments import take_rows
from sparsejax._values.tensor import SparseTensor, floating_tensor


def interpolate(
    x: SparseTensor, points: ArrayLike, voxel_size: ArrayLike, *, origin: ArrayLike = 0, batch: ArrayLike | None = None
) -> jax.Array:
    """The features at any positions, interpolated linearly along each axis between the centres of the voxels.

    Voxel `i` has its centre at `origin + (i + 0.5) * voxel_size`. Inactive voxels count as zeros, so the result fades
    towards them. Gradients reach the features and the points.

    Args:
        x: a tensor with float features `[capacity, C]`, whose sites are the voxels.
        points: `[P, x.grid.ndim]`. Those that are not finite give zeros. Float64 points keep their precision only with
            x64 on, or as NumPy arrays outside `jit`.
        voxel_size: a voxel's side, in the points' units: a positive number, or one for each axis.
        origin: the position of voxel 0's low corner: a number, or one for each axis. By default 0.
        batch: integers `[P]`, each point's sample. It is needed if the grid has several.

    Returns:
        `[P, C]` in the features' dtype. It is NaN if the grid has a fault, if a traced `batch` is out of range, or
        if traced float32 points are too coarse for the voxels, as in `voxelize`.
    """
    grid = floating_tensor("x", x).grid
    points = arguments.reals("points", points, ("P", grid.ndim))
    batch = arguments.samples(batch, len(points), grid.batch_size)
    cells, offsets, finite, blurred, bad_lattice = lattice_cells(points, voxel_size, origin)
    batch = numpy_for(batch).asarray(batch)
    bad_sample = faults.record_row(Kind.SAMPLE, finite & ((batch < 0) | (batch >= grid.batch_size)), grid.batch_size)
    too_coarse = faults.NONE if blurred is None else spacing_fault(blurred, finite & _near_sites(cells, grid))
    fault = faults.first(grid._fault, faults.report(bad_lattice, bad_sample, too_coarse))

    # A point lies between the centre of its own cell and that of the nearer neighbour.
    lower = offsets < 0
    fractions = offsets + lower.astype(offsets.dtype)
    return _blend(x.features, grid, cells - lower.astype(np.int32), fractions, batch, finite, fault)


def _near_sites(cells: jax.Array, grid: Grid) -> jax.Array:
    """bool `[P]`, false for a point that gives zeros however it is rounded."""
    least, greatest = grid._index.box[:, None, 1:]
    return ((cells >= least - 1) & (cells <= greatest + 1)).all(1)


@mesh_jit()
def _blend(
    features: jax.Array,
    grid: Grid,
    cells: jax.Array,
    fractions: jax.Array,
    batch: jax.Array,
    finite: jax.Array,
    fault: Record,
) -> jax.Array:
    wide = accumulator_dtype(features.dtype)
    source = fit_rows(Epilogue(fault, dtype=wide).finish(features, grid.mask), max(grid.capacity, 1))
    fractions = fractions.astype(wide)

    @jax.checkpoint  # or reverse mode would keep every corner's rows
    def corner_share(corner: jax.Array) -> jax.Array:
        rows = grid.lookup(cells + corner[None], batch)
        weights = functools.reduce(jnp.multiply, jnp.where(corner[None] == 1, fractions, 1 - fractions).T)[:, None]
        return weights * take_rows(source, jnp.where(finite & (rows >= 0), rows, len(source)))

    if not len(cells):
        return jnp.zeros((0, features.shape[1]), features.dtype)
    corners = np.array(list(itertools.product((0, 1), repeat=grid.ndim)), np.int32)
    start = vary_together((jnp.zeros((len(cells), features.shape[1]), wide), source, grid, cells, batch))[0]
    total = lax.scan(lambda total, corner: (total + corner_share(corner), None), start, corners)[0]
    return Epilogue(fault, dtype=features.dtype).finish(total, finite)
