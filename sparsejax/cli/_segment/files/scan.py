"""A point cloud in memory, in the compact types that its file has."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from sparsejax.cli._segment.errors import Refusal

CHUNK = 1_000_000  # points that are read, converted or written at a time
NO_CODE = -1

Format = Literal["las", "bin", "npz"]
Rows = np.ndarray | slice


class Unit(NamedTuple):
    """What a file's coordinates count."""

    name: str
    horizontal: float  # in metres
    vertical: float


METRE = Unit("metre", 1.0, 1.0)
UNITS = {"m": METRE, "ft": Unit("foot", 0.3048, 0.3048), "us-ft": Unit("US survey foot", 1200 / 3937, 1200 / 3937)}


@dataclasses.dataclass
class Scan:
    """One file's points, in its order."""

    path: Path
    format: Format
    stored: np.ndarray  # [N, 3]; z is up
    codes: np.ndarray  # [N]; classes as the file has them
    intensity: np.ndarray  # [N]
    echoes: np.ndarray  # bool [N, 2]; whether the pulse had several returns, and whether a later one
    aside: np.ndarray  # bool [N]; withheld, or absurdly far from the rest
    scale: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(3))
    offset: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(3))
    unit: Unit | None = None  # `None` if the file names none
    remarks: list[str] = dataclasses.field(default_factory=list)  # what its user should be warned of

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def points(self) -> np.ndarray:
        """float64 `[N, 3]`, in the file's unit."""
        return self.stored * self.scale + self.offset

    @property
    def metres(self) -> np.ndarray:
        """`[3]`, the length of a step of one in `stored`."""
        _, horizontal, vertical = self.unit or METRE
        return self.scale * (horizontal, horizontal, vertical)


def make_scan(path: Path, format: Format, points: np.ndarray, **given: np.ndarray) -> Scan:
    """From `points [N, 3]` and any of `labels`, `intensity`, `return_number` and `returns`, each `[N]`."""
    if not len(points):
        raise Refusal(path, "it holds no points")
    for name, values in [("position", points), *given.items()]:
        for row in np.nonzero(~np.isfinite(values))[0][:1]:
            raise Refusal(path, f"the {name} of point {row} is not finite")
    defaults = {"labels": NO_CODE if format == "npz" else 0, "intensity": 0, "return_number": 1, "returns": 1}
    columns = {name: np.full(len(points), value, np.int8) for name, value in defaults.items()} | given
    echoes = echoes_of(columns["return_number"], columns["returns"])
    return Scan(path, format, points, columns["labels"], columns["intensity"], echoes, np.zeros(len(points), bool))


def echoes_of(return_number: np.ndarray, returns: np.ndarray) -> np.ndarray:
    return np.column_stack([returns > 1, return_number < returns])


def chunks(count: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, count)) for start in range(0, count, CHUNK))
