"""The scans and voxel grids that the benchmarks run on."""

from pathlib import Path

import numpy as np


def load_scans(folder: Path | None, scene_size: float) -> dict[str, tuple[np.ndarray, float]]:
    """Points and their voxel size, by name.

    A folder gives its first labelled `.bin` sweep at 5 cm, and all its `.laz` tiles together at 25 cm.
    """
    # Not at the top, since `benchmarks.versus` imports this before it chooses a checkout of sparsejax.
    from sparsejax.lidar import read_scan, simulate_scene

    def points_of(path: Path) -> np.ndarray:
        scan = read_scan(path)
        return scan.points[~scan.aside]

    if folder is None:
        scans = {"simulated 25 cm": (simulate_scene(0, scene_size, 20)[0], 0.25)}
    else:
        sweeps, tiles = sorted(folder.glob("*.label")), sorted(folder.glob("*.laz"))
        scans = {"sweep 5 cm": (points_of(sweeps[0].with_suffix(".bin")), 0.05)} if sweeps else {}
        if tiles:
            scans["aerial 25 cm"] = np.concatenate([points_of(path) for path in tiles]), 0.25
        if not scans:
            raise SystemExit(f"error: {folder} holds no .laz file and no .bin with a .label")
    return scans


def load_clouds(folder: Path | None, scene_size: float = 120) -> dict[str, np.ndarray]:
    """The scans' voxel coordinates by name, in the files' order and shuffled."""
    clouds = {}
    for name, (points, size) in load_scans(folder, scene_size).items():
        cells = np.floor((points - points.min(0)) / size).astype(np.int32)
        clouds[name] = cells[np.sort(np.unique(cells, axis=0, return_index=True)[1])]
        clouds[f"{name}, shuffled"] = np.random.default_rng(0).permutation(clouds[name])
    return clouds
