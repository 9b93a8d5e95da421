"""Times one side's cases on a GPU, for `benchmarks.gpu`, and prints a line of JSON for each as soon as it is done."""

import argparse
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import sparsejax as sj
from benchmarks.clouds import load_clouds
from benchmarks.workloads import build_plan, gradients, layer, normal, pair_count, verify
from sparsejax import models, nn
from sparsejax._core.timing import Chain, seconds_each

Case = tuple[str, Callable[[], float]]  # its name, and what measures it in seconds
PEERS = ("spconv", "spconv_triton")


def seconds_a_link(link: Callable[..., tuple[jax.Array, Any]], x: jax.Array, *fixed: Any) -> float:
    """What one more `link(x, *fixed)` adds to a jitted chain, which leaves out Python and the plan's schedule."""

    def links(length: int, x: jax.Array, *fixed: Any) -> Any:
        others = []
        for _ in range(length):
            x, other = link(x, *fixed)
            others.append(other)
        return x, others

    return Chain(links, x, *fixed).seconds_a_link()


class Ours:
    def __init__(self, backend: str, coords: np.ndarray, dtype: str) -> None:
        self.backend, self.coords, self.dtype = backend, coords, jnp.dtype(dtype)

    def step(self, widths: tuple[int, ...]) -> float:
        features, model = normal(len(self.coords), 4), _unet(widths, self.dtype)
        # One program counts the sites of all levels. Fitting on the GPU would compile many more.
        with jax.default_device(jax.devices("cpu")[0]), sj.default_backend(None):
            nn.fit_capacities(model, [sj.sparse_tensor(np.asarray(features), self.coords)])
        graph, *state = nnx.split(model, nnx.Param, ...)
        run = functools.partial(_descend, graph, *jax.device_put((*state, features, self.coords)))
        with sj.default_backend(self.backend):
            if not all(np.isfinite(each).all() for each in jax.device_get(jax.tree.leaves(run()))):
                raise ValueError("the step gave parameters that are not finite")
            return seconds_each(run)

    def forward(self, width: int) -> float:
        return seconds_a_link(lambda *arguments: (sj.conv(*arguments, backend=self.backend), None), *self._layer(width))

    def backward(self, width: int) -> float:
        x, kernel, plan = self._layer(width)
        cotangent = normal(*x.shape, dtype=self.dtype)  # with `x` itself, the centre tap would dwarf the others
        verify(*(gradients(x, kernel, cotangent, plan, backend) for backend in (self.backend, "xla")))
        return seconds_a_link(lambda x, kernel, plan: gradients(x, kernel, x, plan, self.backend), x, kernel, plan)

    def plan(self) -> float:
        x, kernel, _ = self._layer(16)
        with sj.default_backend(self.backend):
            run = jax.jit(lambda coords, x, kernel: sj.conv(x, kernel, build_plan(coords)))
            return seconds_each(functools.partial(run, jnp.asarray(self.coords), x, kernel))

    def dense(self, width: int) -> float:
        """A product with as many multiply-adds as the layer has useful ones."""
        rows, square = (normal(each, width, dtype=self.dtype) for each in (pair_count(self._plan), width))
        return seconds_a_link(lambda rows, square: (rows @ square, None), rows, square / width**0.5)

    @functools.cached_property
    def _plan(self) -> sj.Plan:
        return build_plan(self.coords)

    def _layer(self, width: int) -> tuple[jax.Array, jax.Array, sj.Plan]:
        """Checked against the reference, and scaled so that a chain stays finite."""
        x, kernel, plan = layer(self._plan, width, width, dtype=self.dtype, backend=self.backend).args
        return x, kernel / (10 * width) ** 0.5, plan


class Theirs:
    def __init__(self, package: str, coords: np.ndarray, dtype: str) -> None:
        import torch

        from benchmarks.spconv_peer import Peer

        # spconv has float16 kernels but no bfloat16 ones.
        self.peer, self.coords = (
            Peer(package, "cuda", dtype.removeprefix("b") if package == "spconv" else dtype),
            coords,
        )
        self._seconds = functools.partial(seconds_each, wait=lambda _: torch.cuda.synchronize())

    def step(self, widths: tuple[int, ...]) -> float:
        features = np.array(normal(len(self.coords), 4))
        return self._seconds(self.peer.unet(_unet(widths, np.float32), self.coords, features, train=True))

    def forward(self, width: int) -> float:
        return self._seconds(self.peer.layer(self.coords, width))

    def backward(self, width: int) -> float:
        return self._seconds(self.peer.layer(self.coords, width, backward=True))

    def plan(self) -> float:
        return self._seconds(self.peer.plan(self.coords))


def _unet(widths: tuple[int, ...], dtype: Any) -> Any:
    return models.UNet(4, 20, widths=widths, blocks=1 if len(widths) == 1 else 2, dtype=dtype, rngs=nnx.Rngs(0))


@jax.jit(static_argnums=0)
def _descend(graph: Any, params: Any, rest: Any, features: jax.Array, coords: jax.Array) -> Any:
    def loss(params: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, params, rest, copy=True)
        logits = model(sj.sparse_tensor(features, coords)).features
        return jnp.square(logits.astype(jnp.float32)).mean(), nnx.state(model, nnx.BatchStat)

    slopes, statistics = jax.grad(loss, has_aux=True)(params)
    return jax.tree.map(lambda value, slope: value - 1e-3 * slope, params, slopes), statistics


def cases(side: str, part: str, coords: np.ndarray, dtype: str, toy: bool) -> Iterator[Case]:
    ours = Ours("xla" if side == "dense product" else side, coords, dtype)
    runner, widths = Theirs(side, coords, dtype) if side in PEERS else ours, [16] if toy else [128, 32]
    if side == "dense product":
        yield from ((f"forward, {width} channels", functools.partial(ours.dense, width)) for width in widths)
    elif part == "step":
        yield "U-Net step", functools.partial(runner.step, (16,) if toy else (32, 64, 96, 128))
    else:
        for width in widths:
            yield f"forward, {width} channels", functools.partial(runner.forward, width)
            yield f"both gradients, {width} channels", functools.partial(runner.backward, width)
        yield "plan and forward, 16 channels", runner.plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", help="a backend, a peer's package, or 'dense product'")
    parser.add_argument("part", choices=["step", "layers"])
    parser.add_argument("--scans", type=Path)
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    clouds = {
        name: each for name, each in load_clouds(args.scans, 3 if args.toy else 70).items() if "shuffled" not in name
    }
    groups = list(itertools.product(["bfloat16", "float32"], clouds))
    for dtype, cloud in groups[:1] if args.toy else groups:
        for case, measure in cases(args.side, args.part, clouds[cloud], dtype, args.toy):
            try:
                outcome: dict[str, object] = {"seconds": measure()}
            except (Exception, SystemExit) as error:  # a peer may lack a case
                outcome = {"error": " ".join(str(error).split())[:200] or repr(error)}
            print(json.dumps({"case": f"{cloud}, {dtype}: {case}", **outcome}), flush=True)


if __name__ == "__main__":
    main()
