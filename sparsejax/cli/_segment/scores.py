"""How well predicted classes agree with a file's labels."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from sparsejax.cli._segment.classes import LAS_OTHER
from sparsejax.lidar._scan import NO_CODE, chunks


class Scores:
    """Counts the labelled points of each pair of a true and a predicted class, and the points left out."""

    def __init__(self, pairs: Counter[tuple[int, int]] | None = None, left_out: int = 0) -> None:
        self._pairs, self._left_out = pairs or Counter(), left_out

    @classmethod
    def of(cls, truth: np.ndarray, predicted: np.ndarray, seen: np.ndarray | bool = True) -> "Scores":
        """From codes `[N]`. A `truth` of `NO_CODE` is not scored, and is left out if the network has `seen` it."""
        pairs: Counter[tuple[int, int]] = Counter()
        for rows in chunks(len(truth)):
            known = truth[rows] != NO_CODE
            keys, counts = np.unique(truth[rows][known] * np.int64(2**32) + predicted[rows][known], return_counts=True)
            pairs.update({divmod(int(key), 2**32): int(count) for key, count in zip(keys, counts, strict=True)})
        return cls(pairs, int(((truth == NO_CODE) & seen).sum()))

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(self._pairs + other._pairs, self._left_out + other._left_out)

    @property
    def classes(self) -> list[int]:
        return sorted({code for pair in self._pairs for code in pair})

    @property
    def confusion(self) -> np.ndarray:
        """A row for each true class and a column for each predicted one, in the order of `classes`."""
        places = {code: place for place, code in enumerate(self.classes)}
        matrix = np.zeros((len(places), len(places)), np.int64)
        for (true, predicted), count in self._pairs.items():
            matrix[places[true], places[predicted]] = count
        return matrix

    @property
    def is_one_sided(self) -> bool:
        """Whether only the points of one class are labelled, so that to give it to all would score as perfect."""
        return len({true for true, _ in self._pairs}) == 1 and self._left_out > 0

    @property
    def iou(self) -> dict[int, float]:
        """Of each class that the labels hold, unless they are one-sided."""
        if self.is_one_sided:
            return {}
        matrix = self.confusion
        hits, true, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
        ratios = hits / (true + predicted - hits)
        return {code: float(ratio) for code, ratio, count in zip(self.classes, ratios, true, strict=True) if count}

    @property
    def mean_iou(self) -> float | None:
        return float(np.mean(list(self.iou.values()))) if self.iou else None

    def as_json(self) -> dict[str, Any]:
        scored = self._pairs.total()
        return {
            "scored_points": scored,
            "classes": self.classes,
            "confusion": self.confusion.tolist(),
            "iou": self.iou,
            "mean_iou": self.mean_iou,
            "accuracy": int(self.confusion.trace()) / scored if self.iou else None,
        }

    def lines(self, name: str, counting_all: str | None = None) -> Iterator[str]:
        """For the terminal. `counting_all` is the option with which no point is left out, if there is one."""
        if not self._pairs:
            yield f"{name}: no labels"
            return
        if self.is_one_sided:
            remedy = f"give {counting_all}" if counting_all else "they need a label that --keep does not name"
            code, rest = min(self._pairs)[0], f"to count the other {self._left_out} points, {remedy}"
            yield f"{name}: no score, since only one class is labelled ({code}); {rest}"
            return
        rows, iou = dict(zip(self.classes, self.confusion.tolist(), strict=True)), self.iou
        table = [["", *self.classes], *([code, *rows[code]] for code in iou)]
        width = 2 + max(len(str(cell)) for row in table for cell in row)
        yield f"{name}: confusion matrix, with a row for each true class and a column for each predicted one"
        yield from ("".join(f"{cell:>{width}}" for cell in row) for row in table)
        yield from (f"{name}: class {code} IoU {ratio:.3f} ({sum(rows[code])} points)" for code, ratio in iou.items())
        yield f"{name}: mean IoU {self.mean_iou:.3f}"
        if len(iou) == 2 and LAS_OTHER in iou and len(self.classes) > 2:
            (code,) = iou.keys() - {LAS_OTHER}
            yield f"{name}: only one class is labelled ({code}), and 1 counts all the rest, so go by class {code}'s IoU"
