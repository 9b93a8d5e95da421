"""Classifies the test files one after another, and sums up."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from sparsejax.cli._segment.classes import Merger
from sparsejax.cli._segment.clouds import Cloud
from sparsejax.cli._segment.failures import Failures
from sparsejax.cli._segment.inputs import Input, Inputs
from sparsejax.cli._segment.neighbours import Neighbours
from sparsejax.cli._segment.options import Options
from sparsejax.cli._segment.outputs import RunOutputs
from sparsejax.cli._segment.preflight import Checked
from sparsejax.cli._segment.results import deliver, save_json
from sparsejax.cli._segment.saving import Trained
from sparsejax.cli._segment.scores import Scores


def deliver_all(
    inputs: Inputs,
    checked: Mapping[Path, Checked],
    trained: Trained,
    merger: Merger,
    training: Sequence[Input],
    options: Options,
    failures: Failures,
) -> None:
    """Of the files that are `checked`. The int8 model is calibrated on `training`, or else on them."""
    boxes = {path: file.box for path, file in checked.items() if file.box is not None}
    with contextlib.closing(Neighbours(boxes, trained.design, options.out)) as neighbours:
        for path in neighbours.givers:
            with failures.noted_for(path):
                neighbours.add(path, _cloud(inputs.test(path), trained))
        sound = [path for path in checked if path not in failures.causes]
        most = max((checked[path].points + neighbours.rim_points.get(path, 0) for path in sound), default=0)
        classifier = trained.classifier(max(most, 1))
        seen = ((scan, roles.seen) for scan, roles in training or map(inputs.test, sound) if roles.seen.any())
        int8 = classifier.quantized(seen, options.seed) if options.int8 and most else None
        total = Scores()
        for path in sound:
            with failures.noted_for(path):
                around = neighbours.around(path)
                total += deliver(inputs.test(path), around, checked[path].outputs, merger, classifier, int8)
    if done := [path for path in sound if path not in failures.causes]:
        if len(done) > 1 and total.classes:
            print(*total.lines("all files"), sep="\n")
        save_json(RunOutputs.under(options.out).scores, {"files": list(map(str, done)), **total.as_json()})


def _cloud(test: Input, trained: Trained) -> Cloud:
    return Cloud(test.scan, test.roles.seen, trained.design)
