"""The order in which the kernels go through a plan's edges. `pallas.schedule` and `chunks` work it out."""

from typing import NamedTuple

import jax


class Schedule(NamedTuple):
    """Lanes are output rows in the order they run, padded to whole tiles. The active rows come first.

    A tile takes a step for each tap that it uses.
    """

    sources: jax.Array  # [taps, lanes]; the input row at each step, or -1
    targets: jax.Array  # [lanes]; the output row, or -1
    tile_taps: jax.Array  # [tiles, taps]; the tap of each step: those that the tile uses come first, rising
    tile_tap_counts: jax.Array  # [tiles]


class Segments(NamedTuple):
    """Stretches of a list, such as each tap's pairs or each sample's rows."""

    starts: jax.Array  # [segments]
    counts: jax.Array  # [segments]


class Runs(NamedTuple):
    """A neighbour list's pairs, by tap and target. Its schedule's `sources` name the first pair of each such run."""

    sources: jax.Array  # [pairs]; the input row
    weights: jax.Array  # [pairs]
    lengths: jax.Array  # [pairs]; how many pairs its run has from this one on
