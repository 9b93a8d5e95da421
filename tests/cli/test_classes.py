"""Which points are learned, scored and changed, and the scores. The expected values are worked by hand."""

from pathlib import Path

import numpy as np
import pytest

from sparsejax.cli._segment.classes import Merger, Rules
from sparsejax.cli._segment.scores import Scores
from sparsejax.lidar._scan import make_scan

_ = -1
CODES = [0, 1, 2, 3, 5, 7, 9, 12, 18, 2]  # the last point is withheld


def roles(rules, codes=CODES, format="las", columns=None):
    scan = make_scan(Path("a"), format, np.zeros((len(codes), 3)), labels=np.array(codes))
    scan.aside[-1], scan.columns = format == "las", columns
    return rules.roles(scan)


@pytest.mark.parametrize(
    ("rules", "targets", "fixed"),
    [
        (Rules(), [_, 1, 2, 3, 5, _, 9, _, _, _], [0, 0, 0, 0, 0, 1, 0, 1, 1, 1]),
        (Rules({3: 5, 12: 2, 9: 1, 5: 0}), [_, 1, 2, 5, _, _, 1, 2, _, _], [0, 0, 0, 0, 0, 1, 0, 0, 1, 1]),
        (Rules(ignored=frozenset({0, 9})), [_, 1, 2, 3, 5, _, _, _, _, _], [0, 0, 0, 0, 0, 1, 0, 1, 1, 1]),
        (Rules(ignored=frozenset({0, 1})), [_, _, 2, 3, 5, _, 9, _, _, _], [0, 0, 0, 0, 0, 1, 0, 1, 1, 1]),
        (Rules(kept=frozenset({9})), [_, 1, 2, 3, 5, _, 9, _, _, _], [0, 0, 0, 0, 0, 1, 1, 1, 1, 1]),
        (Rules(only_unclassified=True), [_, 1, 2, 3, 5, _, 9, _, _, _], [0, 0, 1, 1, 1, 1, 1, 1, 1, 1]),
        (Rules(learns_other=False), [_, _, 2, 3, 5, _, 9, _, _, _], [0, 0, 0, 0, 0, 1, 0, 1, 1, 1]),
    ],
)
def test_the_roles_of_las_points(rules, targets, fixed):
    found = roles(rules)
    assert found.targets.tolist() == targets and found.fixed.tolist() == fixed
    assert found.truth.tolist() == [
        _ if code in rules.kept else target for code, target in zip(CODES, targets, strict=True)
    ]
    assert found.seen.tolist() == [1, 1, 1, 1, 1, 0, 1, 1, 0, 0]


@pytest.mark.parametrize("rules", [Rules(), Rules(learned=frozenset({1, 2}))])
def test_a_raw_file_is_unlabelled(rules):
    assert roles(rules, [0, 1, 1, 7, 12, 1]).truth.tolist() == [_] * 6


def test_nuscenes_keeps_its_codes():
    assert roles(Rules(), [0, 1, 13, 16, 20, 30], "bin", 5).targets.tolist() == [_, 1, 13, 16, 20, 30]


def test_semantic_kitti_has_19_classes():
    still = [10, 11, 13, 15, 16, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 60, 70, 71, 72, 80, 81]
    assert len(set(roles(Rules(), [*still, *range(252, 260)], "bin", 4).targets)) == 19
    assert roles(Rules(), [0, 1, 52, 99, 252, 254, 258, 60], "bin", 4).targets.tolist() == [_, _, _, _, 10, 30, 18, 40]
    assert roles(Rules({252: 252, 30: 31}), [252, 254], "bin", 4).targets.tolist() == [252, 31]


def test_npz_has_no_special_codes():
    assert roles(Rules(), [-1, 0, 1, 7, 12, 252], "npz").targets.tolist() == [_, 0, 1, 7, 12, 252]


def test_a_merger_adds_probabilities():
    merger = Merger.of([2, 3, 4, 6], {3: 5, 4: 5})
    assert merger.classes == (2, 5, 6) and (np.array([4, 3, 2, 1]) @ merger.matrix).tolist() == [4, 5, 1]


def test_scores():
    scores = Scores.of(np.array([2, 2, 2, _]), np.array([2, 2, 6, 5])) + Scores.of(np.array([9, 2]), np.array([2, 2]))
    assert scores.as_json() == {
        "scored_points": 5,
        "classes": [2, 6, 9],
        "confusion": [[3, 1, 0], [0, 0, 0], [1, 0, 0]],
        "iou": {2: 0.6, 9: 0.0},
        "mean_iou": 0.3,
        "accuracy": 0.6,
    }
    assert list(Scores().lines("a")) == ["a: no labels"]
