"""The network: a U-Net describes each voxel, and a small head classifies each point from its voxel's description."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn
from sparsejax.cli._segment.voxels import POINT_FEATURES

# A voxel is told its height above the lowest one in a square: the square's side and a typical height, in voxels.
_FLOORS = ((2, 1.0), (8, 4.0), (32, 20.0))
VOXEL_FEATURES = 1 + POINT_FEATURES + len(_FLOORS)

Batch = Mapping[str, Any]  # of arrays, as `sparsejax.data` makes


@dataclasses.dataclass(frozen=True)
class Design:
    """All that a model is, apart from its arrays and capacities.

    Attributes:
        classes: the code of each logit, ascending.
        voxel_size: in metres.
        widths: the channels of the U-Net's levels.
        merged: the pairs of a code and its class that it was trained with.
    """

    classes: tuple[int, ...]
    voxel_size: float
    widths: tuple[int, ...]
    merged: tuple[tuple[int, int], ...] = ()

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Design":
        merged = tuple((code, target) for code, target in saved["merged"])
        return cls(tuple(saved["classes"]), saved["voxel_size"], tuple(saved["widths"]), merged)


class Head(nnx.Module):
    def __init__(self, width: int, classes: int, rngs: nnx.Rngs) -> None:
        self.point = nnx.Linear(POINT_FEATURES, width, use_bias=False, rngs=rngs)
        self.logits = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, descriptions: jax.Array, points: jax.Array) -> jax.Array:
        """Logits `[n, classes]`, from each point's own features and its voxel's description."""
        return self.logits(nnx.relu(descriptions + self.point(points)))


class Segmenter(nnx.Module):
    def __init__(self, design: Design, rngs: nnx.Rngs) -> None:
        width = design.widths[0]
        self.design = design
        self.unet = models.UNet(VOXEL_FEATURES, width, widths=design.widths, blocks=1, rngs=rngs)
        self.head = Head(width, len(design.classes), rngs)

    def __call__(self, x: sj.SparseTensor) -> sj.SparseTensor:
        """From the mean features of each voxel's points to its description."""
        level, square = x.features[:, 2:3], x.features[:, 3:4]
        spread = jnp.sqrt(jnp.maximum(square - level**2, 0) + 1e-3)
        features = [jnp.ones_like(level), x.features[:, :3], 2 * spread, x.features[:, 4:], *_above_floors(x, level)]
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
