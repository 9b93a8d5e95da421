"""The model from which training starts: a new one, or a saved one that is given the new data's classes."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from flax import nnx

from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment.classes import Merger, Rules, classes_in
from sparsejax.cli._segment.clouds import Cloud
from sparsejax.cli._segment.density import density_of
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.features import BANDS
from sparsejax.cli._segment.inputs import Input
from sparsejax.cli._segment.network import Segmenter
from sparsejax.cli._segment.options import Options
from sparsejax.cli._segment.saving import Trained
from sparsejax.cli._segment.state import fill
from sparsejax.lidar._scan import METRE

_VOXEL_SIZE = 0.5
_WIDTHS, _DEMO_WIDTHS = (24, 32, 48, 64), (16, 32)
_INPUT_KERNELS = ("model.unet.stem.conv.kernel", "model.head.point.kernel")


def new_model(training: Sequence[Input], rules: Rules, options: Options) -> Segmenter:
    voxel_size = options.voxel_size or _VOXEL_SIZE
    widths = _WIDTHS if options.train else _DEMO_WIDTHS
    design = Design(_classes(training), voxel_size, widths, tuple(sorted(rules.merged.items())))
    return Segmenter(_fitting(design, training), nnx.Rngs(options.seed))


def continued_model(saved: Trained, merger: Merger, training: Sequence[Input], rules: Rules) -> Segmenter:
    """It keeps the saved model's classes, as `merger` joins them, unless they are now ignored."""
    arrays, voxel_size = dict(saved.arrays), saved.voxel_size((training[0].scan.unit or METRE).horizontal)
    classes = _classes(training, known=set(merger.classes) - (rules.ignored or set()))
    kernel, bias = (
        arrays[f"model.head.logits.{name}"] @ (merger.matrix / merger.matrix.sum(0)) for name in ("kernel", "bias")
    )
    # A new class starts as unlikely as the rarest old one.
    kernel, bias = np.column_stack([kernel, np.zeros(len(kernel))]), np.append(bias, bias.min())
    columns = [merger.classes.index(code) if code in merger.classes else -1 for code in classes]
    arrays |= {"model.head.logits.kernel": kernel[:, columns], "model.head.logits.bias": bias[columns]}
    merged = tuple(sorted(rules.merged.items()))
    design = dataclasses.replace(saved.design, classes=classes, voxel_size=voxel_size, merged=merged)
    design = _fitting(design, training)
    # New inputs come last and start with zero weights, so the model computes what it did.
    for name in _INPUT_KERNELS:
        more = [(0, 0)] * arrays[name].ndim
        more[-2] = (0, design.point_features - saved.design.point_features)
        arrays[name] = np.pad(arrays[name], more)
    model = nnx.eval_shape(lambda: Segmenter(design, nnx.Rngs(0)))
    fill(model, "model", arrays)
    return model


def resumed_model(fresh: Segmenter, started: Design) -> Segmenter:
    """For a checkpoint to fill. What no option chooses is as the run began it, whichever release that was."""
    design = dataclasses.replace(
        fresh.design, widths=started.widths, inputs=started.inputs, densities=started.densities
    )
    return Segmenter(design, nnx.Rngs(0))


def _fitting(design: Design, training: Sequence[Input]) -> Design:
    """With every input that the files offer, and their densities."""
    bands = [name for name in BANDS if any(getattr(scan, name) is not None for scan, _ in training)]
    densities = [density_of(Cloud(scan, roles.seen, design), design.voxel_size) for scan, roles in training]
    densities += design.densities
    inputs = tuple(dict.fromkeys([*design.inputs, "terrain", *bands]))
    return dataclasses.replace(design, inputs=inputs, densities=(min(densities), max(densities)))


def _classes(training: Sequence[Input], known: set[int] | None = None) -> tuple[int, ...]:
    learned = classes_in([roles.targets for _, roles in training]) | (known or set())
    if len(learned) < 2:
        cause = f"the only class to learn is {min(learned)}, and at least two are needed"
        if option := next(filter(None, (roles.counting_all for _, roles in training)), None):
            cause += f"; the unlabelled points are learned too if you give {option}"
        raise Refusal(training[0].scan.path if len(training) == 1 else "--train", cause)
    return tuple(sorted(learned))
