"""Watches which tiles the GPU kernels ask for, and stands in for a GPU and its clock."""

import contextlib
from unittest import mock

from sparsejax.backends._backend import Declined
from sparsejax.backends.gpu import _tiled
from sparsejax.backends.gpu._tile_choice import all_sizes
from sparsejax.cli._tune.rejection import Rejected


@contextlib.contextmanager
def recorded_launches(*, trace_kernels=True):
    """Gives a dict that gains the `Work` and the `Tiling` of each launch that is lowered."""
    launches, works = {}, []
    given_sizes, tiling_of = _tiled.given_sizes, _tiled.tiling_of

    def note_work(tiles, work):
        works.append(work)
        return given_sizes(tiles, work)

    def note_tiling(*arguments, **options):
        tiling = tiling_of(*arguments, **options)
        launches[works[-1]] = tiling
        if not trace_kernels:
            raise Declined
        return tiling

    with mock.patch.multiple(_tiled, given_sizes=note_work, tiling_of=note_tiling):
        yield launches


class MadeUpTimes:
    """Trials whose seconds are `cost(launch, sizes)`, with all six sizes. That may raise, as a trial does."""

    def __init__(self, cost, other_uses=lambda launch, sizes: None):
        self.cost, self.other_uses, self.timed = cost, other_uses, []

    def seconds(self, launch, sizes):
        self.timed.append((launch, sizes := all_sizes(launch.work, launch.pairs, sizes)))
        return self.cost(launch, sizes)

    def check_other_uses(self, launch, sizes):
        self.other_uses(launch, all_sizes(launch.work, launch.pairs, sizes))


def fail_to_compile(state):
    """It is here so that a worker's process can import it."""
    raise Rejected("too wide", has_run=False)
