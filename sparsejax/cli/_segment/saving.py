"""The folder `model/`. One file holds all of a model, so that one rename replaces it."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from flax import nnx

from sparsejax import nn
from sparsejax.cli._segment import version_1
from sparsejax.cli._segment.archive import arrays_of, fill, read_archive, write_archive
from sparsejax.cli._segment.errors import Refusal
from sparsejax.cli._segment.network import Design, Segmenter
from sparsejax.lidar._drafts import draft_of

MODEL_FILE = "segmenter.npz"
_VERSION = 2


def check_replaceable(folder: Path, inputs: Sequence[Path]) -> None:
    """It must be new, or hold an earlier model and no input."""
    if (folder.exists() or folder.is_symlink()) and not _holds_model(folder):
        raise Refusal(folder, "it is not a saved model, and saving would replace it; choose another --out")
    for file in inputs:
        if file.resolve().is_relative_to(folder.resolve()):
            raise Refusal(file, "saving the model could delete it; choose another --out")


def save_model(folder: Path, model: Segmenter) -> None:
    settings = {"version": _VERSION, "design": dataclasses.asdict(model.design), "capacities": nn.get_capacities(model)}
    with contextlib.nullcontext(folder) if folder.exists() else draft_of(folder) as place:
        write_archive(place / MODEL_FILE, settings, arrays_of(model, "model"))
    if version_1.is_saved_in(folder):
        for name in version_1.FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
        for name in version_1.FILES:
            (folder / name).unlink(missing_ok=True)


def load_model(folder: Path) -> Segmenter | version_1.Segmenter:
    """In evaluation mode."""
    if not _holds_model(folder):
        inner = f"; did you mean {folder / 'model'}?" if _holds_model(folder / "model") else ""
        raise Refusal(folder, f"not a saved model{inner}" if folder.exists() else "no such model")
    with _as_damage(folder):
        model, capacities = _read(folder) if (folder / MODEL_FILE).exists() else version_1.read_model(folder)
        if capacities is None:
            raise ValueError("its settings have no capacities")
        nn.set_capacities(model, capacities)
        if not all(np.isfinite(array).all() for array in arrays_of(model, "model").values()):
            raise ValueError("its weights are not finite")
    model.eval()
    return model


def _holds_model(folder: Path) -> bool:
    return (folder / MODEL_FILE).is_file() or version_1.is_saved_in(folder)


def _read(folder: Path) -> tuple[Segmenter, dict[str, float] | None]:
    settings, arrays = read_archive(folder / MODEL_FILE)
    if settings["version"] != _VERSION:
        raise Refusal(folder, f"its format is version {settings['version']}, which needs a later sparsejax")
    design = Design.from_json(settings["design"])
    model = nnx.eval_shape(lambda: Segmenter(design, nnx.Rngs(0)))
    fill(model, "model", arrays)
    return model, settings.get("capacities")


@contextlib.contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # zipfile, NumPy and Orbax's storage layers have no common exception
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise Refusal(folder, f"the saved model is damaged ({cause})") from None
