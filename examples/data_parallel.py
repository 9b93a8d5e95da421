"""Trains one model in two processes on this machine, each with a cloud of its own, and compares with one device.

On a cluster, each machine runs `train` after its own `jax.distributed.initialize`.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import sparsejax as sj
from sparsejax import nn

PROCESSES, ROWS, STEPS = 2, 200, 40


def cloud(step: int, device: int) -> tuple[np.ndarray, ...]:
    """Coordinates, mask and labels, padded to `ROWS`. A site's label says whether the next one along x is active."""
    rng = np.random.default_rng([step, device])
    cells = rng.permutation(20 * 20)[:ROWS]
    mask = np.arange(ROWS) < (0 if (step, device) == (1, 1) else rng.integers(ROWS // 2, ROWS))
    return np.column_stack(np.divmod(cells, 20)), mask, np.isin(cells + 20, cells[mask]).astype(np.int32)


def build_model() -> nn.Sequential:
    rngs = nnx.Rngs(0)
    first, norm = nn.SubMConv2d(1, 8, use_bias=False, rngs=rngs), nn.BatchNorm(8, momentum=0.9, rngs=rngs)
    return nn.Sequential(first, norm, nnx.relu, nn.SubMConv2d(8, 2, 1, rngs=rngs))


def gradient_function(model: nn.Sequential, total: Callable[[Any], Any]) -> Callable[..., Any]:
    """`total` sums over the devices. Differentiating through it sums their gradients too."""
    graph = nnx.graphdef(model)

    def loss(params: Any, statistics: Any, coords: Any, mask: Any, labels: Any) -> tuple[jax.Array, Any]:
        model, batch = nnx.merge(graph, params, statistics, copy=True), np.arange(len(mask)) // ROWS
        x = model(sj.sparse_tensor(jnp.ones((len(mask), 1)), coords, batch, batch_size=len(mask) // ROWS, mask=mask))
        errors = optax.softmax_cross_entropy_with_integer_labels(x.features, labels).sum(where=mask)
        # Dividing once, by all the rows, weighs each device by its own.
        return total(errors) / jnp.maximum(total(x.grid.count), 1), nnx.state(model, nnx.BatchStat)

    return jax.value_and_grad(loss, has_aux=True)


def train() -> None:
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    model = nn.convert_sync_batchnorm(build_model(), "data")
    shared = gradient_function(model, lambda value: jax.lax.psum(value, "data"))
    shared = jax.jit(
        jax.shard_map(shared, mesh=mesh, in_specs=(jax.P(), jax.P(), *[jax.P("data")] * 3), out_specs=jax.P())
    )
    alone = jax.jit(gradient_function(build_model(), lambda value: value))
    params, statistics = jax.device_get(nnx.state(model, nnx.Param, nnx.BatchStat))

    def clouds(step: int, devices: Any) -> list[np.ndarray]:
        return [
            np.concatenate(parts)
            for parts in zip(*(cloud(step, jax.devices().index(each)) for each in devices), strict=True)
        ]

    for step in range(STEPS):
        batch = jax.make_array_from_process_local_data(
            jax.NamedSharding(mesh, jax.P("data")), clouds(step, jax.local_devices())
        )
        results = (loss, updated), gradients = jax.device_get(shared(params, statistics, *batch))
        if jax.process_index() == 0 and step in (0, 1, STEPS - 1):
            everything = clouds(step, jax.devices())
            gaps = jax.tree.map(lambda a, b: abs(a - b).max(), results, alone(params, statistics, *everything))
            rows = everything[1].reshape(-1, ROWS).sum(1).tolist()
            gap = np.max(jax.tree.leaves(gaps))
            print(f"step {step}: rows {rows}, loss {loss:.3f}, largest difference from one device {gap:.1e}")
        params, statistics = jax.tree.map(lambda value, slope: value - slope, params, gradients), updated


def launch() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # The processes talk only to each other, and a proxy would make them hang.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, __file__, "--coordinator", address, "--process"]
    workers = [subprocess.Popen([*command, str(process)], env=environment) for process in range(PROCESSES)]
    try:
        # One that fails would leave the other waiting.
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    if any(codes):
        sys.exit("error: a process failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", help=argparse.SUPPRESS)
    parser.add_argument("--process", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.coordinator is None:
        return launch()
    jax.distributed.initialize(
        args.coordinator,
        PROCESSES,
        args.process,
        coordinator_bind_address=args.coordinator,
        cluster_detection_method="deactivate",
    )
    train()
    jax.distributed.shutdown()


if __name__ == "__main__":
    main()
