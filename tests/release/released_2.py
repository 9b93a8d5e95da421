"""What a user's program looked like at format version 2, commit 98c198e. The recorder and the tests share it."""

from pathlib import Path

import flax.linen
import jax
import numpy as np
from flax import nnx

import sparsejax as sj
from sparsejax import linen, models

RECORDED = Path(__file__).parent / "version_2"
NETWORKS = ("UNet", "SpUNet", "PointTransformerV3", "VoxelResBackbone")
TRAINING = ("--steps", "100", "--checkpoint-every", "80", "--map", "5:4")


def tensor(ndim, spacing=1):
    """60 sites of two samples, in 64 rows. A larger `spacing` leaves fewer of them in one window."""
    rng, side = np.random.default_rng(0), {2: 10, 3: 5}[ndim]
    batch, *columns = np.unravel_index(rng.choice(2 * side**ndim, 60, replace=False), (2, *[side] * ndim))
    features = rng.standard_normal((60, 2)).astype("f")
    return sj.sparse_tensor(features, spacing * np.stack(columns, 1), batch, batch_size=2, capacity=64)


def table(x):
    """The sample, coordinates and features of each active row, which no capacity changes."""
    return np.column_stack([np.float32(each) for each in (x.grid.batch, x.coords, x.features)])[np.asarray(x.grid.mask)]


@nnx.jit
def forward(model, x):
    return model(x)


@nnx.jit
def run_layers(layers, x):
    """The features that each layer gives, by its name."""
    points, down = x.coords[:60].astype("f"), layers["SparseConv2d"](x)
    arguments = {
        "SparseInverseConv2d": (down,),
        "Prune": (x, x.features[:, 0] > 0),
        "UnionAdd": (x, down),
        "PointConv": (x.features[:60], points, points[:20] + 0.3, 1.0),
        "PointConvTranspose": (x.features[:60], points, points[:20] + 0.3, 1.0),
    }
    results = {name: layer(*arguments.get(name, (x,))) for name, layer in layers.items()}
    return {name: getattr(result, "features", result) for name, result in results.items()}


@jax.jit
def run_values(values):
    """The features that each plan and each kind of groups gives, by its name."""
    x, rng = values["tensor"], np.random.default_rng(1)
    kernel, heads = rng.standard_normal((3, 3, 2, 2)).astype("f"), x.features[:, None]
    results = {name: sj.attention(heads, heads, heads, groups) for name, groups in values["groups"].items()}
    results |= {name: sj.conv(x.features, kernel, plan) for name, plan in x.plans.items()}
    results["inverse"] = sj.conv(results["down"], kernel, values["inverse"])
    return results | {name: sj.neighbor_conv(x.features, kernel, plan) for name, plan in values["lists"].items()}


class LinenNet(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x, train):
        x = linen.SparseConv(4, 3, stride=2, padding=1, indice_key="down")(linen.SubMConv(4)(x))
        x = linen.BatchNorm(use_running_average=not train)(x)
        x = linen.GroupNorm(2)(linen.SparseInverseConv(4, 3, indice_key="down")(x))
        x = linen.UpsamplingNearest(2)(linen.AvgPool(2)(linen.MaxPool(2)(x)))
        return linen.SparseConvTranspose(2, 2, stride=2)(x)


def linen_modules():
    return {"linen": LinenNet(), "wrapped": linen.wrap(models.UNet, 2, 3, widths=(2, 2), blocks=1, ndim=2)}


def apply(module, variables, x):
    return jax.jit(lambda variables, x: module.apply(variables, x, train=False))(variables, x)
