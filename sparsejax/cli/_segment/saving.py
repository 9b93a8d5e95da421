"""The folder `model/`. One file holds all of a model, so that one rename replaces it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from flax import nnx

from sparsejax import nn
from sparsejax._migrate import segmenter as earlier
from sparsejax.cli._segment.archive import Arrays, arrays_of, fill, read_archive, write_archive
from sparsejax.cli._segment.errors import Refusal
from sparsejax.cli._segment.network import Design, Segmenter
from sparsejax.cli._segment.prediction import BlockClassifier, Classifier, capacity_for

MODEL_FILE = "segmenter.npz"
_VERSION = 2


@dataclasses.dataclass(frozen=True)
class Trained:
    """A model that is ready to use, whichever release trained it.

    Attributes:
        design: its classes and sizes.
        arrays: those from which fine-tuning starts.
        voxel_size: gives that of fine-tuning in metres, from the metres in the unit of the training files.
        classifier: gives one for clouds of up to so many points.
        exportable: the network, if it computes what the classifier does.
    """

    design: Design
    arrays: Arrays
    voxel_size: Callable[[float], float]
    classifier: Callable[[int], Classifier]
    exportable: Segmenter | None

    @classmethod
    def of(cls, model: Segmenter) -> "Trained":
        def classifier(points: int) -> Classifier:
            return BlockClassifier(model, capacity_for(points))

        return cls(model.design, arrays_of(model, "model"), lambda _: model.design.voxel_size, classifier, model)


def check_replaceable(folder: Path, inputs: Sequence[Path]) -> None:
    """It must be new, or hold an earlier model and no input."""
    if (folder.exists() or folder.is_symlink()) and not _holds_model(folder):
        raise Refusal(folder, "it is not a saved model, and saving would replace it; choose another --out")
    for file in inputs:
        if file.resolve().is_relative_to(folder.resolve()):
            raise Refusal(file, "saving the model could delete it; choose another --out")


def save_model(folder: Path, model: Segmenter) -> None:
    settings = {"version": _VERSION, "design": dataclasses.asdict(model.design), "capacities": nn.get_capacities(model)}
    write_archive(folder / MODEL_FILE, settings, arrays_of(model, "model"))
    earlier.remove_from(folder)


def load_model(folder: Path) -> Trained:
    if not _holds_model(folder):
        inner = f"; did you mean {folder / 'model'}?" if _holds_model(folder / "model") else ""
        raise Refusal(folder, f"not a saved model{inner}" if folder.exists() else "no such model")
    with _as_damage(folder):
        trained = _read(folder) if (folder / MODEL_FILE).exists() else _read_earlier(folder)
        if not all(np.isfinite(array).all() for array in trained.arrays.values()):
            raise ValueError("its weights are not finite")
    return trained


def _holds_model(folder: Path) -> bool:
    return (folder / MODEL_FILE).is_file() or earlier.is_saved_in(folder)


def _read(folder: Path) -> Trained:
    settings, arrays = read_archive(folder / MODEL_FILE)
    if settings["version"] != _VERSION:
        raise Refusal(folder, f"its format is version {settings['version']}, which needs a later sparsejax")
    design = Design.from_json(settings["design"])
    model = nnx.eval_shape(lambda: Segmenter(design, nnx.Rngs(0)))
    fill(model, "model", arrays)
    nn.set_capacities(model, settings["capacities"])
    model.eval()
    return Trained.of(model)


def _read_earlier(folder: Path) -> Trained:
    old = earlier.OldSegmenter(folder)
    return Trained(Design.from_json(old.design), old.arrays, old.voxel_size, lambda _: old.classifier, None)


@contextlib.contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # zipfile, NumPy and Orbax's storage layers have no common exception
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise Refusal(folder, f"the saved model is damaged ({cause})") from None
