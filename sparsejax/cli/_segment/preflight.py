"""Finds, before training starts, whatever would stop the results from being written."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sparsejax.cli._errors import Refusal, warn
from sparsejax.cli._segment.classes import Merger
from sparsejax.cli._segment.exporting import check_exporter
from sparsejax.cli._segment.inputs import Input, Inputs
from sparsejax.cli._segment.options import Options
from sparsejax.cli._segment.outputs import Outputs, RunOutputs, check_writable
from sparsejax.cli._segment.saving import MODEL_FILE
from sparsejax.cli._segment.voxels import Cloud
from sparsejax.lidar._las_writing import ClassifiedCopy
from sparsejax.lidar._scan import NO_CODE
from sparsejax.lidar._writing import LARGEST_LAS_CODE

_MODEL_BYTES = 50_000_000  # with a checkpoint and its draft
_PICTURE_BYTES = 200_000
_LARGEST_KITTI_CODE = 2**16 - 1


def check_results(
    inputs: Inputs, placed: Mapping[Path, Outputs], voxel_size: float, merger: Merger, options: Options
) -> None:
    """Reads each test file in full."""
    size = sum(_checked_size(inputs.test(path, thorough=True), placed[path], voxel_size, merger) for path in placed)
    shared = RunOutputs.under(options.out)
    paths = [shared.scores, *(path for outputs in placed.values() for path in outputs.paths)]
    if options.onnx:
        check_exporter()
        paths.append(shared.onnx)
    if options.trains:
        paths.append(shared.checkpoint)
        if shared.model.exists():  # or it would be made here, empty
            paths.append(shared.model / MODEL_FILE)
    check_writable(paths, options.out, size + (_MODEL_BYTES if options.trains or options.onnx else 0))


def _checked_size(test: Input, outputs: Outputs, voxel_size: float, merger: Merger) -> int:
    """The bytes of a file's results, roughly."""
    (scan, roles), largest = test, max(merger.classes)
    size = _PICTURE_BYTES + 4 * len(scan) * (1 + bool(outputs.confidence) + bool(outputs.labels))
    if roles.seen.any():
        Cloud(scan, roles.seen, voxel_size)  # refuses one that is too wide
    if outputs.copy:
        if largest > LARGEST_LAS_CODE:
            raise Refusal(scan.path, f"LAS cannot hold the model's class code {largest}; give it another with --map")
        copy = ClassifiedCopy(scan.path, largest)
        copy.check_codec()
        size += copy.size
    if outputs.labels and largest > _LARGEST_KITTI_CODE:
        raise Refusal(scan.path, f"a .label cannot hold the model's class code {largest}; give it another with --map")
    lost = (roles.truth != NO_CODE) & ~roles.fixed & ~np.isin(roles.truth, merger.classes)
    if codes := ",".join(map(str, np.unique(scan.codes[lost]))):
        warn(scan.path, f"the model has no class {codes}, so {lost.sum()} points will lose it; --keep {codes} keeps it")
    return size
