"""The model from which training starts: a new one, or a saved one that is given the new data's classes."""

from collections.abc import Sequence

import numpy as np
from flax import nnx

from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment.classes import Merger, Rules
from sparsejax.cli._segment.inputs import Input
from sparsejax.cli._segment.network import Design, Segmenter
from sparsejax.cli._segment.options import Options
from sparsejax.cli._segment.saving import Trained
from sparsejax.cli._segment.state import fill
from sparsejax.lidar._scan import METRE, NO_CODE

_VOXEL_SIZE = 0.5
_WIDTHS, _DEMO_WIDTHS = (24, 48, 64, 96), (16, 32)


def new_model(training: Sequence[Input], rules: Rules, options: Options) -> Segmenter:
    voxel_size = options.voxel_size or _VOXEL_SIZE
    widths = _WIDTHS if options.train else _DEMO_WIDTHS
    design = Design(_classes(training, rules), voxel_size, widths, tuple(sorted(rules.merged.items())))
    return Segmenter(design, nnx.Rngs(options.seed))


def continued_model(saved: Trained, merger: Merger, training: Sequence[Input], rules: Rules) -> Segmenter:
    """It keeps the saved model's classes, as `merger` joins them, unless they are now ignored."""
    arrays, voxel_size = saved.arrays, saved.voxel_size((training[0].scan.unit or METRE).horizontal)
    classes = _classes(training, rules, known=set(merger.classes) - (rules.ignored or set()))
    kernel, bias = (
        arrays[f"model.head.logits.{name}"] @ (merger.matrix / merger.matrix.sum(0)) for name in ("kernel", "bias")
    )
    # A new class starts as unlikely as the rarest old one.
    kernel, bias = np.column_stack([kernel, np.zeros(len(kernel))]), np.append(bias, bias.min())
    columns = [merger.classes.index(code) if code in merger.classes else -1 for code in classes]
    design = Design(classes, voxel_size, saved.design.widths, tuple(sorted(rules.merged.items())))
    model = nnx.eval_shape(lambda: Segmenter(design, nnx.Rngs(0)))
    fill(
        model,
        "model",
        arrays | {"model.head.logits.kernel": kernel[:, columns], "model.head.logits.bias": bias[columns]},
    )
    return model


def _classes(training: Sequence[Input], rules: Rules, known: set[int] | None = None) -> tuple[int, ...]:
    learned = set(known or ()).union(*(np.unique(roles.targets).tolist() for _, roles in training)) - {NO_CODE}
    if len(learned) < 2:
        present = {rules.class_of(code, scan.format) for scan, _ in training for code in np.unique(scan.codes).tolist()}
        unlabelled = rules.unlabelled(training[0].scan.format)
        cause = f"the only class to learn is {min(learned)}, and at least two are needed"
        if skipped := present & unlabelled:
            rest = "".join(f" {code}" for code in sorted(unlabelled - {max(skipped)}))
            cause += f"; {max(skipped)} counts as unlabelled, and is learned too if you give --ignore{rest}"
        raise Refusal(training[0].scan.path if len(training) == 1 else "--train", cause)
    return tuple(sorted(learned))
