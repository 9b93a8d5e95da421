"""The static side of a kernel that runs on edges."""

from typing import Any, NamedTuple

from sparsejax.backends._gpu_options import Tiles, requested_tiles
from sparsejax.backends._select import requested_backend


class Options(NamedTuple):
    """A caller reads these once and passes them down, so that the backward pass gets the same."""

    backend: str | None
    tiles: Tiles
    groups: int = 1
    precision: Any = None
    centre: int | None = None  # a tap that pairs every row with itself
    platform: str | None = None  # filled in while lowering, as is the backend


def requested_options(backend: str | None = None, **others: Any) -> Options:
    return Options(requested_backend(backend), requested_tiles(), **others)
