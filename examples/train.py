"""Trains a U-Net on scans of uneven size, with no capacity to choose but the batch's. Run it again, and it resumes."""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import sparsejax as sj
from sparsejax import data, lidar, nn

CAPACITY, BATCH_SIZE, WIDTHS = 8192, 16, (16, 32, 48)
CLASSES = (2, 5, 6)  # the LAS codes of ground, vegetation and buildings
Arrays = dict[str, np.ndarray]


def unit(conv: nn.SparseModule, width: int, rngs: nnx.Rngs) -> nn.Sequential:
    return nn.Sequential(conv, nn.BatchNorm(width, momentum=0.9, rngs=rngs), nnx.relu)


class Level(nn.SparseModule):
    """One level of a U-Net, and all those below it."""

    def __init__(self, widths: Sequence[int], rngs: nnx.Rngs) -> None:
        (width, lower), key = widths[:2], len(widths)
        self.below = nn.Sequential(
            unit(nn.SparseConv3d(width, lower, 3, stride=2, padding=1, indice_key=key, rngs=rngs), lower, rngs),
            Level(widths[1:], rngs) if widths[2:] else unit(nn.SubMConv3d(lower, lower, rngs=rngs), lower, rngs),
            unit(nn.SparseInverseConv3d(lower, width, 3, indice_key=key, rngs=rngs), width, rngs),
        )
        self.merge = unit(nn.SubMConv3d(2 * width, width, rngs=rngs), width, rngs)

    def __call__(self, x: sj.SparseTensor) -> sj.SparseTensor:
        return self.merge(sj.concat([x, self.below(x)]))


def unet(widths: Sequence[int], rngs: nnx.Rngs) -> nn.Sequential:
    stem = unit(nn.SubMConv3d(1, widths[0], rngs=rngs), widths[0], rngs)
    return nn.Sequential(stem, Level(widths, rngs), nnx.Linear(widths[0], len(CLASSES), rngs=rngs))


def scans() -> Iterator[Arrays]:
    """Stands in for a data set. Each scan follows from its number, so a resumed run sees the same ones."""
    for number in itertools.count():
        rng = np.random.default_rng(number)
        points, labels = lidar.simulate_scene(number, rng.uniform(10, 30), 4)
        coords, kept, _ = data.grid_sample(points, 0.5, rng=rng)
        yield {
            "coords": coords,
            "features": np.ones((len(kept), 1), np.float32),
            "labels": np.searchsorted(CLASSES, labels[kept]),
        }


def train_step(model: nn.Sequential, optimizer: nnx.Optimizer, batch: Arrays) -> tuple[jax.Array, sj.SparseTensor]:
    x = sj.sparse_tensor(batch["features"], batch["coords"], batch["batch"], batch_size=BATCH_SIZE, mask=batch["mask"])

    def loss(model: nn.Sequential) -> tuple[jax.Array, sj.SparseTensor]:
        logits = model(x)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.features, batch["labels"])
        return losses.mean(where=logits.grid.mask), logits

    result, gradients = nnx.value_and_grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    return result


def train(folder: Path, steps: int) -> None:
    model = unet(WIDTHS, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    capacities = None
    # Orbax's default storage takes the path for a pattern, and loses a save in a folder with brackets in its name.
    handlers: Any = {"state": ocp.StandardCheckpointHandler(use_ocdbt=False), "capacities": ocp.JsonCheckpointHandler()}
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(folder.resolve(), options=options, item_handlers=handlers) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            wanted: Any = {
                "state": ocp.args.StandardRestore(nnx.state((model, optimizer))),
                "capacities": ocp.args.JsonRestore(),
            }
            saved = checkpoints.restore(done, args=ocp.args.Composite(**wanted))
            nnx.update((model, optimizer), saved["state"])
            capacities = saved["capacities"]

        step = nn.auto_jit(train_step, capacities=capacities)
        batches = data.pack(scans(), capacity=CAPACITY, batch_size=BATCH_SIZE)
        for number, batch in itertools.islice(enumerate(batches, 1), done, steps):
            loss, logits = step(model, optimizer, batch)
            right = (logits.features.argmax(1) == batch["labels"]).mean(where=batch["mask"])
            print(f"step {number}: loss {loss:.7f}, accuracy {right:.2f}")
            if number % 20 == 0 or number == steps:
                state = ocp.args.StandardSave(nnx.state((model, optimizer)))
                checkpoints.save(
                    number, args=ocp.args.Composite(state=state, capacities=ocp.args.JsonSave(step.capacities))
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60, help="the step to stop at")
    parser.add_argument("--folder", type=Path, default=Path("out/train"), help="where the checkpoint is kept")
    train(**vars(parser.parse_args()))
