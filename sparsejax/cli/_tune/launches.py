"""What is tuned: one pass of one layer, under the key by which the GPU kernels look its sizes up."""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator

import jax.numpy as jnp

from sparsejax.backends.gpu._tile_table import Pass, Shape, Work
from sparsejax.cli._tune.layers import Layer


@dataclasses.dataclass(frozen=True)
class Launch:
    work: Work
    pairs: int  # the room that its plan has for each tap, on average
    uses: int  # how many layers of the model have it

    def __str__(self) -> str:
        kind, dtype, taps, inputs, outputs, groups = Shape.of(self.work)
        grouped = f" in {groups} groups" if groups > 1 else ""
        return f"{kind} of {inputs}:{outputs}{grouped}, {taps} tap{'s' * (taps > 1)}, {self.work.rows} rows, {dtype}"


def launches_of(layers: Iterable[Layer], passes: Collection[Pass], capability: int) -> dict[Launch, Layer]:
    """The distinct ones, each with a layer that has it. Those with the most multiply-adds come first."""
    users: dict[Work, list[Layer]] = collections.defaultdict(list)
    for layer in layers:
        for work in _works(layer, capability):
            if work.kind in passes:
                users[work].append(layer)
    launches = {
        Launch(work, first.plan._edges.capacity // work.kernel_shape[0], 1 + len(others)): first
        for work, (first, *others) in users.items()
    }
    order = sorted(launches, key=lambda each: -each.uses * each.pairs * math.prod(each.work.kernel_shape))
    return {launch: launches[launch] for launch in order}


def _works(layer: Layer, capability: int) -> Iterator[Work]:
    plan, dtype, groups, taps = layer.plan, jnp.dtype(layer.dtype), layer.groups, math.prod(layer.plan.kernel_size)
    onward, back = (taps, layer.inputs // groups, layer.outputs), (taps, layer.outputs // groups, layer.inputs)
    yield Work("forward", dtype, onward, groups, plan.out_grid.capacity, capability)
    yield Work("feature_grad", dtype, back, groups, plan.in_grid.capacity, capability)
    yield Work("kernel_grad", dtype, onward, groups, plan.out_grid.capacity, capability)
