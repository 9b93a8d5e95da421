"""The file from which a training run goes on."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from flax import nnx

from sparsejax._migrate import segmenter_archives
from sparsejax._store.archives import Arrays, Damaged, Format, LaterVersion, as_damage
from sparsejax.cli._errors import Refusal, warn
from sparsejax.cli._segment.classes import LAS_OTHER
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.features import BANDS
from sparsejax.cli._segment.inputs import Input
from sparsejax.cli._segment.state import Settings, arrays_of, fill

_FORMAT = Format[Settings]("sparsejax.segmenter.checkpoint", 3)
DESIGN = "the classes or --voxel-size"  # its name in a recipe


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
        try:
            _FORMAT.check_replaceable(self.path)
        except LaterVersion as error:
            raise Refusal(self.path, error) from None
        with contextlib.suppress(Exception):  # a missing or damaged one is no loss
            saved = _read(self.path)[0]
            if (step := saved["progress"]["step"]) < saved["recipe"]["--steps"]:
                warn(self.path, f"this run will replace it; --resume would go on from its step {step}")
        return Progress()

    def resume(self) -> Progress:
        if not self.path.exists():
            print(f"There is no {self.path} yet, so training starts from the beginning.")
            return Progress()
        try:
            with as_damage():
                settings, arrays = _read(self.path)
                changed = self._changed_option(settings["recipe"])
                progress = None if changed else self._restore(settings, arrays)
        except Damaged as error:
            cause = f"the checkpoint is damaged ({error}); leave out --resume to start again"
            raise Refusal(self.path, cause) from None
        except LaterVersion as error:
            raise Refusal(self.path, error) from None
        if progress is None:
            raise Refusal(self.path, f"its run differs in {changed}; give the same options, or leave out --resume")
        print(f"Resuming after step {progress.step}.")
        return progress

    def save(self, progress: Progress) -> None:
        counters = {name: value for name, value in vars(progress).items() if name != "best"}
        settings = {"recipe": self.recipe, "progress": counters}
        arrays = arrays_of(self.model, "model") | arrays_of(self.optimizer, "optimizer") | progress.best
        _FORMAT.write(self.path, settings, arrays)

    def _changed_option(self, saved: Settings) -> str | None:
        return next((name for name, value in json.loads(json.dumps(self.recipe)).items() if saved[name] != value), None)

    def _restore(self, settings: Settings, arrays: Arrays) -> Progress:
        fill(self.model, "model", arrays)
        fill(self.optimizer, "optimizer", arrays)
        best = {name: array for name, array in arrays.items() if name.startswith("best.")}
        return Progress(**settings["progress"], best=best)


class Started(NamedTuple):
    """What the defaults were when a run began."""

    design: Design
    steps: int

    @property
    def learns_other(self) -> bool:
        """Releases that recorded no densities took LAS code 1 for unlabelled, unless they were told otherwise."""
        return bool(self.design.densities) or LAS_OTHER in self.design.classes


def started_at(path: Path) -> Started | None:
    """`None` if there is no sound checkpoint, in which case `Checkpoints.resume` says why."""
    with contextlib.suppress(Damaged, LaterVersion), as_damage():
        recipe = _read(path)[0]["recipe"]
        return Started(Design.from_json(recipe[DESIGN]), recipe["--steps"])
    return None


def _read(path: Path) -> tuple[Settings, Arrays]:
    return segmenter_archives.read_checkpoint(path) or _FORMAT.read(path)


def digest(files: Sequence[Input], design: Design) -> int:
    """Of all that a run takes from its files. They may be moved or renamed."""
    total = 0
    for scan, roles in files:
        bands = [band for name in design.inputs if name in BANDS and (band := getattr(scan, name)) is not None]
        for array in (scan.stored, scan.step_in_metres, scan.intensity, scan.echoes, roles.seen, roles.targets, *bands):
            total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total
