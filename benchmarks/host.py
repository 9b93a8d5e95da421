"""How the functions that work on the host grow, from a usual input to one ten times as large."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import sparsejax as sj
from benchmarks.measure import in_fresh_process, peak_memory, take_turns
from benchmarks.workloads import Figures
from sparsejax import data, interop, nn, quant

Call = Callable[[], object]
ROWS, SAMPLES = 50_000, 500


def _points(times: int) -> np.ndarray:
    """Survey coordinates in float64, as dense at every size."""
    return 6e6 + np.random.default_rng(0).random((times * ROWS, 3)) * [100 * times, 100, 5]


def _tensor(times: int) -> sj.SparseTensor:
    return sj.voxelize(_points(times), np.ones((times * ROWS, 8), "f"), 0.5)[0]


def _samples(times: int) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(np.ones((100, 8), "f"), np.arange(300).reshape(100, 3))] * (times * SAMPLES)


def _dicts(times: int) -> list[dict[str, np.ndarray]]:
    return [{"features": features, "coords": coords} for features, coords in _samples(times)]


def _model(width: int = 8) -> nnx.Module:
    rngs = nnx.Rngs(0)
    return nn.Sequential(nn.SparseConv3d(8, width, 3, stride=2, rngs=rngs), nn.BatchNorm(width, rngs=rngs))


def _load(times: int) -> Call:
    layer, state = nn.SubMConv3d(64, 256 * times, use_bias=False, rngs=nnx.Rngs(0)), {}
    state["weight"] = np.ones((256 * times, 3, 3, 3, 64))
    return lambda: nnx.state(interop.load_state_dict(layer, state, source="spconv"))


def _lists(times: int) -> Call:
    index = np.random.default_rng(0).integers(0, times * ROWS, 10 * times * ROWS)
    lists = index, index % 27, np.arange(0, len(index) + 1, 10)
    return functools.partial(sj.neighbor_plan, *lists, num_inputs=times * ROWS, kernel_volume=27)


def _prune(times: int) -> Call:
    x = _tensor(times)
    score = np.random.default_rng(0).random(x.grid.capacity)
    return functools.partial(sj.prune, x, x.grid.mask, score=score, capacity=x.grid.capacity // 2)


CALLS: dict[str, Callable[[int], Call]] = {
    "make_grid": lambda times: functools.partial(sj.make_grid, np.asarray(_tensor(times).grid.coords, np.int64)),
    "voxelize": lambda times: functools.partial(sj.voxelize, _points(times), _points(times), 0.5),
    "interpolate": lambda times: functools.partial(sj.interpolate, _tensor(times), _points(times), 0.5),
    "point_plan": lambda times: functools.partial(sj.point_plan, _points(times), _points(times), 0.5, 3),
    "neighbor_plan": _lists,
    "prune": _prune,
    "from_dense": lambda times: functools.partial(sj.from_dense, np.ones((times, 50, 50, 20, 8))),
    "collate": lambda times: functools.partial(sj.collate, _samples(times)),
    "data.collate": lambda times: functools.partial(data.collate, _dicts(times)),
    "data.pack": lambda times: lambda: list(data.pack(_dicts(times), capacity=1000, batch_size=16)),
    "data.grid_sample": lambda times: functools.partial(data.grid_sample, _points(times), 0.5),
    "uncollate": lambda times: functools.partial(sj.uncollate, sj.collate(_samples(times))),
    "check": lambda times: functools.partial(sj.check, [sj.make_grid([[0]])] * (times * SAMPLES)),
    "fit_capacities": lambda times: functools.partial(_discarding, nn.fit_capacities, _model(), [_tensor(times)]),
    "quantize": lambda times: functools.partial(_discarding, quant.quantize, _model(), [_tensor(times)]),
    "load_state_dict": _load,
}


def _discarding(function: Callable[..., object], *arguments: object) -> None:
    jax.block_until_ready(function(*arguments))


def _peaks() -> dict[str, list[int]]:
    return {name: [peak_memory(make(times))[0] for times in (1, 10)] for name, make in CALLS.items()}


def host(scans: Path | None) -> Figures:
    """Its inputs are simulated, so that they can have any size."""
    peaks = in_fresh_process(_peaks)
    for name, make in CALLS.items():
        usual, large = take_turns(make(1), make(10), rounds=3)
        yield "ten times the input, on the host: time", name, large / usual
        if peaks[name][1] > 2**22:  # less is lost among the allocator's own pages
            yield "ten times the input, on the host: peak memory", name, peaks[name][1] / max(peaks[name][0], 1)
