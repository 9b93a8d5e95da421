"""The lattice relation `fine = stride * coarse - padding + dilation * tap`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsejax._core.site_keys import COORDINATE_LIMIT

# With stride, padding and window span below this, no coordinate arithmetic leaves int32.
GEOMETRY_LIMIT = 2**28


class Window(NamedTuple):
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)

    def axes(self) -> list[tuple[int, int, int, int]]:
        """`(kernel_size, stride, padding, dilation)` of each axis."""
        return list(zip(self.kernel_size, self.stride, self.padding, self.dilation, strict=True))

    def reach(self, transposed: bool) -> tuple[int, ...]:
        """Along each axis, the most coarse sites that a fine one has an edge to, or the reverse if `transposed`."""
        return tuple(k if transposed else -(-k // tap_period(s, d)) for k, s, _, d in self.axes())

    def most_pairs(self, fine_rows: int, coarse_rows: int) -> int:
        """A bound on the pairs between two grids of these capacities."""
        return min(coarse_rows * self.taps, fine_rows * math.prod(self.reach(False)))

    def first_fine(self, coarse: jax.Array, axis: int) -> jax.Array:
        """The fine coordinate at tap 0. A window wholly out of range stays out of range, without wrapping."""
        size, stride, padding, dilation = self.axes()[axis]
        least = (padding - COORDINATE_LIMIT - dilation * (size - 1)) // stride - 1
        greatest = (padding + COORDINATE_LIMIT) // stride + 1
        return jnp.clip(coarse, least, greatest) * stride - padding


def tap_period(stride: int, dilation: int) -> int:
    """Of the taps along an axis, one in this many joins a given fine site to a coarse one."""
    return stride // math.gcd(stride, dilation)
