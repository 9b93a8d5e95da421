"""The run's clouds, with the role of each of their points."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsejax.cli._errors import Refusal, warn
from sparsejax.cli._segment.classes import LAS_OTHER, Roles, Rules, classes_in
from sparsejax.cli._segment.options import Options
from sparsejax.lidar import Unit, simulate_scene
from sparsejax.lidar._reading import read_even_if_empty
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
        self.simulated = not (options.train or options.load)
        self.tests = [Path("simulated")] if self.simulated else list(_distinct(options.test))

    def training(self) -> list[Input]:
        if self.simulated:
            return [self._simulate(seed) for seed in (0, 1)]
        files = self._labelled(self._options.train, "train")
        classes = self._rules.learned | classes_in([roles.targets for _, roles in files])
        # Beside one class, code 1 is what a ground filter leaves.
        if self._rules.ignored is None and LAS_OTHER not in self._rules.merged and len(classes - {LAS_OTHER}) > 1:
            for file in files:
                _refuse_unfinished(file)
        return files

    def validation(self) -> list[Input]:
        files = self._labelled(self._options.validate, "validate")
        if len(classes := classes_in([roles.truth for _, roles in files])) == 1:
            cause = f"only class {min(classes)} is labelled, so a model that knows no other would score best"
            raise Refusal("--validate", cause)
        return files

    def test(self, path: Path, thorough: bool = False) -> Input:
        if not self._last or self._last[0] != path:
            self._last = None
            self._last = path, self._simulate(2) if self.simulated else self._read(path, thorough, is_test=True)
        return self._last[1]

    def _simulate(self, seed: int) -> Input:
        points, labels = simulate_scene(seed)
        scan = make_scan(self.tests[0], "npz", points, labels=labels)
        return Input(scan, self._rules.roles(scan))

    def _labelled(self, paths: list[Path], purpose: str) -> list[Input]:
        found: list[Input] = []
        for path in paths:
            scan, roles = file = self._read(path, thorough=False, is_test=False)
            if not len(scan) and (found or path != paths[-1]):
                warn(path, f"it holds no points, and is left out of --{purpose}")
            elif ((roles.targets if purpose == "train" else roles.truth) == NO_CODE).all():
                codes = f"its codes are {np.unique(scan.codes)}" if len(scan) else "it holds no points"
                raise Refusal(path, f"it has no labelled points to {purpose} on; {codes}")
            else:
                found.append(file)
        return found

    def _read(self, path: Path, thorough: bool, is_test: bool) -> Input:
        try:
            columns, unit = self._options.columns, self._options.unit
            scan = read_even_if_empty(path, columns=columns, unit=unit, thorough=thorough)
        except OSError as error:
            cause = "no such file" if isinstance(error, FileNotFoundError) else error.strerror
            raise Refusal(error.filename or path, cause) from None
        if (count := len(np.unique(scan.codes))) > _MOST_CODES:
            raise Refusal(path, f"it has {count} different labels, and the limit is {_MOST_CODES}; are they classes?")
        if scan.unit and scan.unit not in self._known_units:
            self._known_units.add(scan.unit)
            print(f"{path.name}: its unit is the {scan.unit.name}.")
        return Input(scan, (self._rules.for_testing(scan) if is_test else self._rules).roles(scan))


def _refuse_unfinished(file: Input) -> None:
    scan, roles = file
    labelled = scan.codes[roles.targets != NO_CODE]
    if scan.format == "las" and (share := (labelled == LAS_OTHER).mean()) > 0.5:
        raise Refusal(
            scan.path,
            f"{share:.0%} of its labels are code 1; give --ignore 0 1 if those points are not labelled yet, "
            "or --ignore 0 if they are a class",
        )


def _distinct(paths: list[Path]) -> list[Path]:
    """Links of different names to one file stay apart, since each has its own results."""
    return list({path.parent.resolve() / path.name: path for path in paths}.values())
