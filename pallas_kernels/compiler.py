"""What a program needs to know of the way in which it is run."""

from collections.abc import Callable
from typing import NamedTuple

from pallas_kernels.pallas.buffers import Buffer


class Compiler(NamedTuple):
    """Pallas's interpreter, or a lowering for a GPU."""

    capability: int  # of the GPU that the tiles are chosen for: 90 for sm_90
    params: Callable[[int, int, int], object] | None = None  # from that, warps and stages; `None` interprets
    buffer: type[Buffer] = Buffer
