"""The network: a U-Net describes each voxel, and a small head classifies each point from its voxel's description."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn
from sparsejax.cli._segment.design import BASIC_POINT_FEATURES, Design

# With the input "floors", a voxel is told its height above the lowest one in a square. These are the square's side and
# a typical height, in voxels.
_FLOORS = ((2, 1.0), (8, 4.0), (32, 20.0))

Batch = Mapping[str, Any]  # of arrays, as `sparsejax.data` makes


class Head(nnx.Module):
    def __init__(self, features: int, width: int, classes: int, rngs: nnx.Rngs) -> None:
        self.point = nnx.Linear(features, width, use_bias=False, rngs=rngs)
        self.logits = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, descriptions: jax.Array, points: jax.Array) -> jax.Array:
        """Logits `[n, classes]`, from each point's own features and its voxel's description."""
        return self.logits(nnx.relu(descriptions + self.point(points)))


class Segmenter(nnx.Module):
    def __init__(self, design: Design, rngs: nnx.Rngs) -> None:
        width = design.widths[0]
        self.design = design
        features = 1 + design.point_features + len(_FLOORS) * ("floors" in design.inputs)
        self.unet = models.UNet(features, width, widths=design.widths, blocks=1, rngs=rngs)
        self.head = Head(design.point_features, width, len(design.classes), rngs)

    def __call__(self, x: sj.SparseTensor) -> sj.SparseTensor:
        """From the mean features of each voxel's points to its description."""
        level, square = x.features[:, 2:3], x.features[:, 3:4]
        spread = jnp.sqrt(jnp.maximum(square - level**2, 0) + 1e-3)
        floors = _above_floors(x, level) if "floors" in self.design.inputs else []
        basic, optional = jnp.split(x.features, [BASIC_POINT_FEATURES], axis=1)
        features = [jnp.ones_like(level), basic[:, :3], 2 * spread, basic[:, 4:], *floors, optional]
        return self.unet(x.with_features(jnp.concatenate(features, 1)))


def with_room(model: Segmenter) -> Segmenter:
    """A copy that cannot overflow, for where nothing grows a layer: each has as many rows as its input."""
    return nn.set_capacities(nnx.clone(model), dict.fromkeys(nn.get_capacities(model), 1.0))


def _above_floors(x: sj.SparseTensor, level: jax.Array) -> list[jax.Array]:
    height = x.coords[:, 2:].astype(jnp.float32) + level / 2
    found = []
    for side, typical in _FLOORS:
        # With one channel, spare rows cost less than compiling again for a scan that needs more.
        floors, rows = sj.reindex(x.with_features(height), x.coords[:, :2] // side, reduce="min", capacity=1.0)
        found.append(jnp.tanh((height - floors.gather(rows)) / typical))
    return found


def as_tensor(batch: Batch, batch_size: int) -> sj.SparseTensor:
    """Of a batch of windows with `coords` and `means`."""
    return sj.sparse_tensor(batch["means"], batch["coords"], batch["batch"], batch_size=batch_size, mask=batch["mask"])
