"""Measures `sparsejax segment` as a whole command, on a folder of adjoining `.laz` tiles with LAS classes."""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import laspy
import numpy as np

from benchmarks import surveys

HERE = Path(__file__).resolve().parents[1]
SCORED = {"2": "ground", "5": "vegetation", "6": "building"}
ROUNDS = 3


class Cost(NamedTuple):
    seconds: float
    predicting: float  # the seconds for which the test file's progress bar runs, which include compilation
    gigabytes: float  # the most that was resident


def run(checkout: Path, *words: object) -> Cost:
    # -P keeps the current folder off the path, where it would hide the checkout.
    command = [sys.executable, "-P", "-m", "sparsejax", "segment", *map(str, words)]
    start, lines, bar = time.perf_counter(), [], []
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    while process.stderr and (line := os.read(process.stderr.fileno(), 4096)):
        lines.append(line)
        if b"point/s" in line:
            bar.append(time.perf_counter())
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(b"".join(lines).decode(errors="replace")[-2000:])
    return Cost(time.perf_counter() - start, bar[-1] - bar[0] if bar else 0, usage.ru_maxrss * 1024 / 1e9)


def repeat(tiles: list[Path], points: int, path: Path, stacked: bool = False) -> int:
    """Writes at least so many points, as copies of the tiles side by side or in one place, and returns how many."""
    parts = [laspy.read(tile) for tile in tiles]
    header, xyz = parts[0].header, np.concatenate([part.xyz for part in parts])
    copies, rng = math.ceil(points / len(xyz)), np.random.default_rng(0)
    with laspy.open(path, "w", header=header) as writer:
        for copy in range(copies):
            place = np.array([*divmod(copy, math.isqrt(copies - 1) + 1), 0]) * np.ptp(xyz, axis=0)
            shift = rng.uniform(0, 0.2, 3) if stacked else place
            for part in parts:
                moved = part.points.copy()
                writer.write_points(
                    laspy.ScaleAwarePointRecord(
                        moved.array, moved.point_format, part.header.scales, part.header.offsets + shift
                    )
                )
    return copies * len(xyz)


def train_without(tile: Path, tiles: list[Path], out: Path, *words: object) -> Cost:
    others = [other for other in tiles if other != tile]
    return run(HERE, "--train", *others, "--test", tile, "--map", "3,4:5", "--out", out, *words)


def accuracy(tiles: list[Path], held_out: list[Path], scratch: Path, *words: object) -> None:
    print(f"| held out | {' | '.join(SCORED.values())} | mean | time |\n{'|---' * 6}|")
    rows = []
    for tile in held_out:
        cost = train_without(tile, tiles, out := scratch / tile.stem, *words)
        iou = [json.loads((out / "scores.json").read_text())["iou"][code] for code in SCORED]
        rows.append([*iou, np.mean(iou)])
        print(f"| {tile.stem} | {' | '.join(f'{each:.3f}' for each in rows[-1])} | {cost.seconds:.0f} s |", flush=True)
    print(f"| mean | {' | '.join(f'{each:.3f}' for each in np.mean(rows, 0))} | |")


def variety(tiles: list[Path], scratch: Path, samples: Path | None, model: Path | None) -> None:
    """One model on changed copies of the last tile, and on other scans, beside PDAL's ground filter."""
    if model is None:
        seconds = train_without(tiles[-1], tiles, scratch, "--ignore", 0, 1).seconds
        print(f"Trained in {seconds:.0f} s.")
    cases = surveys.write_cases(tiles[-1], scratch / "cases")
    if samples:
        cases["the ISPRS samples"] = sorted(samples.glob("samp*.la[sz]"))
    has_pdal = bool(shutil.which("pdal"))
    titles = ["input", "mean IoU", "building IoU", "ground IoU", "ground errors"]
    titles += ["PDAL: ground IoU", "PDAL: ground errors"] if has_pdal else []
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name, files in cases.items():
        found = []
        for file in files:  # each alone, since the samples adjoin
            run(HERE, "--load", model or scratch / "model", "--test", file, "--out", scratch / "results")
            found.append(np.load(scratch / "results" / f"{file.stem}.npy"))
        truth = np.concatenate([surveys.truth_of(file) for file in files])
        cells = surveys.class_scores(truth, codes := np.concatenate(found)) + surveys.ground_scores(truth, codes)
        if has_pdal:
            cells += surveys.ground_scores(truth, np.concatenate([surveys.smrf(file, scratch) for file in files]))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def wires(scratch: Path) -> None:
    *training, test = (surveys.write_wired_scene(seed, scratch / f"{seed}.npz") for seed in range(4))
    run(HERE, "--train", *training, "--test", test, "--out", scratch)
    iou = json.loads((scratch / "scores.json").read_text())["iou"][str(surveys.WIRE)]
    print(f"Wires that are {surveys.WIRE_SHARE:.1%} of the points: IoU {iou:.3f}")


def speed(tiles: list[Path], scratch: Path, other: Path | None, least: int) -> None:
    points = repeat(tiles, least, large := scratch / "large.laz")
    checkouts = {"this": HERE} | ({"other": other.resolve()} if other else {})
    models = [(checkout, briefly_trained(checkout, tiles, scratch / name)) for name, checkout in checkouts.items()]
    rounds = [
        [run(checkout, "--load", model, "--test", large, "--out", scratch) for checkout, model in models]
        for _ in range(ROUNDS)
    ]
    print(f"| {points:,} points | prediction | the whole command |\n|---|---|---|")
    for name, (seconds, predicting, _) in zip(checkouts, np.min(rounds, 0), strict=True):
        print(f"| {name} | {predicting:.1f} s | {seconds:.1f} s |")


def memory(tiles: list[Path], scratch: Path) -> None:
    model = briefly_trained(HERE, tiles, scratch)
    for layout, copied, stacked in [("side by side", tiles, False), ("on one tile", tiles[-1:], True)]:
        points = repeat(copied, 20_000_000, large := scratch / "large.laz", stacked)
        cost = run(HERE, "--load", model, "--test", large, "--confidence", "--out", scratch)
        print(f"{points:,} points, {layout}: {cost.gigabytes:.2f} GB and {cost.seconds:.0f} s", flush=True)
    for count in (10, 100):
        surveys.write_mosaic(tiles[-1], count, folder := scratch / f"{count} tiles")
        cost = run(HERE, "--load", model, "--test", folder, "--out", scratch)
        print(f"{count} adjoining tiles: {cost.gigabytes:.2f} GB and {cost.seconds:.0f} s", flush=True)


def briefly_trained(checkout: Path, tiles: list[Path], out: Path) -> Path:
    run(checkout, "--train", *tiles, "--steps", 100, "--out", out)
    return out / "model"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["accuracy", "variety", "wires", "speed", "memory"])
    parser.add_argument("--scans", type=Path, required=True, help="the folder of tiles")
    parser.add_argument("--other", type=Path, help="for speed: another checkout to compare, built in place")
    parser.add_argument("--points", type=int, default=1_000_000, help="for speed: the least in the test file")
    parser.add_argument("--seed", type=int, default=0, help="for accuracy")
    parser.add_argument("--ignore", nargs="+", help="for accuracy: the command's option")
    parser.add_argument("--last", action="store_true", help="for accuracy: hold out only the last tile")
    parser.add_argument("--isprs", type=Path, help="for variety: the folder of the ISPRS filter test's samp*.laz")
    parser.add_argument("--model", type=Path, help="for variety: one that `accuracy --ignore 0 1 --out` has trained")
    parser.add_argument("--out", type=Path, help="for accuracy: keeps the models there")
    args = parser.parse_args()
    if len(tiles := sorted(args.scans.glob("*.laz"))) < 2:
        parser.error(f"{args.scans} must hold at least two .laz files")
    with tempfile.TemporaryDirectory() as scratch:
        match args.measure:
            case "accuracy":
                words = ["--seed", args.seed, *(["--ignore", *args.ignore] if args.ignore else [])]
                accuracy(tiles, tiles[-1:] if args.last else tiles, args.out or Path(scratch), *words)
            case "variety":
                variety(tiles, Path(scratch), args.isprs, args.model)
            case "wires":
                wires(Path(scratch))
            case "speed":
                speed(tiles, Path(scratch), args.other, args.points)
            case "memory":
                memory(tiles, Path(scratch))


if __name__ == "__main__":
    main()
