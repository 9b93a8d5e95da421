"""Classifies a test file, and writes and prints its results."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sparsejax._store.drafts import whole_file
from sparsejax.cli._segment.classes import Merger
from sparsejax.cli._segment.inputs import Input
from sparsejax.cli._segment.neighbours import Surroundings
from sparsejax.cli._segment.outputs import Outputs
from sparsejax.cli._segment.picture import draw
from sparsejax.cli._segment.prediction import Classifier
from sparsejax.cli._segment.scores import Scores
from sparsejax.lidar import write_classified
from sparsejax.lidar._las_widening import wide_codes
from sparsejax.lidar._las_writing import ClassifiedCopy
from sparsejax.lidar._scan import NO_CODE


def deliver(
    test: Input,
    around: Sequence[Surroundings],
    outputs: Outputs,
    merger: Merger,
    model: Classifier,
    int8: Classifier | None,
) -> Scores:
    """The files come from `model`, and `int8` is only scored."""
    scan, roles = test
    predicted, confidence = _classify(model, test, around, merger)
    codes = np.where(roles.fixed, scan.codes, predicted).astype(np.int32, copy=False)
    # A copy that is widened has flags in place of some classes, and the array must say the same.
    widens = outputs.copy and ClassifiedCopy(scan.path, int(codes.max(initial=0))).widens
    _save_array(outputs.codes, wide_codes(scan.codes, codes) if widens else codes)
    if outputs.confidence:
        confidence[roles.fixed] = np.nan
        _save_array(outputs.confidence, confidence)
    if outputs.copy:
        write_classified(scan.path, outputs.copy, codes)
    if outputs.labels:
        with whole_file(outputs.labels) as file:
            file.write(codes.astype("<u4").tobytes())
    draw(outputs.picture, scan, roles.seen, codes, roles.truth, (roles.truth != NO_CODE) & (roles.truth != predicted))

    # The network is scored, so labels that `--only-unclassified` leaves alone do not count as its hits.
    scores = Scores.of(roles.truth, predicted, roles.seen)
    report = {"file": str(scan.path), "points": len(scan), "kept_points": int(roles.fixed.sum()), **scores.as_json()}
    print(*(scores.lines(outputs.name, roles.counting_all) if len(scan) else [f"{outputs.name}: no points"]), sep="\n")
    if roles.fixed.any():
        print(f"{outputs.name}: {roles.fixed.sum()} of {len(scan)} points keep their class")
    if int8 and len(scan):
        rounded = _classify(int8, test, around, merger)[0]
        int8_scores = Scores.of(roles.truth, rounded, roles.seen)
        report["int8"] = int8_scores.as_json()
        print(*int8_scores.lines(f"{outputs.name} in int8"), sep="\n")
        print(f"{outputs.name} in int8: {(rounded == predicted).mean():.2%} of the points keep their class")
    save_json(outputs.scores, report)
    return scores


def save_json(path: Path, contents: dict[str, Any]) -> None:
    with whole_file(path) as file:
        file.write(json.dumps(contents, indent=1).encode() + b"\n")


def _save_array(path: Path, array: np.ndarray) -> None:
    with whole_file(path) as file:
        np.save(file, array)


def _classify(
    model: Classifier, test: Input, around: Sequence[Surroundings], merger: Merger
) -> tuple[np.ndarray, np.ndarray]:
    """Each point's code and its probability, which mean nothing for those that are not seen."""
    scan, roles = test
    codes, confidence = np.zeros(len(scan), np.int32), np.zeros(len(scan), np.float32)
    if roles.seen.any():
        choices, confidence[roles.seen] = model.predict(scan, roles.seen, merger.matrix, around)
        codes[roles.seen] = np.array(merger.classes, np.int32)[choices]
    return codes, confidence
