"""Completes spheres from the part that one view sees: grow, add a skip, prune. Trains in one jitted step."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import sparsejax as sj
from sparsejax import nn

SIZE, SAMPLES, WIDTH = 16, 4, 16
Guess = tuple[sj.SparseTensor, jax.Array]  # one logit for each site, and whether the shape is there


class Batch(NamedTuple):
    """Two boolean `[SAMPLES, SIZE, SIZE, SIZE]`."""

    seen: np.ndarray
    whole: np.ndarray


def random_batch(rng: np.random.Generator) -> Batch:
    offsets = np.indices((SIZE,) * 3)[None] - rng.uniform(6.5, 8.5, (SAMPLES, 3, 1, 1, 1))
    whole = abs(np.linalg.norm(offsets, axis=1) - rng.uniform(4, 6, (SAMPLES, 1, 1, 1))) < 0.8
    return Batch(whole & ((offsets * rng.normal(size=(SAMPLES, 3, 1, 1, 1))).sum(1) > 0), whole)


class Completer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        def unit(kind: Any, size: int = 3, inputs: int = WIDTH, **geometry: int) -> nn.Sequential:
            return nn.Sequential(
                kind(inputs, WIDTH, size, **geometry, rngs=rngs), nn.BatchNorm(WIDTH, momentum=0.9, rngs=rngs), nnx.relu
            )

        # What survives pruning changes as the model learns, so each level has room for all its cells.
        rows = [SAMPLES * (SIZE // factor) ** 3 for factor in (4, 2, 1)]
        self.stem = unit(nn.SubMConv3d, inputs=1)
        self.downs = nnx.List(unit(nn.SparseConv3d, 2, stride=2) for _ in range(2))
        self.spread = unit(nn.SparseConvTranspose3d, 5, padding=2, capacity=rows[0])  # reaches the unseen side
        self.ups = nnx.List(unit(nn.SparseConvTranspose3d, 4, stride=2, padding=1, capacity=n) for n in rows[1:])
        self.joins = nnx.List(nn.UnionAdd(capacity=n) for n in rows[1:])
        self.heads = nnx.List(nn.SubMConv3d(WIDTH, 1, rngs=rngs) for _ in range(2))

    def __call__(self, seen: Any, whole: Any = None) -> tuple[sj.SparseTensor, list[Guess]]:
        """The completed shape. In training, the sites of `whole` survive pruning too, so that every level learns."""
        x, skips, guesses = self.stem(sj.from_dense(jnp.float32(seen)[..., None], capacity=2048)), [], []
        for down in self.downs:
            skips.append(x)
            x = down(x)
        x = self.spread(x)
        for factor, up, join, head in zip((2, 1), self.ups, self.joins, self.heads, strict=True):
            x = join(up(x), skips.pop())
            logits = head(x)
            keep = logits.features[:, 0] > 0
            if whole is not None:
                coarse = whole.reshape(SAMPLES, *(SIZE // factor, factor) * 3).any((2, 4, 6))
                guesses.append((logits, truth := jnp.asarray(coarse)[x.grid.batch, *x.grid.coords.T]))
                keep |= truth
            x = sj.prune(x, keep)
        return x, guesses


@nnx.jit
def train_step(model: Completer, optimizer: nnx.Optimizer, batch: Batch) -> sj.Grid:
    def loss(model: Completer) -> tuple[jax.Array, sj.Grid]:
        shape, guesses = model(*batch)
        errors = [
            optax.sigmoid_binary_cross_entropy(x.features[:, 0], truth).mean(where=x.grid.mask) for x, truth in guesses
        ]
        return jnp.stack(errors).sum(), shape.grid

    before = nnx.state(nnx.clone((model, optimizer)))
    gradients, grid = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    after = nnx.state((model, optimizer))  # a faulty step changes nothing
    nnx.update((model, optimizer), jax.tree.map(lambda new, old: jnp.where(grid.ok, new, old), after, before))
    return grid


def draw(panels: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="tight")
    for axes, (title, cells) in zip(
        figure.subplots(1, 3, subplot_kw={"projection": "3d"}), panels.items(), strict=True
    ):
        axes.voxels(cells, edgecolor="white", linewidth=0.2)
        axes.set(title=title, xticks=[], yticks=[], zticks=[], aspect="equal")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--picture", type=Path, default=Path("out/completion.png"))
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be positive")
    rng, model = np.random.default_rng(0), Completer(nnx.Rngs(0))
    optimizer = nnx.Optimizer(
        model, optax.flatten(optax.adam(optax.cosine_decay_schedule(0.01, args.steps))), wrt=nnx.Param
    )
    for _ in range(args.steps):
        sj.check(train_step(model, optimizer, random_batch(rng)))

    model.eval()
    seen, whole = random_batch(rng)
    shape, _ = nnx.jit(Completer.__call__)(model, seen)
    sj.check(shape)
    completed = np.asarray(shape.with_features(shape.grid.mask[:, None]).to_dense())[..., 0]
    for name, cells in [("seen", seen), ("completed", completed)]:
        print(f"IoU of the {name} shapes with the whole ones: {(cells & whole).sum() / (cells | whole).sum():.2f}")
    draw({"seen": seen[0], "completed": completed[0], "whole": whole[0]}, args.picture)
    print(f"The picture is {args.picture}")


if __name__ == "__main__":
    main()
