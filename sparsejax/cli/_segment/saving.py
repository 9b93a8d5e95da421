"""The folder `model/`. One file holds all of a model, so that one rename replaces it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from flax import nnx

from sparsejax import nn
from sparsejax._migrate import segmenter as earlier
from sparsejax._migrate import segmenter_archives
from sparsejax._store.archives import Arrays, Damaged, Format, LaterVersion
from sparsejax._store.drafts import whole_file
from sparsejax._store.folders import ModelFolders
from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.network import Segmenter
from sparsejax.cli._segment.prediction import BlockClassifier, Classifier, capacity_for
from sparsejax.cli._segment.state import Settings, arrays_of, fill

MODEL_FILE = "segmenter.npz"
_FOLDERS = ModelFolders(MODEL_FILE, Format[Settings]("sparsejax.segmenter", 4), earlier)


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
    """It must be new or empty, or hold an earlier model and no input."""
    try:
        _FOLDERS.check_replaceable(folder)
    except FileExistsError:
        raise Refusal(folder, "it is not a saved model, and saving would replace it; choose another --out") from None
    except LaterVersion as error:
        raise Refusal(folder, f"{error}, or choose another --out") from None
    for file in inputs:
        if file.resolve().is_relative_to(folder.resolve()):
            raise Refusal(file, "saving the model could delete it; choose another --out")


def keep_earlier_model(folder: Path) -> Path | None:
    """Copies the model that is there, if any, to the first free one of `<folder>.1`, `<folder>.2` and so on."""
    if not _FOLDERS.holds_model(folder):
        return None
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (kept := folder.with_name(f"{folder.name}.{number}")).mkdir()
            break
    for file in [folder / MODEL_FILE] if (folder / MODEL_FILE).exists() else earlier.files_in(folder):
        with whole_file(kept / file.relative_to(folder)) as copy:
            copy.write(file.read_bytes())
    return kept


def save_model(folder: Path, model: Segmenter) -> None:
    settings = {"design": dataclasses.asdict(model.design), "capacities": nn.get_capacities(model)}
    if not _is_finite(arrays := arrays_of(model, "model")):  # it would not load, and the earlier one would be gone
        raise Refusal("--train", "the trained weights are not finite, so the model is not saved")
    _FOLDERS.write(folder, settings, arrays)


def load_model(folder: Path) -> Trained:
    if not _FOLDERS.holds_model(folder):
        inner = f"; did you mean {folder / 'model'}?" if _FOLDERS.holds_model(folder / "model") else ""
        raise Refusal(folder, f"not a saved model{inner}" if folder.exists() else "no such model")
    try:
        trained = _FOLDERS.read(folder, _read, _read_earlier)
    except Damaged as error:
        raise Refusal(folder, f"the saved model is damaged ({error})") from None
    except LaterVersion as error:
        raise Refusal(folder, error) from None
    if not _is_finite(trained.arrays):
        raise Refusal(folder, "the saved model is damaged (its weights are not finite)")
    return trained


def _is_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())


def _read(file: Path) -> Trained:
    contents: tuple[Settings, Arrays] = segmenter_archives.read_model(file) or _FOLDERS.format.read(file)
    settings, arrays = contents
    design = Design.from_json(settings["design"])
    model = nnx.eval_shape(lambda: Segmenter(design, nnx.Rngs(0)))
    fill(model, "model", arrays)
    nn.set_capacities(model, settings["capacities"])
    model.eval()
    return Trained.of(model)


def _read_earlier(folder: Path) -> Trained:
    old = earlier.OldSegmenter(folder)
    return Trained(Design.from_json(old.design), old.arrays, old.voxel_size, lambda _: old.classifier, None)
