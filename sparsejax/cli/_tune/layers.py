"""The layers to tune, each with its plan, from their descriptions on the command line."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

import sparsejax as sj
from sparsejax._core.pytree import PyTree, static
from sparsejax.cli._tune.options import LayerSpec
from sparsejax.cli._tune.sites import coarsened, resized, with_axes

_UNET_FEATURES, _UNET_CLASSES, _UNET_WIDTHS = 4, 20, (32, 64, 96, 128)


class Layer(PyTree):
    """A convolution without its weights."""

    plan: sj.Plan
    inputs: int = static()
    outputs: int = static()
    groups: int = static()
    dtype: str = static()


def unet_specs() -> Iterator[LayerSpec]:
    """Each convolution of `models.UNet(4, 20)`. They are written out so that the command needs no Flax."""
    point, pair, widths = (1, 1, 1), (2, 2, 2), _UNET_WIDTHS
    yield LayerSpec(_UNET_FEATURES, widths[0])
    for level, width in enumerate(widths):
        yield from [LayerSpec(width, width, level=level)] * 4
    for level, (width, wider) in enumerate(itertools.pairwise(widths)):
        yield LayerSpec(width, wider, pair, pair, level=level)
        yield LayerSpec(wider, width, pair, pair, "inverse", level=level)
        yield LayerSpec(2 * width, width, level=level)
        yield LayerSpec(2 * width, width, point, level=level)
        yield from [LayerSpec(width, width, level=level)] * 3
    yield LayerSpec(widths[0], _UNET_CLASSES, point)


def described_layers(specs: Sequence[LayerSpec], sites: np.ndarray, dtype: str) -> list[Layer]:
    """Layers of the same geometry share a plan. A grid whose rows nobody gave has some to spare, as in a model."""

    @functools.cache
    def grid_of(ndim: int, level: int, rows: int | None) -> sj.Grid:
        cells = coarsened(with_axes(sites, ndim), level)
        cells = cells if rows is None else resized(cells, rows)
        return sj.make_grid(cells, capacity=sj.bucket(len(cells)) if level and rows is None else len(cells))

    @functools.cache
    def plan_of(spec: LayerSpec) -> sj.Plan:
        if spec.kind == "inverse":
            return plan_of(spec._replace(kind="plain")).inverse()
        grid = grid_of(len(spec.kernel), spec.level, spec.rows)
        if spec.kind == "plain" and set(spec.stride) == {1}:
            return sj.submanifold_plan(grid, spec.kernel)
        build = sj.conv_transpose_plan if spec.kind == "transposed" else sj.conv_plan
        with sj.bucketed():
            return build(grid, spec.kernel, stride=spec.stride, padding=[(size - 1) // 2 for size in spec.kernel])

    plans = (plan_of(spec._replace(inputs=1, outputs=1, groups=1, dtype=None)) for spec in specs)
    return [
        Layer(plan, spec.inputs, spec.outputs, spec.groups, spec.dtype or dtype)
        for spec, plan in zip(specs, plans, strict=True)
    ]
