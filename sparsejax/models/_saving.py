"""A saved model's folder: `model.json`, and the Orbax checkpoint that it names."""

import importlib
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import jax

from sparsejax import nn
from sparsejax.models._description import Arrays, Description, described, rebuilt
from sparsejax.models._recording import KINDS

_FORMAT, _VERSION = "sparsejax.models", 1
_MANIFEST = "model.json"
_STATE = re.compile(r"state-[0-9a-f]{32}")


def save(model: nn.SparseModule, path: str | os.PathLike[str]) -> None:
    """Writes a model to a folder, with Orbax: its arguments, state, capacities and training or evaluation mode.

    The model appears there whole or not at all. An earlier one is replaced only once the new one is complete, and no
    other file is deleted.

    Args:
        model: any network of `sparsejax.models`, also after `quant.quantize` or `nn.convert_sync_batchnorm`.
        path: a local folder that is new, empty or a saved model.

    Raises:
        TypeError: the model is of another class, or of a subclass.
        ValueError: the model has been changed in a way that `load` could not repeat, such as a head of another size.
        FileExistsError: something else is at `path`.
    """
    checkpointer, folder = _checkpointer(), _folder(path)
    if jax.process_count() > 1:
        raise NotImplementedError("save runs in one process; with several, give Orbax nnx.state(model)")
    description, arrays = described(model)
    with checkpointer:
        if folder.exists():
            earlier = _replaceable_state(folder)
            _write(folder, description, arrays, checkpointer)
            if earlier:
                shutil.rmtree(folder / earlier, ignore_errors=True)
            return
        draft = folder.with_name(f".saving-{uuid.uuid4().hex}")
        draft.mkdir(parents=True)
        try:
            _write(draft, description, arrays, checkpointer)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def load(path: str | os.PathLike[str]) -> Any:
    """The model that `save` wrote, on the default device. Nothing in the folder is run as code.

    Args:
        path: the folder.

    Raises:
        FileNotFoundError: nothing is at `path`.
        ValueError: it is not a saved model, is damaged, or was written by a later version of sparsejax.
    """
    checkpointer, folder = _checkpointer(), _folder(path)
    if not folder.exists():
        raise FileNotFoundError(f"there is no saved model at {folder}")
    if (manifest := _manifest(folder)) is None:
        raise ValueError(f"{folder} is not a saved model: it has no {_MANIFEST} from models.save")
    if (name := str(manifest.get("model"))) not in KINDS:
        raise ValueError(f"{folder} holds a model of the unknown class {name}; it may need a later sparsejax")
    try:
        with checkpointer:
            return rebuilt(manifest, checkpointer.restore(folder / _state_of(manifest)))
    except Exception as error:  # Orbax passes on whatever its storage layers raise
        raise ValueError(f"cannot load the model at {folder}: {type(error).__name__}: {str(error)[:500]}") from error


def _checkpointer() -> Any:
    try:
        orbax = importlib.import_module("orbax.checkpoint")
    except ImportError as error:
        raise ModuleNotFoundError(
            "models.save and models.load need Orbax: pip install orbax-checkpoint, or sparsejax's extra `orbax`",
            name="orbax",
        ) from error
    return orbax.Checkpointer(orbax.PyTreeCheckpointHandler())


def _folder(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path; got {type(path).__name__}")
    if not os.fspath(path) or "://" in os.fspath(path):
        raise ValueError(f"path must name a local folder; got {path!r}")
    return Path(path).resolve()  # Orbax takes no relative path


def _manifest(folder: Path) -> Description | None:
    """`None` unless `save` wrote it."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        return None
    if manifest.get("version") != _VERSION:
        raise ValueError(
            f"{folder} has format version {manifest.get('version')!r}, but this sparsejax reads version {_VERSION}; "
            "upgrade sparsejax"
        )
    return manifest


def _state_of(manifest: Description) -> str:
    """Only a name that `save` gives, since that folder may be deleted."""
    if not _STATE.fullmatch(name := str(manifest.get("state"))):
        raise ValueError(f"{_MANIFEST} is damaged: its state is {name!r}")
    return name


def _replaceable_state(folder: Path) -> str | None:
    """The checkpoint of the model that is there, or `None` if the folder has at most what a killed save left."""
    if manifest := _manifest(folder):
        return _state_of(manifest)
    if not folder.is_dir() or not all(_STATE.match(each.name) for each in folder.iterdir()):
        raise FileExistsError(f"{folder} exists and is not a saved model; choose another path")
    return None


def _write(folder: Path, description: Description, arrays: Arrays, checkpointer: Any) -> None:
    """Nothing that is there changes until the last step, which renames the manifest and so is atomic."""
    state = f"state-{uuid.uuid4().hex}"
    draft = folder / f"{state}.json"
    try:
        checkpointer.save(folder / state, dict(arrays))
        with draft.open("w", encoding="utf-8") as file:
            json.dump({"format": _FORMAT, "version": _VERSION, "state": state, **description}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / _MANIFEST)
    except BaseException:
        if (_manifest(folder) or {}).get("state") != state:  # an interrupt may come just after the rename
            draft.unlink(missing_ok=True)
            for unfinished in folder.glob(f"{state}*"):
                shutil.rmtree(unfinished, ignore_errors=True)
        raise
