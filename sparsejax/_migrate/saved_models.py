"""A folder of `models.save` at format version 1: `model.json`, and the Orbax checkpoint that it names."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from sparsejax._migrate.orbax_arrays import read_arrays

_MANIFEST = "model.json"
_STATE = re.compile(r"state-[0-9a-f]{32}")
_STATE_OR_DRAFT = re.compile(_STATE.pattern + r"(\.json|\.orbax-checkpoint-tmp(-\d+)?)?")
_BLOCK = re.compile(r"(en|de)coders\.\d+\.layers\.\d+|.*\.block\d+")  # how the paths of its arrays start


def is_saved_in(folder: Path) -> bool:
    return _manifest(folder) is not None


def is_leftover(name: str) -> bool:
    return bool(_STATE_OR_DRAFT.fullmatch(name))


def remove_from(folder: Path) -> None:
    if is_saved_in(folder):
        (folder / _MANIFEST).unlink(missing_ok=True)
    for path in folder.iterdir():
        if is_leftover(path.name) and path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif is_leftover(path.name):
            path.unlink(missing_ok=True)


def read(folder: Path) -> tuple[dict[str, object], dict[str, np.ndarray]]:
    """The description and the arrays, as version 2 has them."""
    manifest = json.loads((folder / _MANIFEST).read_bytes())
    if not _STATE.fullmatch(state := str(manifest.get("state"))):
        raise ValueError(f"its state is {state!r}")
    arrays = read_arrays(folder / state)
    _check_blocks(manifest["model"], manifest["arguments"], arrays)
    return {name: value for name, value in manifest.items() if name not in ("format", "version", "state")}, arrays


def _manifest(folder: Path) -> dict[str, object] | None:
    """`None` unless `models.save` wrote it."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    ours = isinstance(manifest, dict) and (manifest.get("format"), manifest.get("version")) == ("sparsejax.models", 1)
    return manifest if ours else None


def _check_blocks(model: str, arguments: Mapping[str, object], paths: Iterable[str]) -> None:
    """No checksum shows an edit, and the time to build a model grows with its blocks. Its widths cost nothing."""
    lists = cast(Mapping[str, Sequence[int]], arguments)
    if model == "UNet":
        blocks = int(cast(int, arguments["blocks"])) * (2 * len(lists["widths"]) - 1)
    elif model == "SpUNet":
        blocks = sum(lists["layers"][: len(lists["layers"]) // 2 if arguments["enc_mode"] else None])
    elif model == "PointTransformerV3":
        blocks = sum(lists["enc_depths"]) + (0 if arguments["enc_mode"] else sum(lists["dec_depths"]))
    else:
        return
    if blocks != (stored := len({found[0] for path in paths if (found := _BLOCK.match(path))})):
        raise ValueError(f"the arguments in {_MANIFEST} give {blocks} blocks, and the arrays {stored}")
