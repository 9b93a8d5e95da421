"""Finds, before training starts, whatever would stop the results from being written."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsejax.cli._errors import Refusal, warn
from sparsejax.cli._segment.classes import Merger
from sparsejax.cli._segment.clouds import Cloud
from sparsejax.cli._segment.density import warn_of_density
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.exporting import check_exporter
from sparsejax.cli._segment.failures import Failures
from sparsejax.cli._segment.inputs import Input, Inputs
from sparsejax.cli._segment.neighbours import Box, box_of
from sparsejax.cli._segment.options import Options
from sparsejax.cli._segment.outputs import Outputs, RunOutputs, check_room, check_writable
from sparsejax.cli._segment.saving import MODEL_FILE
from sparsejax.lidar._las_writing import ClassifiedCopy
from sparsejax.lidar._scan import NO_CODE
from sparsejax.lidar._writing import LARGEST_LAS_CODE

_MODEL_BYTES = 50_000_000  # with a checkpoint and its draft
_PICTURE_BYTES = 200_000
_LARGEST_KITTI_CODE = 2**16 - 1


class Checked(NamedTuple):
    """A test file whose results can be written."""

    outputs: Outputs
    size: int  # their bytes, roughly
    points: int  # that the network sees
    box: Box | None  # of one that may adjoin others


def check_results(
    inputs: Inputs, placed: Mapping[Path, Outputs], design: Design, merger: Merger, options: Options, failures: Failures
) -> dict[Path, Checked]:
    """Reads each test file in full. One that fails stops a run that trains, since nothing is lost by that yet."""
    checked = {}
    for path, outputs in placed.items():
        with failures.noted_for(path):
            checked[path] = _checked(inputs.test(path, thorough=True), outputs, design, merger)
            if not options.only_unclassified:
                _warn_of_lost_classes(inputs.test(path), merger)
        if options.trains:
            failures.raise_any()
    if not checked:
        failures.raise_any()
    shared = RunOutputs.under(options.out)
    paths = [shared.scores]
    if options.onnx:
        check_exporter()
        paths.append(shared.onnx)
    if options.trains:
        paths.append(shared.checkpoint)
        if shared.model.exists():  # or it would be made here, empty
            paths.append(shared.model / MODEL_FILE)
    check_writable(paths)
    for path in list(checked):
        with failures.noted_for(path):
            check_writable(placed[path].paths)
        if options.trains:
            failures.raise_any()
    checked = {path: file for path, file in checked.items() if path not in failures.causes}
    size = sum(file.size for file in checked.values())
    check_room(options.out, size + (_MODEL_BYTES if options.trains or options.onnx else 0))
    return checked


def _checked(test: Input, outputs: Outputs, design: Design, merger: Merger) -> Checked:
    (scan, roles), largest, box = test, max(merger.classes), None
    size = _PICTURE_BYTES + 4 * len(scan) * (1 + bool(outputs.confidence) + bool(outputs.labels))
    if roles.seen.any():
        cloud = Cloud(scan, roles.seen, design)  # refuses one that is too wide
        warn_of_density(scan.path, cloud, design)
        box = None if scan.format == "bin" else box_of(cloud)  # each sweep has its own origin
    if outputs.copy:
        if largest > LARGEST_LAS_CODE:
            raise Refusal(scan.path, f"LAS cannot hold the model's class code {largest}; give it another with --map")
        copy = ClassifiedCopy(scan.path, largest)
        copy.check_codec()
        size += copy.size
    if outputs.labels and largest > _LARGEST_KITTI_CODE:
        raise Refusal(scan.path, f"a .label cannot hold the model's class code {largest}; give it another with --map")
    return Checked(outputs, size, int(roles.seen.sum()), box)


def _warn_of_lost_classes(test: Input, merger: Merger) -> None:
    scan, roles = test
    lost = (roles.truth != NO_CODE) & ~roles.fixed & ~np.isin(roles.truth, merger.classes)
    if codes := ",".join(map(str, np.unique(scan.codes[lost]))):
        warn(scan.path, f"the model has no class {codes}, so {lost.sum()} points will lose it; --keep {codes} keeps it")
