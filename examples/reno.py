"""RENO, a LiDAR codec trained in TorchSparse: prints the bits that it spends on each point of a sweep.

The network and its weights are by the authors of github.com/NJUVISION/RENO. This counts the bits, and writes no file.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from second import simulate_sweep
from weights import fail, is_numpy, load_weights, read_arrays

import sparsejax as sj
from sparsejax import data, lidar, nn

WIDTH = 32
FEWEST_SITES = 64  # the first level with fewer is stored as it is
OFFSET = 2**17  # millimetres that the authors add to every coordinate


def child_number(coords: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
    return coords[:, 0] % 2 + coords[:, 1] % 2 * 2 + coords[:, 2] % 2 * 4


def conv(level: str, rngs: nnx.Rngs) -> nn.SubMConv3d:
    return nn.SubMConv3d(WIDTH, WIDTH, 3, use_bias=False, indice_key=level, rngs=rngs)


class Block(nn.SparseModule):
    def __init__(self, level: str, rngs: nnx.Rngs) -> None:
        self.conv0, self.conv1 = conv(level, rngs), conv(level, rngs)

    def __call__(self, x: sj.SparseTensor) -> sj.SparseTensor:
        return (x + self.conv1(self.conv0(x).map(nnx.relu))).map(nnx.relu)


class Reno(nnx.Module):
    """Predicts which children each site has, from the same about the level above. The names are the authors'."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        def resnet(level: str) -> nn.Sequential:
            return nn.Sequential(conv(level, rngs), nnx.relu, Block(level, rngs), Block(level, rngs))

        def head() -> nnx.Sequential:
            return nnx.Sequential(nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.relu, nnx.Linear(WIDTH, 16, rngs=rngs))

        ones = nnx.initializers.ones
        sum_of_children = nn.SparseConv3d(1, 1, 2, stride=2, use_bias=False, kernel_init=ones, rngs=rngs)
        self.fog = nnx.Dict(conv=sum_of_children)
        self.prior_embedding = nnx.Embed(256, WIDTH, rngs=rngs)
        self.prior_resnet, self.target_resnet = resnet("parents"), resnet("sites")
        self.target_embedding = nnx.Dict(target_res_embedding=nnx.Embed(8, WIDTH, rngs=rngs))
        self.pred_head_s0, self.pred_head_s1 = head(), head()
        self.pred_head_s1_emb = nnx.Embed(16, WIDTH, rngs=rngs)

    def __call__(self, grid: sj.Grid, codes: jax.Array) -> sj.SparseTensor:
        """The bits `[capacity, 1]` that each site's code costs. A code is a byte, with a bit for each child."""
        child = jnp.asarray(child_number(grid.coords))
        down = sj.conv_plan(grid, 2, stride=2)
        parents = self.fog["conv"](sj.SparseTensor((1 << child[:, None]).astype(jnp.float32), grid), plan=down)
        x = self.prior_resnet(parents.with_features(self.prior_embedding(parents.features[:, 0].astype(jnp.int32))))
        x = sj.SparseTensor(sj.sum_pool(x.features, down.inverse()), grid)  # each site gets its parent's features
        x = self.target_resnet(x + self.target_embedding["target_res_embedding"](child))

        def cost(logits: jax.Array, symbols: jax.Array) -> jax.Array:
            return -jnp.log2(jnp.take_along_axis(nnx.softmax(logits), symbols[:, None], 1) + 1e-10)

        low, high = codes % 16, codes // 16
        bits = cost(self.pred_head_s0(x.features), low)
        bits += cost(self.pred_head_s1(x.features + self.pred_head_s1_emb(low)), high)
        return x.with_features(jnp.where(x.grid.mask[:, None], bits, 0))


def octree(voxels: np.ndarray) -> list[dict[str, np.ndarray]]:
    """The sites and codes of each level, from the parents of these distinct voxels upwards."""
    levels: list[dict[str, np.ndarray]] = []
    while not levels or len(voxels) >= FEWEST_SITES:
        parents, rows = np.unique(voxels // 2, axis=0, return_inverse=True)
        codes = np.bincount(rows.ravel(), 1 << child_number(voxels)).astype(np.int32)
        # Levels will share one grid, whose bounding box is limited. An even shift changes no code.
        levels.append({"coords": parents - parents.min(0) // 2 * 2, "codes": codes})
        voxels = parents
    return levels


def file_bits(model: Reno, voxels: np.ndarray) -> float:
    """The ideal length of the codes, plus the authors' container."""
    *levels, top = octree(voxels)
    container = 8 * (8 + 13 * len(top["codes"]) + 8 * len(levels))
    if not levels:
        return container
    # The encoder knows every level's codes, so the levels are the samples of one batch.
    batch = data.collate(levels)
    grid = sj.make_grid(batch["coords"], batch["batch"], batch_size=len(levels), mask=batch["mask"])
    bits = _run(model, grid, jnp.asarray(batch["codes"]))
    sj.check(bits)
    return container + float(np.sum(np.asarray(bits.features), dtype=np.float64))


_run = nnx.jit(Reno.__call__)


def read_clouds(path: Path, columns: int | None) -> dict[str, np.ndarray]:
    """By name, arrays `[N, 3]`: integers are voxels, and floats are metres."""
    if not is_numpy(path):
        try:
            scan = lidar.read_scan(path, columns=columns)
            return {str(path): scan.points[~scan.aside]}
        except (lidar.ScanError, OSError) as error:
            sys.exit(f"error: {error}")
    arrays = read_arrays(path)
    # Where one array is named as the positions, the others are their attributes.
    names: list[str] = [name for name in ("coords", "points") if name in arrays]
    names = names[:1] or list(arrays)
    if not names:
        fail(path, "it holds no arrays")
    for name in names:
        cloud = arrays[name]
        widths = {"i": (3,), "u": (3,), "f": (3, 4)}.get(cloud.dtype.kind, ())
        if cloud.ndim != 2 or cloud.shape[1] not in widths or not len(cloud):
            found = f"{name} is {cloud.dtype}{list(cloud.shape)}" if name else f"got {cloud.dtype}{list(cloud.shape)}"
            fail(path, f"a cloud must be integer voxels [N, 3], or float points [N, 3] or [N, 4]; {found}")
    return {f"{path} {name}".strip(): arrays[name][:, :3] for name in names}


def voxels_of(cloud: np.ndarray, step: float) -> np.ndarray:
    rounded = np.round((cloud.astype(np.float64) * 1000 + OFFSET) / step) if cloud.dtype.kind == "f" else cloud
    if not (np.abs(rounded.astype(np.float64)) < 2**62).all():
        raise ValueError("a position is not finite, or is too large")
    return np.unique(rounded.astype(np.int64), axis=0)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="?", type=Path, help="RENO's ckpt.pt, or an .npz of it; by default random")
    parser.add_argument("sweep", nargs="?", type=Path, help=".bin, .las, .laz, .npy or .npz; by default simulated")
    parser.add_argument("--step", type=float, default=16, help="a voxel's side in mm, the authors' posQ (default 16)")
    parser.add_argument("--columns", type=int, choices=range(4, 9), help="of a .bin, where its values do not show it")
    options = parser.parse_args(argv)
    if not 0 < options.step < np.inf:
        parser.error(f"--step must be positive and finite; got {options.step}")

    if options.weights is None:
        print("No weights file: the weights are random, so these bits say nothing about RENO.")
        model = Reno(nnx.Rngs(0))
    else:
        model = load_weights(nnx.eval_shape(lambda: Reno(nnx.Rngs(0))), options.weights, "torchsparse")
    if options.sweep is None:
        clouds = {"a simulated sweep": simulate_sweep(np.random.default_rng(0))[:, :3]}
    else:
        clouds = read_clouds(options.sweep, options.columns)
    for name, cloud in clouds.items():
        try:
            voxels = voxels_of(cloud, options.step)
            bits = file_bits(model, voxels)
        except ValueError as error:  # a cloud too wide for a grid is one too
            sys.exit(f"error: {name}: {error}")
        size = f" of {options.step:g} mm" if cloud.dtype.kind == "f" else ""
        print(
            f"{name}: {len(cloud)} points, {len(voxels)} voxels{size}, {bits:.0f} bits, "
            f"{bits / len(cloud):.3f} bits for each point"
        )


if __name__ == "__main__":
    main()
