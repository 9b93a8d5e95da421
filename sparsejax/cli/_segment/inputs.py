"""The run's clouds, with the role of each of their points."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment.classes import Roles, Rules
from sparsejax.cli._segment.options import Options
from sparsejax.lidar import Unit, read_scan, simulate_scene
from sparsejax.lidar._scan import METRE, NO_CODE, Scan, make_scan

_MOST_CODES = 1000


class Input(NamedTuple):
    scan: Scan
    roles: Roles


class Inputs:
    """Reads files when they are asked for. Only the last one is kept, since each may be large."""

    def __init__(self, options: Options, rules: Rules) -> None:
        self._options, self._rules = options, rules
        self._last: tuple[Path, Input] | None = None
        self._known_units: set[Unit] = {METRE}
        self.most_test_points = 1  # of the files read so far
        self.simulated = not (options.train or options.load)
        self.tests = [Path("simulated")] if self.simulated else list(_distinct(options.test))

    def training(self) -> list[Input]:
        if self.simulated:
            return [self._simulate(seed) for seed in (0, 1)]
        return [self._labelled(path, "train") for path in self._options.train]

    def validation(self) -> list[Input]:
        return [self._labelled(path, "validate") for path in self._options.validate]

    def test(self, path: Path, thorough: bool = False) -> Input:
        if not self._last or self._last[0] != path:
            self._last = None
            self._last = path, self._simulate(2) if self.simulated else self._read(path, thorough)
            self.most_test_points = max(self.most_test_points, len(self._last[1].scan))
        return self._last[1]

    def _simulate(self, seed: int) -> Input:
        points, labels = simulate_scene(seed)
        scan = make_scan(self.tests[0], "npz", points, labels=labels)
        return Input(scan, self._rules.roles(scan))

    def _labelled(self, path: Path, purpose: str) -> Input:
        scan, roles = found = self._read(path, thorough=False)
        if ((roles.targets if purpose == "train" else roles.truth) == NO_CODE).all():
            raise Refusal(path, f"it has no labelled points to {purpose} on; its codes are {np.unique(scan.codes)}")
        return found

    def _read(self, path: Path, thorough: bool) -> Input:
        try:
            scan = read_scan(path, columns=self._options.columns, unit=self._options.unit, thorough=thorough)
        except OSError as error:
            cause = "no such file" if isinstance(error, FileNotFoundError) else error.strerror
            raise Refusal(error.filename or path, cause) from None
        if (count := len(np.unique(scan.codes))) > _MOST_CODES:
            raise Refusal(path, f"it has {count} different labels, and the limit is {_MOST_CODES}; are they classes?")
        if scan.unit and scan.unit not in self._known_units:
            self._known_units.add(scan.unit)
            print(f"{path.name}: its unit is the {scan.unit.name}.")
        return Input(scan, self._rules.roles(scan))


def _distinct(paths: list[Path]) -> list[Path]:
    """Links of different names to one file stay apart, since each has its own results."""
    return list({path.parent.resolve() / path.name: path for path in paths}.values())
