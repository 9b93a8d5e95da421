"""What `nn.auto_jit` compiles and costs, while a U-Net with size-3, stride-2 layers trains on crops of every size."""

import argparse
import contextlib
import functools
import gc
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from train import BATCH_SIZE, CLASSES, Arrays, train_step, unet

import sparsejax as sj
from benchmarks.attention import scannet_model, with_exact_capacities
from benchmarks.clouds import load_clouds
from benchmarks.measure import in_fresh_process, resident_memory, take_turns
from benchmarks.networks import INPUTS
from benchmarks.workloads import normal
from sparsejax import data, nn

WIDTHS = (16, 16, 32, 32, 48)
LEAST, MOST, CAPACITY = 2_000, 60_000, 131_072


def crops(clouds: list[np.ndarray], sizes: Iterable[int], rng: np.random.Generator) -> list[Arrays]:
    """From the clouds in turn, the voxels nearest to a random one, seen from above. The labels are bands of height."""
    samples = []
    for size, cloud in zip(sizes, itertools.cycle(clouds)):
        distances = np.square(cloud[:, :2] - rng.choice(cloud)[:2]).sum(1)
        coords = cloud[np.sort(np.argsort(distances)[:size])]
        labels = np.minimum((coords[:, 2] - coords[:, 2].min()) // 10, len(CLASSES) - 1)
        samples.append({"coords": coords, "features": np.ones((len(coords), 1), np.float32), "labels": labels})
    return samples


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    names: list[str] = []

    def note(event: str, duration_secs: float, **details: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            names.append(str(details["fun_name"]))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def trainer() -> tuple[nn.Sequential, nnx.Optimizer]:
    model = unet(WIDTHS, nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(0.003), wrt=nnx.Param)


def epoch(name: str, batches: Iterator[Arrays]) -> None:
    step, (model, optimizer) = nn.auto_jit(train_step), trainer()
    preparing, stepping, losses = [], [], []
    rows = np.zeros((2, 2), int)  # active and held, of the input and of all levels
    with compilations() as names:
        start = time.perf_counter()
        for batch in batches:
            prepared = time.perf_counter()
            loss, logits = step(model, optimizer, batch)
            losses.append(float(loss))
            grids = [logits.grid, *(plan.out_grid for plan in logits.plans.values())]
            levels = np.array([(int(grid.count), grid.capacity) for grid in grids])
            rows += levels[0], levels.sum(0)
            preparing.append(prepared - start)
            stepping.append((start := time.perf_counter()) - prepared)
    print(
        f"{name}: {len(losses)} batches, {optimizer.step[...]} updates, {names.count('jit(train_step)')} compilations "
        f"of the step, {rows[0, 0] / rows[0, 1]:.0%} of the input rows active, all levels hold "
        f"{rows[1, 1] / rows[1, 0]:.2f} times their active rows, preparing over stepping "
        f"{np.median(preparing) / np.median(stepping):.4f}, loss {losses[0]:.2f} to {np.mean(losses[-5:]):.2f}, "
        f"{sum(stepping):.0f} s",
        flush=True,
    )


def overhead(sample: Arrays, rng: np.random.Generator) -> None:
    """Both sides run the same model on the same batch, and wait for each loss. The ratio is the median of pairs."""
    arguments = (*trainer(), data.collate([sample]))
    steps: list[Callable[..., object]] = [nn.auto_jit(train_step), nnx.jit(train_step)]
    times = np.zeros((500, 2))
    for turn in range(len(times)):
        for side in rng.permutation(2) if turn else (0, 1):  # auto_jit first, since it sets the capacities
            start = time.perf_counter()
            jax.block_until_ready(steps[side](*arguments))
            times[turn, side] = time.perf_counter() - start
    ratio = np.median(times[:, 0] / times[:, 1])
    print(f"auto_jit over nnx.jit: {ratio:.3f}, at {1000 * np.median(times[:, 1]):.0f} ms a step", flush=True)


def transformer(coords: np.ndarray) -> None:
    """`PointTransformerV3` with no capacity set, beside `nnx.jit` with the exact ones."""
    ours, exact = (in_fresh_process(_first_call, coords, fits) for fits in (True, False))
    later = take_turns(_forward(coords, fits=True), _forward(coords, fits=False), rounds=5, patience=60)
    print(
        f"PointTransformerV3, auto_jit over nnx.jit: first call {ours / exact:.2f} ({ours:.0f} s and {exact:.0f} s), "
        f"later ones {later[0] / later[1]:.2f} ({later[0]:.1f} s and {later[1]:.1f} s)",
        flush=True,
    )


def _forward(coords: np.ndarray, fits: bool) -> Callable[[], jax.Array]:
    def features(model: nn.SparseModule, x: sj.SparseTensor) -> jax.Array:
        return model(x).features

    x = sj.sparse_tensor(normal(len(coords), INPUTS), coords)
    if fits:
        return functools.partial(nn.auto_jit(features), scannet_model(), x)
    return functools.partial(nnx.jit(features), with_exact_capacities(scannet_model(), coords), x)


def _first_call(coords: np.ndarray, fits: bool) -> float:
    forward = _forward(coords, fits)
    start = time.perf_counter()
    forward().block_until_ready()
    return time.perf_counter() - start


def eager(samples: list[Arrays]) -> None:
    model = unet(WIDTHS, nnx.Rngs(0))
    model.eval()
    for start in range(0, len(samples), 25):
        with sj.bucketed(), compilations() as names:
            for sample in samples[start : start + 25]:
                jax.block_until_ready(model(sj.sparse_tensor(sample["features"], sample["coords"])))
        gc.collect()
        megabytes = resident_memory() >> 20
        print(f"eager, scans {start + 1} to {start + 25}: {len(names)} compilations, {megabytes} MiB resident")


def main() -> None:
    parts = ["eager", "overhead", "transformer", "pack", "buckets", "shuffled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=Path, help="a folder of .laz tiles and a labelled .bin; else a simulated scene")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    clouds = [cloud for name, cloud in load_clouds(args.scans).items() if "shuffled" not in name]
    rng = np.random.default_rng(args.seed)
    samples = crops(clouds, np.exp(rng.uniform(np.log(LEAST), np.log(MOST), 200)).astype(int), rng)
    if "eager" in args.only:
        eager(crops(clouds[-1:], rng.integers(18_000, 22_000, 100), rng))
    if "overhead" in args.only:
        overhead(crops(clouds[-1:], [18_000], rng)[0], rng)
    if "transformer" in args.only:
        transformer(clouds[0])
    if "pack" in args.only:
        epoch("pack", data.pack(samples, capacity=CAPACITY, batch_size=BATCH_SIZE))
    if "buckets" in args.only:
        epoch("one scan a step", (data.collate([sample]) for sample in samples))
    if "shuffled" in args.only:
        epoch("one scan a step, in a random order", (data.collate([samples[i]]) for i in rng.permutation(len(samples))))


if __name__ == "__main__":
    main()
