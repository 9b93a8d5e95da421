"""The file from which a training run goes on."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from flax import nnx

from sparsejax.cli._segment.archive import Arrays, Settings, arrays_of, fill, read_archive, write_archive
from sparsejax.cli._segment.errors import Refusal, warn
from sparsejax.cli._segment.inputs import Input

_VERSION = 1


@dataclasses.dataclass
class Progress:
    step: int = 0  # how many are done
    best_score: float = -1.0
    best_step: int = 0
    best: Arrays = dataclasses.field(default_factory=dict)  # the model of that step, if the run validates
    capacities: Settings | None = None  # of the training step, whose sums round as they did only in the same shapes


@dataclasses.dataclass
class Checkpoints:
    """Of one run.

    Attributes:
        path: of the file, which each checkpoint replaces.
        recipe: all that decides the run's result, by the words that name it to the user.
        model: is saved, and restored in place.
        optimizer: likewise.
    """

    path: Path
    recipe: Settings
    model: nnx.Module
    optimizer: nnx.Optimizer

    def start(self) -> Progress:
        with contextlib.suppress(Exception):  # a missing or damaged one is no loss
            saved = read_archive(self.path)[0]
            if (step := saved["progress"]["step"]) < saved["recipe"]["--steps"]:
                warn(self.path, f"this run will replace it; --resume would go on from its step {step}")
        return Progress()

    def resume(self) -> Progress:
        if not self.path.exists():
            print(f"There is no {self.path} yet, so training starts from the beginning.")
            return Progress()
        try:
            progress = self._restore(*read_archive(self.path))
        except Refusal:
            raise
        except Exception as error:  # from zipfile, NumPy or json
            raise Refusal(
                self.path, f"the checkpoint is damaged ({error}); leave out --resume to start again"
            ) from None
        print(f"Resuming after step {progress.step}.")
        return progress

    def save(self, progress: Progress) -> None:
        counters = {name: value for name, value in vars(progress).items() if name != "best"}
        settings = {"version": _VERSION, "recipe": self.recipe, "progress": counters}
        arrays = arrays_of(self.model, "model") | arrays_of(self.optimizer, "optimizer") | progress.best
        write_archive(self.path, settings, arrays)

    def _restore(self, settings: Settings, arrays: Arrays) -> Progress:
        if settings["version"] != _VERSION:
            raise Refusal(self.path, f"its format is version {settings['version']}, which needs a later sparsejax")
        for name, value in json.loads(json.dumps(self.recipe)).items():
            if settings["recipe"][name] != value:
                raise Refusal(self.path, f"its run differs in {name}; give the same options, or leave out --resume")
        fill(self.model, "model", arrays)
        fill(self.optimizer, "optimizer", arrays)
        best = {name: array for name, array in arrays.items() if name.startswith("best.")}
        return Progress(**settings["progress"], best=best)


def digest(files: Sequence[Input]) -> int:
    """Of all that a run takes from its files. They may be moved or renamed."""
    total = 0
    for scan, roles in files:
        for array in (scan.stored, scan.step_in_metres, scan.intensity, scan.echoes, roles.seen, roles.targets):
            total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total
