"""Tells rings from discs with the functions alone: `jit`, `grad`, and `vmap` over clouds. Then the same in Linen."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np

import sparsejax as sj
from sparsejax import linen

Parameters = dict[str, dict[str, jax.Array]]
VOXEL_SIZE = 0.2


def clouds(rng: np.random.Generator, count: int = 16, points: int = 200) -> tuple[np.ndarray, np.ndarray]:
    """Points `[count, points, 2]`, and labels: 1 for a ring and 0 for a disc."""
    labels, angles = rng.integers(0, 2, count), rng.uniform(0, 2 * np.pi, (count, points))
    radii = np.where(labels[:, None], 1, np.sqrt(rng.random((count, points)))) * rng.uniform(0.7, 1.5, (count, 1))
    return np.stack([radii * np.cos(angles), radii * np.sin(angles)], 2).astype(np.float32), labels


def voxels(points: jax.Array) -> sj.SparseTensor:
    return sj.voxelize(points, jnp.ones((len(points), 1)), VOXEL_SIZE)[0]


def logits(params: Parameters, points: jax.Array) -> jax.Array:
    """For one cloud."""

    def convolve(name: str, features: jax.Array, grid: sj.Grid) -> jax.Array:
        return sj.conv(features, params[name]["kernel"], sj.submanifold_plan(grid, 3), bias=params[name]["bias"])

    x = voxels(points)
    down = sj.conv_plan(x.grid, 2, stride=2)
    features = sj.max_pool(jax.nn.relu(convolve("first", x.features, x.grid)), down)
    return sj.global_pool(sj.SparseTensor(convolve("second", features, down.out_grid), down.out_grid))[0]


class LinenModel(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, points: jax.Array) -> jax.Array:
        x = linen.SubMConv(8, name="first")(voxels(points)).map(jax.nn.relu)
        return sj.global_pool(linen.SubMConv(2, name="second")(linen.MaxPool(2)(x)))[0]


@jax.jit
def train_step(params: Parameters, points: jax.Array, labels: jax.Array) -> Parameters:
    def loss(params: Parameters) -> jax.Array:
        scores = jax.nn.log_softmax(jax.vmap(logits, (None, 0))(params, points))
        return -(scores * jax.nn.one_hot(labels, 2)).sum(1).mean()

    return jax.tree.map(lambda value, slope: value - 0.05 * slope, params, jax.grad(loss)(params))


def main() -> None:
    rng = np.random.default_rng(0)
    params = {
        name: {"kernel": jnp.asarray(rng.normal(0, 0.2, (3, 3, inputs, outputs))), "bias": jnp.zeros(outputs)}
        for name, inputs, outputs in [("first", 1, 8), ("second", 8, 2)]
    }
    for _ in range(300):
        params = train_step(params, *clouds(rng))
    points, labels = clouds(rng, 200)
    scores = jax.jit(jax.vmap(logits, (None, 0)))(params, points)
    print(f"accuracy on new clouds: {(scores.argmax(1) == labels).mean():.2f}")
    in_linen = jax.jit(jax.vmap(LinenModel().apply, (None, 0)))({"params": params}, points)
    print(f"largest difference in Linen: {abs(in_linen - scores).max():.1e}")


if __name__ == "__main__":
    main()
