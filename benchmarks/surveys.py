"""The scans on which `benchmarks.segment` tries a model, their scores, and PDAL's ground filter."""

import math
import subprocess
from collections.abc import Iterator
from pathlib import Path

import laspy
import numpy as np

from sparsejax.lidar import simulate_scene

UNCLASSIFIED, GROUND, VEGETATION, BUILDING, WIRE = 1, 2, 5, 6, 14
WIRE_SHARE = 0.001


def write_cases(tile: Path, folder: Path) -> dict[str, list[Path]]:
    folder.mkdir(parents=True, exist_ok=True)
    cases = {}
    for number, (name, las) in enumerate(_cases(laspy.read(tile))):
        las.write(path := folder / f"{number}.las")
        cases[name] = [path]
    return cases


def _cases(tile: laspy.LasData) -> Iterator[tuple[str, laspy.LasData]]:
    rng, everything = np.random.default_rng(0), np.arange(len(tile))
    yield "the tile as it is", tile
    for count in (1, 10, 500):
        ground = np.flatnonzero(np.asarray(tile.classification) == GROUND)
        noisy = tile[np.concatenate([everything, rng.choice(ground, count)])]
        noisy.z = noisy.z - np.pad(rng.uniform(5, 20, count), (len(tile), 0))
        noisy.classification[len(tile) :] = np.full(count, UNCLASSIFIED)
        yield f"unmarked points 5 to 20 m below the ground: {count}", noisy
    for degrees in (20, 35):
        sheared = tile[everything]
        sheared.z = tile.xyz[:, 2] + np.tan(np.radians(degrees)) * (tile.xyz[:, 0] - tile.xyz[:, 0].min())
        yield f"sheared to a slope of {degrees}°", sheared
    unnumbered = tile[everything]
    unnumbered.return_number = np.zeros(len(tile), np.uint8)
    yield "every return number 0", unnumbered
    for times in (4, 16):
        yield f"{times} times as sparse", tile[np.flatnonzero(rng.random(len(tile)) < 1 / times)]
    yield "a flat roof 60 m wide and 8 m high", _warehouse(rng)


def _warehouse(rng: np.random.Generator) -> laspy.LasData:
    xy = rng.uniform(-60, 60, (120**2 * 10, 2))
    roof, las = (abs(xy) < 30).all(1), laspy.create(point_format=6)
    las.xyz = np.column_stack([xy, 8 * roof + rng.normal(0, 0.03, len(xy))])
    las.classification = np.where(roof, BUILDING, GROUND)
    las.return_number = las.number_of_returns = np.ones(len(xy), np.uint8)
    return las


def write_wired_scene(seed: int, path: Path) -> Path:
    """A simulated suburb, with a line that sags across it among the treetops."""
    rng, size = np.random.default_rng(seed), 100
    points, codes = simulate_scene(seed, size)
    along, (start, end) = rng.random(round(WIRE_SHARE * len(points))), rng.uniform(0, size, 2)
    wire = np.column_stack([along * size, start + along * (end - start), 12 + 12 * (along - 0.5) ** 2])
    np.savez(path, points=np.concatenate([points, wire]), labels=np.concatenate([codes, np.full(len(wire), WIRE)]))
    return path


def write_mosaic(tile: Path, count: int, folder: Path) -> None:
    """Copies of a tile, side by side."""
    folder.mkdir()
    las = laspy.read(tile)
    points = las.xyz
    for number in range(count):
        las.xyz = points + np.array([*divmod(number, math.isqrt(count)), 0]) * np.ptp(points, axis=0)
        las.write(folder / f"{number}.laz")


def truth_of(file: Path) -> np.ndarray:
    codes = np.asarray(laspy.read(file).classification)
    return np.where(np.isin(codes, [3, 4]), VEGETATION, codes)


def class_scores(truth: np.ndarray, codes: np.ndarray) -> list[str]:
    """The mean IoU of those of the three classes that there are, and that of buildings. Code 1 is not scored."""
    iou = {code: _iou(truth, codes, code) for code in (GROUND, VEGETATION, BUILDING) if code in truth}
    return [f"{np.mean(list(iou.values())):.3f}", f"{iou[BUILDING]:.3f}"] if BUILDING in iou else ["", ""]


def ground_scores(truth: np.ndarray, codes: np.ndarray) -> list[str]:
    """Its IoU, and the share of the points that are wrongly taken for ground or for something else."""
    wrong = ((truth == GROUND) != (codes == GROUND))[truth != UNCLASSIFIED]
    return [f"{_iou(truth, codes, GROUND):.3f}", f"{wrong.mean():.1%}"]


def _iou(truth: np.ndarray, codes: np.ndarray, code: int) -> float:
    true, found = (each[truth != UNCLASSIFIED] == code for each in (truth, codes))
    return float((true & found).sum() / (true | found).sum())


def smrf(file: Path, scratch: Path) -> np.ndarray:
    """The classes that PDAL's `filters.smrf` gives with its defaults, from a copy that has none."""
    las, raw, filtered = laspy.read(file), scratch / "raw.las", scratch / "filtered.las"
    las.classification = np.full(len(las), UNCLASSIFIED)
    if not np.any(las.return_number):  # PDAL refuses a file in which only one of the two is 0
        las.number_of_returns = las.return_number
    las.write(raw)
    command = ["pdal", "translate", str(raw), str(filtered), "smrf", "--writers.las.forward=all"]
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)  # it warns of every small tile
    result = laspy.read(filtered)
    # It gives the points in another order.
    codes = np.empty(len(las), np.uint8)
    codes[_order(las)] = np.asarray(result.classification)[_order(result)]
    return codes


def _order(las: laspy.LasData) -> np.ndarray:
    return np.lexsort([las.X, las.Y, las.Z])
