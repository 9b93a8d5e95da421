"""The caller's choice of tile sizes for the GPU kernels."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from sparsejax._core import jax_compat
from sparsejax.backends._backend import Tiles
from sparsejax.backends.gpu._devices import compute_capability
from sparsejax.backends.gpu._tile_file import read_table
from sparsejax.backends.gpu._tile_table import CHOICES, Pass, TileTable, Work, checked_size

__all__ = ["Pass", "Work", "given_sizes", "gpu_tiles", "requested_tiles", "with_tiles"]

_tiles = jax_compat.Setting[Tiles](())


@contextmanager
def gpu_tiles(
    table: str | os.PathLike[str] | None = None,
    *,
    rows: int | None = None,
    inputs: int | None = None,
    outputs: int | None = None,
    warps: int | None = None,
    stages: int | None = None,
    splits: int | None = None,
) -> Iterator[None]:
    """A context that sets the GPU kernels' tile sizes. It is local to the thread, and part of `jit`'s cache key.

    A tile is the share of the work that one GPU program does. Its sizes change the order of sums, and so the last bits
    of a result. A size that is given here or in an enclosing context holds for every layer and pass. One that is left
    as `None` comes from the table, or else follows from the layer's shape.

    Args:
        table: a file from `sparsejax tune`, with sizes for each layer and pass. It is read on entering the context, and
            replaces that of an enclosing one. A layer takes the entry of its shape and dtype whose capacity is nearest
            to its own, within a factor of 2.
        rows: a tile's output rows, or for the kernel's gradient its pairs; a power of two from 16 to 256.
        inputs: a tile's input channels; a power of two from 16 to 256.
        outputs: a tile's output channels; a power of two from 16 to 256, or 48, 96 or 192.
        warps: how many warps run a tile; a power of two up to 16.
        stages: the depth of the pipeline of loads, up to 8. Five keep two steps' loads in flight.
        splits: into how many partial sums a tile's taps, or on average a tap's pairs, are cut; up to 64.

    Raises:
        OSError: the table cannot be opened.
        ValueError: a size is out of range, or the table is damaged or of a later format. A table from another
            generation of GPU raises when a GPU kernel is compiled with it.
    """
    values = zip(CHOICES, (rows, inputs, outputs, warps, stages, splits), strict=True)
    given: dict[str, int | TileTable] = {name: checked_size(name, size) for name, size in values if size is not None}
    if table is not None:
        if not isinstance(table, str | os.PathLike):
            raise TypeError(f"table must be a str or a Path, and sizes go by keyword; got {type(table).__name__}")
        given["table"] = read_table(table)
    with with_tiles(given):
        yield


def with_tiles(given: Mapping[str, int | TileTable]) -> AbstractContextManager[None]:
    """`gpu_tiles`, once its arguments are checked and its table is read."""
    return _tiles.set_to(tuple(sorted({**dict(_tiles.value), **given}.items())))


def requested_tiles() -> Tiles:
    return _tiles.value


def given_sizes(tiles: Tiles, work: Work) -> dict[str, int]:
    """Those that the caller has chosen for this launch."""
    sizes = {name: size for name, size in tiles if isinstance(size, int)}
    if isinstance(table := dict(tiles).get("table"), TileTable):
        table.check_fits(compute_capability())
        return table.sizes_for(work) | sizes
    return sizes
