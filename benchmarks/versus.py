"""Times this checkout's native kernels, plans and whole networks beside those of another, built in place."""

import argparse
import functools
import math
import multiprocessing
import re
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from benchmarks.clouds import load_clouds
from benchmarks.measure import take_turns

ROUNDS = 5


def cases(coords: np.ndarray) -> dict[str, Callable[[], object]]:
    """Compiled calls that use the public API alone, so that they run on any release."""
    import jax

    import sparsejax as sj
    from benchmarks.attention import scannet_model
    from benchmarks.networks import INPUTS, NETWORKS, Step, fitted
    from sparsejax import nn

    rng, grid = np.random.default_rng(0), sj.make_grid(coords)
    same, down = sj.submanifold_plan(grid, 3), sj.conv_plan(grid, 3, stride=2, padding=1)
    pool = sj.conv_plan(grid, 2, stride=2)

    def normal(*shape: int) -> jax.Array:
        return jax.device_put(rng.standard_normal(shape, np.float32))

    def jitted(function: Callable[..., object], *arguments: object) -> Callable[[], object]:
        return functools.partial(jax.jit(function), *arguments)

    def gradients(features: jax.Array, kernel: jax.Array, plan: sj.Plan) -> object:
        return jax.grad(lambda x, k: (sj.conv(x, k, plan) ** 2).sum(), (0, 1))(features, kernel)

    def integer_layer(codes: jax.Array, kernel: jax.Array, plan: sj.Plan) -> object:
        return sj.quant.conv_bias_activation(codes, kernel, None, plan, in_scale=1, kernel_scale=1, out_scale=99)

    x, kernel, rows = normal(len(coords), 64), normal(3, 3, 3, 64, 64), down.out_grid.capacity
    points = jax.device_put(coords[:30_000].astype(np.float32))
    listed = sj.point_plan(points, points, 1, 3)
    return {
        "grid": jitted(sj.make_grid, jax.device_put(coords)),
        "submanifold plan": jitted(lambda grid: sj.submanifold_plan(grid, 3), grid),
        "strided plan": jitted(lambda grid: sj.conv_plan(grid, 3, stride=2, padding=1, capacity=rows), grid),
        "pool's plan": jitted(lambda grid: sj.conv_plan(grid, 2, stride=2), grid),
        "transposed plan": jitted(lambda grid: sj.conv_transpose_plan(grid, 2, stride=2, capacity=8 * len(x)), grid),
        "point plan": jitted(lambda points: sj.point_plan(points, points, 1, 3, capacity=listed.capacity), points),
        "layer, 16 channels": jitted(sj.conv, x[:, :16], kernel[..., :16, :16], same),
        "layer, 64 channels": jitted(sj.conv, x, kernel, same),
        "strided layer": jitted(sj.conv, x, kernel, down),
        "gradients": jitted(gradients, x, kernel, same),
        "int8 layer": jitted(integer_layer, x.astype(np.int8), kernel.astype(np.int8), same),
        "max pool and gradient": jitted(jax.grad(lambda x, plan: (sj.max_pool(x, plan) ** 2).sum()), x, pool),
        "list layer": jitted(sj.neighbor_conv, x[: len(points)], kernel, listed),
        **{f"training step of {network}": Step(fitted(network, coords), coords) for network in NETWORKS},
        "PointTransformerV3, forward under auto_jit": functools.partial(
            nn.auto_jit(lambda model, features, coords: model(sj.sparse_tensor(features, coords))),
            scannet_model(),
            x[:, :INPUTS],
            jax.device_put(coords),
        ),
    }


def serve(checkout: Path, coords: np.ndarray, connection: Connection) -> None:
    """Sends the cases' names, and then the time of each case that is asked for."""
    sys.path.insert(0, str(checkout))
    import sparsejax as sj

    assert Path(sj.__file__).is_relative_to(checkout) and "native" in sj.available_backends()
    calls = cases(coords)
    connection.send(list(calls))
    while name := connection.recv():
        connection.send(take_turns(calls[name], rounds=1)[0])


def compare(checkouts: list[Path], coords: np.ndarray, only: str) -> dict[str, list[float]]:
    """Each case's least time in each checkout. They take turns, each in a process of its own."""
    context, connections = multiprocessing.get_context("spawn"), []
    for checkout in checkouts:
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(checkout.resolve(), coords, theirs), daemon=True).start()
        theirs.close()
        connections.append(ours)

    def timed(connection: Connection, name: str) -> float:
        connection.send(name)
        return connection.recv()

    names, *_ = [connection.recv() for connection in connections]
    rounds = {
        name: [[timed(each, name) for each in connections] for _ in range(ROUNDS)]
        for name in names
        if re.search(only, name)
    }
    for connection in connections:
        connection.send(None)
    return {name: np.min(times, 0).tolist() for name, times in rounds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--scans", type=Path, help="a folder of .laz tiles and a labelled .bin; else a simulated scene")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    args = parser.parse_args()
    for cloud, coords in load_clouds(args.scans).items():
        if cloud.endswith("shuffled"):
            continue
        print(f"\n| {cloud} | this, ms | other, ms | time over the other's |\n|---|---|---|---|")
        times = compare([Path(__file__).parents[1], args.other], coords, args.only)
        for name, (ours, theirs) in times.items():
            print(f"| {name} | {1e3 * ours:.2f} | {1e3 * theirs:.2f} | {ours / theirs:.2f} |")
        mean = math.prod(ours / theirs for ours, theirs in times.values()) ** (1 / len(times))
        print(f"| geometric mean | | | {mean:.2f} |", flush=True)


if __name__ == "__main__":
    main()
