"""Saves and loads a model with Orbax. Capacities are not arrays, so they go with the settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import orbax.checkpoint as ocp
from flax import nnx
from scans import ScanError

from sparsejax import nn

Model = TypeVar("Model", bound=nnx.Module)


def check_replaceable(path: Path, inputs: list[Path]) -> None:
    """Saving deletes `path`, so it must be new or hold an earlier model and no input."""
    if path.exists() and not (path / "settings" / "metadata").is_file():
        raise ScanError(path, "it is not a saved model, and saving would replace it; choose another --out")
    for file in inputs:
        if file.resolve().is_relative_to(path.resolve()):
            raise ScanError(file, "saving the model would delete it; choose another --out")


def save_model(path: Path, model: nnx.Module, settings: dict[str, Any]) -> None:
    contents = ocp.args.Composite(
        state=ocp.args.StandardSave(nnx.to_pure_dict(nnx.state(model))),
        settings=ocp.args.JsonSave({"version": 1, "model": settings, "capacities": nn.get_capacities(model)}),
    )
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(path.resolve(), contents, force=True)


def load_model(path: Path, build: Callable[..., Model]) -> Model:
    """Fills `build(**settings)` with what `save_model` wrote."""
    if not (path / "settings" / "metadata").is_file():
        raise ScanError(path, "not a saved model" if path.exists() else "no such model")
    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            saved = checkpointer.restore(path.resolve(), ocp.args.Composite(settings=ocp.args.JsonRestore())).settings
            model = build(**saved["model"])
            state = nnx.state(model)
            wanted = ocp.args.Composite(state=ocp.args.StandardRestore(nnx.to_pure_dict(state)))
            nnx.replace_by_pure_dict(state, checkpointer.restore(path.resolve(), wanted).state)
    except Exception as error:  # Orbax passes on whatever its storage layers raise
        raise ScanError(path, f"the saved model is damaged ({str(error)[:200]})") from None
    nnx.update(model, state)
    return nn.set_capacities(model, saved["capacities"])
