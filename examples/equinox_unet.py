"""Trains a small U-Net that is written in Equinox, under `sj.auto_jit`. It needs no Flax, and sets no capacity."""

import argparse
import itertools
from collections.abc import Iterator, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import sparsejax as sj
from sparsejax import data, lidar

CAPACITY, BATCH_SIZE, WIDTHS = 8192, 8, (16, 32, 32)
CLASSES = (2, 5, 6)  # ground, vegetation and buildings
OPTIMIZER = optax.adam(0.01)
Arrays = dict[str, np.ndarray]


class Unit(eqx.Module):
    """A 3×3×3 convolution, a norm and a ReLU. The plan that it is given decides which kind of convolution."""

    kernel: jax.Array
    scale: jax.Array
    bias: jax.Array

    def __init__(self, inputs: int, outputs: int, key: jax.Array) -> None:
        self.kernel = jax.nn.initializers.he_normal()(key, (3, 3, 3, inputs, outputs))
        self.scale, self.bias = jnp.ones(outputs), jnp.zeros(outputs)

    def __call__(self, x: sj.SparseTensor, plan: sj.Plan) -> sj.SparseTensor:
        y = sj.SparseTensor(sj.conv(x.features, self.kernel, plan), plan.out_grid)
        return sj.group_norm(y, 4, scale=self.scale, bias=self.bias, activation="relu")


class Level(eqx.Module):
    """One level of the U-Net, and all those below it."""

    down: Unit
    below: "Level | None"
    up: Unit
    merge: Unit

    def __init__(self, widths: Sequence[int], key: jax.Array) -> None:
        (width, lower), keys = widths[:2], jax.random.split(key, 4)
        self.down, self.up = Unit(width, lower, keys[0]), Unit(lower, width, keys[1])
        self.below = Level(widths[1:], keys[2]) if widths[2:] else None
        self.merge = Unit(2 * width, width, keys[3])

    def __call__(self, x: sj.SparseTensor) -> sj.SparseTensor:
        plan = sj.conv_plan(x.grid, 3, stride=2, padding=1)  # its capacity is left to auto_jit
        coarse = self.down(x, plan)
        fine = self.up(self.below(coarse) if self.below else coarse, plan.inverse())
        return self.merge(sj.concat([x, fine]), sj.submanifold_plan(x.grid, 3))


class UNet(eqx.Module):
    stem: Unit
    levels: Level
    head: eqx.nn.Linear

    def __init__(self, widths: Sequence[int], key: jax.Array) -> None:
        keys = jax.random.split(key, 3)
        self.stem, self.levels = Unit(1, widths[0], keys[0]), Level(widths, keys[1])
        self.head = eqx.nn.Linear(widths[0], len(CLASSES), key=keys[2])

    def __call__(self, batch: Arrays) -> jax.Array:
        """The logits `[CAPACITY, classes]`, on the batch's rows."""
        ones = jnp.ones((len(batch["mask"]), 1))
        x = sj.sparse_tensor(ones, batch["coords"], batch["batch"], batch_size=BATCH_SIZE, mask=batch["mask"])
        return self.levels(self.stem(x, sj.submanifold_plan(x.grid, 3))).map(jax.vmap(self.head)).features


def batches() -> Iterator[Arrays]:
    def scan(number: int) -> Arrays:
        points, codes = lidar.simulate_scene(number, np.random.default_rng(number).uniform(10, 30), 4)
        coords, kept, _ = data.grid_sample(points, 0.5)
        return {"coords": coords, "labels": np.searchsorted(CLASSES, codes[kept])}

    return data.pack(map(scan, itertools.count()), capacity=CAPACITY, batch_size=BATCH_SIZE)


@sj.auto_jit
def train_step(model: UNet, state: optax.OptState, batch: Arrays) -> tuple[UNet, optax.OptState, jax.Array]:
    def mean_loss(model: UNet) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch), batch["labels"])
        return losses.mean(where=batch["mask"])

    loss, gradients = jax.value_and_grad(mean_loss)(model)
    updates, state = OPTIMIZER.update(gradients, state)
    return eqx.apply_updates(model, updates), state, loss


@sj.auto_jit
def accuracy(model: UNet, batch: Arrays) -> jax.Array:
    return (model(batch).argmax(1) == batch["labels"]).mean(where=batch["mask"])


def main(steps: int) -> None:
    model, stream = UNet(WIDTHS, jax.random.key(0)), batches()
    state = OPTIMIZER.init(model)
    for number in range(1, steps + 1):
        model, state, loss = train_step(model, state, next(stream))
        if number % 20 == 0:
            print(f"step {number}: loss {loss:.3f}")
    print(f"accuracy on new scans: {accuracy(model, next(stream)):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    main(parser.parse_args().steps)
