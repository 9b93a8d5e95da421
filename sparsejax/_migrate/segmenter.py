"""A `model/` folder of format version 1: an Orbax checkpoint, whose voxel size is in each scan's own unit."""

import contextlib
import json
import shutil
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from sparsejax import nn
from sparsejax._migrate.orbax_arrays import read_arrays
from sparsejax._migrate.segmenter_archives import EARLIER_DESIGN
from sparsejax._migrate.segmenter_windows import Classifier, Network

# Version 2 has this many features for a voxel and for a point.
_VOXEL_FEATURES, _POINT_FEATURES = 11, 7
# Where it has the like of each old feature: 1, the height, that in the voxel, intensity, and two flags.
_NEW_PLACES = [0, 10, 3, 5, 6, 7]


def is_saved_in(folder: Path) -> bool:
    """Any other program's Orbax checkpoint may have the same files, and must not be replaced."""
    if (path := folder / "settings" / "metadata").is_file():
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            saved = json.loads(path.read_bytes())
            return saved["version"] == 1 and set(saved["model"]) >= {"classes", "voxel_size", "widths", "voxels"}
    return False


def is_leftover(name: str) -> bool:
    """None is known by its name alone, since Orbax's names are any program's."""
    return False


def files_in(folder: Path) -> list[Path]:
    """Those of an old model. Its settings, which make the folder a model, come last."""
    found = [folder / "_CHECKPOINT_METADATA", *sorted((folder / "state").rglob("*")), folder / "settings" / "metadata"]
    return [path for path in found if path.is_file()]


def remove_from(folder: Path) -> None:
    """Deletes an old model if one is there, and no other file. After a kill, its settings still show the rest."""
    if is_saved_in(folder):
        shutil.rmtree(folder / "state", ignore_errors=True)
        for name in ("_CHECKPOINT_METADATA", "commit_success.txt", "settings/commit_success.txt", "settings/metadata"):
            (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (folder / "settings").rmdir()


class OldSegmenter:
    """All that the command needs of an old model.

    Attributes:
        design: as later versions store it.
        arrays: those of a version 2 network that computes nearly the same, from which fine-tuning starts.
        classifier: predicts as the model did when it was saved. The arrays alone score up to 0.02 lower in mean IoU.
    """

    def __init__(self, folder: Path) -> None:
        saved = json.loads((folder / "settings" / "metadata").read_bytes())
        if saved.get("capacities") is None:
            raise ValueError("its settings have no capacities")
        network = nn.set_capacities(nnx.eval_shape(lambda: Network(**saved["model"])), saved["capacities"])
        _fill(network, read_arrays(folder / "state"))
        network.eval()
        self.design = {name: saved["model"][name] for name in ("classes", "voxel_size", "widths")}
        self.design |= {"merged": [], **EARLIER_DESIGN}
        self.arrays = _upgraded_arrays(network)
        self.classifier = Classifier(network)

    def voxel_size(self, metres_in_unit: float) -> float:
        """In metres, for scans in this unit."""
        return self.design["voxel_size"] * metres_in_unit


def _fill(network: Network, arrays: dict[str, np.ndarray]) -> None:
    state = nnx.state(network)
    variables = {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}
    if {name: each.shape for name, each in variables.items()} != {name: each.shape for name, each in arrays.items()}:
        raise ValueError("its arrays do not fit its settings")
    for name, variable in variables.items():
        variable.set_value(jax.device_put(arrays[name]))
    nnx.update(network, state)


def _upgraded_arrays(network: Network) -> dict[str, np.ndarray]:
    flat = nnx.to_flat_state(nnx.state(network))
    arrays = {".".join(["model", *map(str, path)]): np.asarray(variable.get_value()) for path, variable in flat}
    stem, head = arrays["model.unet.stem.conv.kernel"], arrays["model.unet.head.kernel"]
    width = stem.shape[-1]
    wider = np.zeros((*stem.shape[:3], _VOXEL_FEATURES, width), np.float32)
    wider[..., _NEW_PLACES, :] = stem
    return arrays | {
        "model.unet.stem.conv.kernel": wider,
        "model.unet.head.kernel": np.eye(width).reshape(1, 1, 1, width, width),
        "model.unet.head.bias": np.zeros(width),
        "model.head.point.kernel": np.zeros((_POINT_FEATURES, width)),
        "model.head.logits.kernel": head.reshape(width, -1),
        "model.head.logits.bias": arrays["model.unet.head.bias"],
    }
