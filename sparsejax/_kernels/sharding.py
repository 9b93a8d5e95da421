"""Lets each device run its own samples when the axis of a `vmap` is sharded.

XLA cannot see into a kernel, so left to itself it would gather all the samples on every device.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from sparsejax._core import jax_compat
from sparsejax._core.jax_compat import AbstractArray, MeshAxes
from sparsejax._kernels.batching import Mapped, OnLeaves


def mesh_axes(mapped: Mapped, arrays: Sequence[AbstractArray]) -> list[MeshAxes]:
    """On an explicit mesh, what each level's samples are sharded over. The results are sharded alike."""
    specs = list(map(jax_compat.explicit_mesh_axes, arrays))
    return [next(filter(None, axes), None) for axes in mapped.for_each_level(specs)]


def on_each_device(run: OnLeaves, mapped: Mapped, leaves: Sequence[jax.Array]) -> OnLeaves:
    """`run`, which takes any number of samples, with a rule that splits it along the levels and along nothing else."""
    if not mapped.levels or any(leaf.size == 0 for leaf in leaves):
        return run
    run = jax.jit(run)  # which traces it once, and hides its constants from `custom_partitioning`
    results = jax.eval_shape(run, *leaves)
    every_level = list(range(len(mapped.levels)))
    operand_levels = [mapped.levels_of(leaf) for leaf in range(len(leaves))]

    def partition(_: object, __: object, shapes: Sequence[jax.ShapeDtypeStruct]) -> tuple[object, ...]:
        mesh = _mesh_of(shapes[0], len(every_level))

        def sharded(levels: list[int]) -> NamedSharding:
            return NamedSharding(mesh, jax.P(*_names(levels)))

        return mesh, run, [sharded(every_level) for _ in shapes], tuple(map(sharded, operand_levels))

    operands = [(leaf.ndim, _names(levels)) for leaf, levels in zip(leaves, operand_levels, strict=True)]
    outputs = [(result.ndim, _names(every_level)) for result in results]
    return jax_compat.partitioned(run, partition, operands, outputs)


def _names(levels: list[int]) -> list[str]:
    return [f"level{level}" for level in levels]


def _mesh_of(result: jax.ShapeDtypeStruct, levels: int) -> Mesh:
    """A mesh with an axis for each level, which gives each device the samples that XLA proposes for `result`.

    The program's own mesh is not always known here. Where this one differs from the proposal, XLA moves the data.
    """
    devices = jax_compat.device_order(result.sharding)
    places = result.sharding.devices_indices_map((len(devices),) * result.ndim)
    axes = []  # (how many devices apart its shards are, its name, its size)
    for level in range(levels):
        starts = np.array([places[device][level].start or 0 for device in devices])
        shards = len(set(starts))
        axes.append((int(np.argmax(starts > 0)), f"level{level}", shards if result.shape[level] % shards == 0 else 1))
    sizes: dict[str, int] = {}  # innermost first
    for apart, name, size in sorted(axes):
        sizes |= {f"within_{name}": max(apart // math.prod(sizes.values()), 1), name: size}
    if len(devices) % math.prod(sizes.values()):
        sizes = {name: size for _, name, size in sorted(axes)}
    return Mesh(np.reshape(devices, (-1, *reversed(sizes.values()))), ("rest", *reversed(sizes)))
