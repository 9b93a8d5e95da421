"""From points to voxels."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sparsejax._core import arguments, faults
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.positions import floor_cells, lattice_positions
from sparsejax._core.rows import gather_rows
from sparsejax._core.segments import REDUCTIONS, reduce_runs
from sparsejax._core.tracing import eager_jit, mesh_jit, numpy_for
from sparsejax._values import make_grid
from sparsejax._values.grid import finish_rows
from sparsejax._values.tensor import SparseTensor
from sparsejax.backends._settings import requested_settings


def voxelize(
    points: ArrayLike,
    features: ArrayLike,
    voxel_size: ArrayLike,
    *,
    origin: ArrayLike = 0,
    batch: ArrayLike | None = None,
    batch_size: int = 1,
    mask: ArrayLike | None = None,
    spatial_shape: Sequence[int] | None = None,
    capacity: int | None = None,
    reduce: str = "mean",
    backend: str | None = None,
) -> tuple[SparseTensor, jax.Array]:
    """Merges points into the voxels `floor((points - origin) / voxel_size)`.

    The division is float32, or float64 for float64 points. With x64 off, `jit` narrows its arguments to
    float32 first, so voxelise survey coordinates as NumPy arrays outside `jit`, or subtract an origin before.

    Args:
        points: `[N, D]`. Those that are masked, not finite or outside `spatial_shape` are left out.
        features: `[N, C]`, floating; `"max"` takes integers too.
        voxel_size, origin: each a number, or one for each axis.
        capacity: by default the number of voxels, or `N` if that number is traced.
        reduce: `"mean"`, `"sum"` or `"max"`. The other arguments are `make_grid`'s.

    Returns:
        The voxels, sorted by sample and coordinates, and each point's row `[N]`, or -1.
    """
    points = arguments.reals("points", points, ("N", "D"))
    reduce = arguments.choice("reduce", reduce, REDUCTIONS)
    features = (arguments.array if reduce == "max" else arguments.floats)("features", features, (len(points), "C"))
    batch, mask, batch_size, shape = make_grid.site_arguments("points", points, batch, mask, batch_size, spatial_shape)
    capacity = arguments.optional_capacity(capacity)

    positions, finite, bad_lattice = lattice_positions(points, voxel_size, origin)
    cells = floor_cells(positions)
    kept = numpy_for(mask).asarray(mask) & finite
    if shape is not None:
        kept = kept & ~make_grid.outside(cells, shape)
    fault = faults.report(bad_lattice, *make_grid.range_faults(cells, batch, kept, batch_size, None))
    sites, order, numbers = make_grid.sort_sites(cells, batch, kept, batch_size, requested_settings(backend))
    capacity = make_grid.counted_capacity(sites.needed, capacity, len(points), fault)
    grid = make_grid.generated_grid(sites, capacity, batch_size, shape, fault)
    runs, rows = _rows(order, numbers, capacity)
    return SparseTensor(finish_rows(_merge(jnp.asarray(features), order, runs, capacity, reduce), grid), grid), rows


@eager_jit("capacity")
def _rows(order: jax.Array, numbers: jax.Array, capacity: int) -> tuple[jax.Array, jax.Array]:
    """The voxel of each sorted point, or `capacity`, and that of each point as given, or -1."""
    kept = numbers < min(capacity, len(numbers))
    rows = jnp.zeros_like(order).at[order].set(jnp.where(kept, numbers, -1), unique_indices=True)
    return jnp.where(kept, numbers, capacity), rows


@mesh_jit("capacity", "reduce")
def _merge(features: jax.Array, order: jax.Array, runs: jax.Array, capacity: int, reduce: str) -> jax.Array:
    if len(features):
        features = gather_rows(features, jnp.where(runs < capacity, order, len(features)), unique=True)
    return reduce_runs(features, runs, capacity, reduce)
