"""What a norm's `Recipe` saves: whole networks with it, over the same networks with each of its two uses turned off."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from flax import nnx

import sparsejax as sj
from benchmarks.clouds import load_clouds
from benchmarks.measure import take_turns
from benchmarks.networks import NETWORKS, Step, fitted

# The modules in which a tensor's recipe is read, for each use.
FUSING, REWRITING = "sparsejax._values.tensor", "sparsejax.nn._conv"
RIVALS = {"no fusing": [FUSING], "no rewriting": [REWRITING], "no recipe": [FUSING, REWRITING]}

Program = tuple[jax.stages.Lowered, tuple[object, ...]]  # with its arguments


@contextlib.contextmanager
def without_recipes(modules: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(mock.patch(f"{module}.recipe_of", lambda x: None))
        yield


def training_step(network: str, coords: np.ndarray) -> Program:
    step = Step(fitted(network, coords), coords)
    arguments = step.state, *step.batch
    return step.jitted.lower(*arguments), arguments


def forward_pass(network: str, coords: np.ndarray) -> Program:
    model = fitted(network, coords)
    model.eval()
    graph, state = nnx.split(model)

    def forward(state: nnx.State, features: jax.Array, coords: jax.Array) -> jax.Array:
        return nnx.merge(graph, state)(sj.sparse_tensor(features, coords)).features

    arguments = state, *Step(model, coords).batch[:2]
    return jax.jit(forward).lower(*arguments), arguments


def memory(compiled: jax.stages.Compiled) -> np.ndarray:
    """The bytes of scratch memory, and of that with the arguments and the results."""
    sizes = compiled.memory_analysis()
    assert sizes is not None
    return sizes.temp_size_in_bytes + np.array([0, sizes.argument_size_in_bytes + sizes.output_size_in_bytes])


def comparisons(build: Callable[[], Program], rounds: int) -> Iterator[str]:
    """A table's row for each rival."""
    ours, arguments = build()
    texts, programs = {}, {ours.as_text(): ours}
    for rival, modules in RIVALS.items():
        with without_recipes(modules):
            lowered, _ = build()
        texts[rival] = lowered.as_text()
        programs.setdefault(texts[rival], lowered)
    compiled = [lowered.compile() for lowered in programs.values()]
    sides = [functools.partial(each, *arguments) for each in compiled]
    seconds = take_turns(*sides, rounds=rounds if len(sides) > 1 else 0, patience=np.inf)
    for rival, text in texts.items():
        if index := list(programs).index(text):
            scratch, whole = memory(compiled[0]) / memory(compiled[index])
            yield f"{rival} | {seconds[0] / seconds[index]:.2f} | {scratch:.3f} | {whole:.3f}"
        else:
            yield f"{rival} | the same program | |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=Path, help="a folder with a labelled .bin or .laz tiles; else a simulated one")
    parser.add_argument("--rounds", type=int, default=7, help="how often each program is timed (7)")
    args = parser.parse_args()
    cloud, coords = next(iter(load_clouds(args.scans).items()))
    print(f"{cloud}, {len(coords):,} voxels\n")
    print("| network | call | over a build with | time | scratch memory | all memory |\n" + "|---" * 6 + "|")
    for network in NETWORKS:
        for call, build in (("training step", training_step), ("forward pass", forward_pass)):
            for row in comparisons(functools.partial(build, network, coords), args.rounds):
                print(f"| {network} | {call} | {row} |", flush=True)


if __name__ == "__main__":
    main()
