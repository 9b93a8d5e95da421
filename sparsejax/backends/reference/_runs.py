"""The coordinates that a site reaches along one axis of a window. They always lie equal steps apart."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from sparsejax._core.window import Window, tap_period


class Runs(NamedTuple):
    """For each of `N` sites, `length` coordinates from `first` up."""

    first: jax.Array  # [N]
    length: jax.Array  # [N]
    step: int

    @property
    def last(self) -> jax.Array:
        return self.first + (self.length - 1) * self.step

    def within(self, extent: int) -> Self:
        """Just the coordinates from 0 up to `extent`."""
        skipped = jnp.clip(-(self.first // self.step), 0, self.length)
        first = self.first + skipped * self.step
        room = (extent - 1 - jnp.maximum(first, 0)) // self.step + 1
        return self._replace(first=first, length=jnp.clip(room, 0, self.length - skipped))


def reached_runs(
    site: list[jax.Array], window: Window, transposed: bool, out_shape: tuple[int, ...] | None
) -> list[Runs]:
    """Along each axis, the coordinates of the other lattice that a site has an edge to."""
    runs = [(fine_runs if transposed else coarse_runs)(column, window, axis) for axis, column in enumerate(site)]
    return runs if out_shape is None else [along.within(extent) for along, extent in zip(runs, out_shape, strict=True)]


def fine_runs(coarse: jax.Array, window: Window, axis: int) -> Runs:
    size, _, _, dilation = window.axes()[axis]
    return Runs(window.first_fine(coarse, axis), jnp.full_like(coarse, size), dilation)


def coarse_runs(fine: jax.Array, window: Window, axis: int) -> Runs:
    """Solves `stride * coarse + dilation * tap = fine + padding`, whose taps lie one period apart."""
    size, stride, padding, dilation = window.axes()[axis]
    divisor, period = math.gcd(stride, dilation), tap_period(stride, dilation)
    rest = (fine + padding) % stride
    least_tap = _times_modulo(rest // divisor, pow(dilation // divisor, -1, period), period)
    count = jnp.where(rest % divisor == 0, (size - least_tap + period - 1) // period, 0)
    greatest_tap = jnp.clip(least_tap + (count - 1) * period, 0, size - 1)
    return Runs((fine + padding - dilation * greatest_tap) // stride, count, dilation // divisor)


def _times_modulo(values: jax.Array, factor: int, modulus: int) -> jax.Array:
    """By doubling, since the whole product may not fit in an int32."""
    result = jnp.zeros_like(values)
    for bit in f"{factor:b}":
        result = (2 * result + int(bit) * values) % modulus
    return result
