"""From the codes in a file to the classes that are learned, and back."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sparsejax.lidar._scan import NO_CODE, Scan, chunks

UNCLASSIFIED = frozenset({0, 1})  # LAS: never classified, unclassified. SemanticKITTI: unlabelled, outlier.
LAS_NOISE, LAS_OVERLAP = (7, 18), 12
LAS_OTHER = 1  # in a finished tile, the cars, walls and all else that is none of its classes
_RAW_CODES = {*UNCLASSIFIED, *LAS_NOISE, LAS_OVERLAP}  # all that a LAS file has before it is classified
_KITTI_COLUMNS = 4

# The benchmark of SemanticKITTI has 19 classes. Its other codes are parts or moving kinds of those, or are not scored.
SEMANTIC_KITTI = {52: 0, 99: 0, 13: 20, 16: 20, 60: 40}
SEMANTIC_KITTI |= {252: 10, 253: 31, 254: 30, 255: 32, 256: 20, 257: 20, 258: 18, 259: 20}


class Roles(NamedTuple):
    """What is done with each of a scan's `N` points."""

    seen: np.ndarray  # bool [N]; the network's input
    targets: np.ndarray  # int32 [N]; the class to learn, or NO_CODE
    truth: np.ndarray  # int32 [N]; the class to be scored against, or NO_CODE
    fixed: np.ndarray  # bool [N]; keeps its code
    counting_all: str | None  # the option with which the unlabelled points are a class too


@dataclasses.dataclass(frozen=True)
class Rules:
    """The user's choices.

    Attributes:
        merged: the class of each code that is not its own.
        ignored: the classes that mean "unlabelled", or `None` for those of the format.
        kept: codes that are never changed.
        only_unclassified: whether labelled points are not changed either.
        learned: a loaded model's classes, which are labels even if the format says otherwise.
        learns_other: whether LAS code 1 is a class, if `ignored` leaves that open.
    """

    merged: Mapping[int, int] = dataclasses.field(default_factory=dict)
    ignored: frozenset[int] | None = None
    kept: frozenset[int] = frozenset()
    only_unclassified: bool = False
    learned: frozenset[int] = frozenset()
    learns_other: bool = True

    def class_of(self, code: int, scan: Scan) -> int:
        if scan.columns == _KITTI_COLUMNS and code not in self.merged and code not in self.learned:
            code = SEMANTIC_KITTI.get(code, code)
        return self.merged.get(code, code)

    def for_testing(self, scan: Scan) -> "Rules":
        """A raw LAS file is unlabelled even where `ignored` makes a class of code 1 in the others."""
        if scan.format == "las" and self.ignored and 0 in self.ignored and np.isin(scan.codes, [*_RAW_CODES]).all():
            return dataclasses.replace(self, ignored=self.ignored | UNCLASSIFIED)
        return self

    def _unlabelled(self, scan: Scan, codes: set[int]) -> frozenset[int]:
        if self.ignored is not None:
            return self.ignored
        if scan.format != "las" or 0 in self.learned:
            return self._gaps(scan) - self.learned
        return UNCLASSIFIED if codes <= _RAW_CODES or not self.learns_other else UNCLASSIFIED - {LAS_OTHER}

    def _gaps(self, scan: Scan) -> frozenset[int]:
        """What `only_unclassified` changes. A model that has learned class 1 still fills in points of that class."""
        if self.ignored or scan.format == "npz":
            return self.ignored or frozenset()
        return UNCLASSIFIED if scan.columns in (None, _KITTI_COLUMNS) else frozenset({0})  # nuScenes' 1 is a class

    def roles(self, scan: Scan) -> Roles:
        def among(codes: set[int] | frozenset[int]) -> np.ndarray:
            return np.isin(scan.codes, list(codes), kind="sort")

        def label(code: int) -> int:
            merged = self.class_of(code, scan)
            return NO_CODE if merged in unlabelled else merged

        codes = set(np.unique(scan.codes).tolist())
        unlabelled = self._unlabelled(scan, codes)
        # A code that the user has given a class is an ordinary one.
        noise, overlap = (
            set(each) - self.merged.keys() if scan.format == "las" else set() for each in (LAS_NOISE, [LAS_OVERLAP])
        )
        seen = ~(scan.aside | among(noise))
        protected, kept = ~seen | among(overlap), among(self.kept)
        targets = translate(scan.codes, label, np.int32)
        targets[protected] = NO_CODE
        truth = np.where(kept, np.int32(NO_CODE), targets) if self.kept else targets
        fixed = protected | kept
        if self.only_unclassified:
            gaps = self._gaps(scan) | {NO_CODE}
            fixed |= translate(scan.codes, lambda code: self.class_of(code, scan) not in gaps, bool)
        present = unlabelled & {self.class_of(code, scan) for code in codes}
        rest = " ".join(map(str, sorted(unlabelled - present))) or "with no code"
        counting_all = f"--ignore {rest}" if present else None
        return Roles(seen, targets, truth, fixed, counting_all)


class Merger(NamedTuple):
    """Joins a model's classes after training. The probability of a class is the sum of its parts'."""

    classes: tuple[int, ...]  # ascending
    matrix: np.ndarray  # float32 [the model's classes, these]; 1 where the first is part of the second

    @classmethod
    def of(cls, parts: Sequence[int], merged: Mapping[int, int]) -> "Merger":
        targets = [merged.get(code, code) for code in parts]
        classes = tuple(sorted(set(targets)))
        return cls(classes, np.equal.outer(targets, classes).astype(np.float32))


def classes_in(labels: Sequence[np.ndarray]) -> set[int]:
    return set().union(*(np.unique(each).tolist() for each in labels)) - {NO_CODE}


def translate(codes: np.ndarray, function: Callable[[int], object], dtype: type) -> np.ndarray:
    """`function` of each code, which is called once for each distinct one."""
    distinct = np.unique(codes)
    table: np.ndarray = np.array([function(int(code)) for code in distinct], dtype)
    result = np.empty(len(codes), table.dtype)
    for rows in chunks(len(codes)):
        result[rows] = table[np.searchsorted(distinct, codes[rows])]
    return result
