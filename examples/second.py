"""A SECOND-style detection backbone, from a KITTI sweep to a dense bird's-eye map, with its profile."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import sparsejax as sj
from sparsejax import lidar, nn

# KITTI's usual crop, in x, y and z: 70.4 m ahead, 40 m to each side, and from 3 m below the sensor.
ORIGIN, VOXEL_SIZE, SHAPE = (0, -40, -3), (0.05, 0.05, 0.1), (1408, 1600, 41)


class Backbone(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        def unit(kind: Any, inputs: int, outputs: int, size: Any = 3, **options: Any) -> nn.Sequential:
            conv = kind(inputs, outputs, size, use_bias=False, **options, rngs=rngs)
            return nn.Sequential(conv, nn.BatchNorm(outputs, epsilon=1e-3, rngs=rngs), nnx.relu)

        units = [unit(nn.SubMConv3d, inputs, 16, indice_key="level0") for inputs in (4, 16)]
        for level, (inputs, outputs, padding) in enumerate([(16, 32, 1), (32, 64, 1), (64, 64, (1, 1, 0))], 1):
            units.append(unit(nn.SparseConv3d, inputs, outputs, stride=2, padding=padding))
            units += [unit(nn.SubMConv3d, outputs, outputs, indice_key=f"level{level}") for _ in range(2)]
        self.units = nn.Sequential(*units, unit(nn.SparseConv3d, 64, 128, (1, 1, 3), stride=(1, 1, 2)))

    def __call__(self, x: sj.SparseTensor) -> tuple[jax.Array, sj.Grid]:
        """The map `[batch_size, 176, 200, 256]`, whose channels hold the two heights, and the grid to check."""
        x = self.units(x)
        dense = x.to_dense()
        return dense.reshape(*dense.shape[:3], -1), x.grid


def voxels(sweep: Any) -> sj.SparseTensor:
    """From rows of x, y, z and remission."""
    return sj.voxelize(sweep[:, :3], sweep, VOXEL_SIZE, origin=ORIGIN, spatial_shape=SHAPE)[0]


def simulate_sweep(rng: np.random.Generator) -> np.ndarray:
    """64 beams that end on the road or on walls."""
    turn, tilt = (each.ravel() for each in np.meshgrid(np.linspace(-1.5, 1.5, 500), np.linspace(-0.43, 0.03, 64)))
    reach = np.minimum(1.73 / np.maximum(-np.tan(tilt), 1e-3), rng.uniform(8, 60, 32)[(10 * turn + 16).astype(int)])
    points = reach[:, None] * np.column_stack([np.cos(turn), np.sin(turn), np.tan(tilt)])
    return np.column_stack([points + rng.normal(0, 0.02, points.shape), rng.random(len(points))]).astype(np.float32)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", nargs="?", type=Path, help="a KITTI .bin file; by default a simulated sweep")
    path = parser.parse_args(argv).sweep
    try:
        scan = None if path is None else lidar.read_scan(path)
    except (lidar.ScanError, OSError) as error:
        sys.exit(f"error: {error}")
    if scan is None:
        sweep = simulate_sweep(np.random.default_rng(0))
    else:
        sweep = np.column_stack([scan.points, scan.intensity])[~scan.aside]
    x, model = voxels(sweep.astype(np.float32)), Backbone(nnx.Rngs(0))
    model.eval()
    nn.fit_capacities(model, [x])
    print(nn.profile(model, x))
    image, grid = nnx.jit(Backbone.__call__)(model, x)
    sj.check(grid)
    print(f"{'a simulated sweep' if path is None else path}: {len(sweep)} points, {x.grid.count} voxels in the crop")
    print(f"bird's-eye map {list(image.shape)}, with {np.any(image, -1).sum()} cells in use")


if __name__ == "__main__":
    main()
