"""Trains a sparse U-Net to classify LiDAR points, then classifies the test files. With no files, simulates a scene."""

import argparse
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from checkpoint import check_replaceable, load_model, save_model
from flax import nnx
from scans import UNLABELLED, Scan, ScanError, check_outputs, make_scan, read_scan, write_results
from scene import simulate_scene
from tqdm import tqdm
from windows import FEATURES, POINTS, Cutter, Window

import sparsejax as sj
from sparsejax import models, nn, quant


class Segmenter(nnx.Module):
    """From a window's points to their logits."""

    def __init__(self, classes: list[int], voxel_size: float, widths: list[int], voxels: int, seed: int) -> None:
        self.classes, self.voxel_size, self.voxels = tuple(classes), voxel_size, voxels
        self.unet = models.UNet(FEATURES, len(classes), widths=widths, blocks=1, rngs=nnx.Rngs(seed))

    def __call__(self, window: Window) -> tuple[jax.Array, sj.Grid]:
        x, rows = sj.voxelize(window.points, window.features, 1.0, mask=window.mask, capacity=self.voxels)
        logits = self.unet(x)
        return logits.gather(rows), logits.grid


@nnx.jit
def train_step(model: Segmenter, optimizer: nnx.Optimizer, window: Window) -> tuple[jax.Array, sj.Grid]:
    """Voxelises, builds every plan, and takes one gradient step, all in one program."""

    def mean_loss(model: Segmenter) -> tuple[jax.Array, sj.Grid]:
        logits, grid = model(window)
        known = window.mask & (window.targets >= 0)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(window.targets, 0))
        return losses.mean(where=known), grid

    before = nnx.state(nnx.clone((model, optimizer)))
    (loss, grid), gradients = nnx.value_and_grad(mean_loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    after = nnx.state((model, optimizer))  # a faulty step changes nothing
    nnx.update((model, optimizer), jax.tree.map(lambda new, old: jnp.where(grid.ok, new, old), after, before))
    return loss, grid


@nnx.jit
def predict_step(model: Segmenter, window: Window) -> tuple[jax.Array, sj.Grid]:
    logits, grid = model(window)
    return jax.nn.softmax(logits), grid


def run_to_fit(step: Callable[..., Any], window: Window, *state: Any) -> tuple[Any, int]:
    """A step's result and how many points it saw: a window with too many voxels is halved until it fits."""
    while True:
        result, grid = step(*state, window)
        try:
            sj.check(grid)
            return result, int(window.mask.sum())
        except sj.CapacityError:
            window = window.halved()


def train(scans: Sequence[Scan], settings: dict[str, Any], steps: int) -> Segmenter:
    rng = np.random.default_rng(settings["seed"])
    cutters = [Cutter(scan, np.array(settings["classes"]), settings["voxel_size"]) for scan in scans]
    sizes = np.array([len(cutter.labelled) for cutter in cutters])

    def random_window() -> Window:
        cutter = cutters[rng.choice(len(cutters), p=sizes / sizes.sum())]
        return cutter.around(rng.choice(cutter.labelled), rng)[1]

    samples = [random_window() for _ in range(8)]
    voxels = [len(np.unique(np.floor(sample.points[sample.mask]), axis=0)) for sample in samples]
    model = Segmenter(**settings, voxels=min(math.ceil(1.25 * max(voxels)), POINTS))
    nn.fit_capacities(model, [(sample,) for sample in samples])

    schedule = optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 20, steps + 1)
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.05))
    # One flat vector compiles faster than many.
    optimizer = nnx.Optimizer(model, optax.flatten(optax.apply_if_finite(adam, 100)), wrt=nnx.Param)
    for _ in (bar := tqdm(range(steps), desc="training", unit="step")):
        loss, _ = run_to_fit(train_step, random_window(), model, optimizer)
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return model


def predict(model: Segmenter, scan: Scan) -> np.ndarray:
    """Each point's class code. Overlapping windows vote, and count for more near their centres."""
    classes = np.array(model.classes, np.int32)
    cutter = Cutter(scan, classes, model.voxel_size)
    votes, waiting = np.zeros((len(scan.points), len(classes)), np.float32), np.ones(len(scan.points), bool)
    with tqdm(total=len(waiting), desc=scan.path.name, unit="point", unit_scale=True) as bar:
        while waiting.any():
            rows, window = cutter.around(int(waiting.argmax()))
            probabilities, seen = run_to_fit(predict_step, window, model)
            if not np.isfinite(probabilities := np.asarray(probabilities)[:seen]).all():
                raise ScanError(scan.path, "the model's output is not finite")
            votes[rows[:seen]] += probabilities * np.linspace(1, 0.05, seen)[:, None]
            done = rows if seen == len(waiting) else rows[: seen // 2 + 1]
            bar.update(int(waiting[done].sum()))
            waiting[done] = False
    return classes[votes.argmax(1)]


def quantized(model: Segmenter, scans: Sequence[Scan], seed: int) -> Segmenter:
    """The model in int8, calibrated on a few windows of the scans. Their labels are not used."""
    rng, windows = np.random.default_rng(seed), []
    cutters = [Cutter(scan, np.array(model.classes), model.voxel_size) for scan in scans]
    for cutter in itertools.islice(itertools.cycle(cutters), 12):
        window = cutter.around(int(rng.integers(len(cutter.points))))[1]
        seen = run_to_fit(predict_step, window, model)[1]
        windows.append((window._replace(mask=np.arange(POINTS) < seen),))
    return quant.quantize(model, windows)


def print_scores(scan: Scan, codes: np.ndarray, note: str = "") -> None:
    name = scan.path.name + note
    truth, codes = scan.labels[scan.labels != UNLABELLED], codes[scan.labels != UNLABELLED]
    scores = {c: ((truth == c) & (codes == c)).sum() / ((truth == c) | (codes == c)).sum() for c in np.unique(truth)}
    for code, score in scores.items():
        print(f"{name}: class {code} IoU {score:.3f} ({(truth == code).sum()} points)")
    print(f"{name}: mean IoU {np.mean(list(scores.values())):.3f}" if scores else f"{name}: no labels")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    files: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "type": Path, "metavar": "FILE"}
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--train", **files, help="labelled .las, .laz, .bin (with .label) or .npz files")
    source.add_argument("--load", type=Path, metavar="DIR/model", help="use a saved model instead of training")
    parser.add_argument("--test", **files, help="files to classify, labelled or not")
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR", help="for the model and results (out)")
    parser.add_argument("--voxel-size", type=float, default=0.5, help="for training, in the files' units (0.5)")
    parser.add_argument("--steps", type=int, help="training steps (800, or 100 on the simulated scene)")
    parser.add_argument("--columns", type=int, choices=(4, 5), help="values for each point of a .bin file")
    parser.add_argument("--int8", action="store_true", help="also score the model quantised to int8")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.test and not (args.train or args.load):
        parser.error("--test needs --train or --load")
    if args.load and not args.test:
        parser.error("--load needs --test")
    if args.int8 and args.train and not args.test:
        parser.error("--int8 needs --test")
    if not 0 < args.voxel_size < math.inf or (args.steps is not None and args.steps < 1) or args.seed < 0:
        parser.error("--voxel-size and --steps must be positive, and --seed must not be negative")
    return args


def run(args: argparse.Namespace) -> None:
    training, tests = ([read_scan(path, args.columns) for path in paths] for paths in (args.train, args.test))
    widths, steps = [24, 48, 64, 96], 800
    if not (training or tests):
        print("No files given: training and testing on a simulated scene, not on real LiDAR.")
        scenes = [simulate_scene(seed) for seed in range(3)]
        *training, test = (make_scan(Path("simulated"), points, labels=labels) for points, labels in scenes)
        tests, widths, steps = [test], [16, 32], 100
    for scan in training:
        if (scan.labels == UNLABELLED).all():
            raise ScanError(scan.path, "it has no labelled points to train on")

    model = load_model(args.load, Segmenter) if args.load else None
    classes = np.unique(np.concatenate([scan.labels for scan in training]) if model is None else model.classes)
    classes = classes[classes != UNLABELLED]
    check_outputs(args.train + args.test, tests, args.out, classes)
    args.out.mkdir(parents=True, exist_ok=True)
    if model is None:
        check_replaceable(args.out / "model", args.train + args.test)
        print(f"Classes {classes.tolist()}, on the {sj.available_backends()[0]} backend.")
        settings = {"classes": classes.tolist(), "voxel_size": args.voxel_size, "widths": widths, "seed": args.seed}
        model = train(training, settings, args.steps or steps)
        save_model(args.out / "model", model, settings | {"voxels": model.voxels})
    model.eval()
    small = quantized(model, training or tests, args.seed) if args.int8 else None
    for scan in tests:
        codes = predict(model, scan)
        write_results(scan, codes, args.out)
        print_scores(scan, codes)
        if small is not None:
            print_scores(scan, small_codes := predict(small, scan), " in int8")
            print(f"{scan.path.name} in int8: {(small_codes == codes).mean():.2%} of the points keep their class")
    print(f"Results are in {args.out}")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse_arguments(argv))
    except ScanError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}")


if __name__ == "__main__":
    main()
