"""NNX state and its settings in one file: an `.npz` with no pickle in it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sparsejax._store.drafts import whole_file

Arrays = dict[str, np.ndarray]
Settings = dict[str, Any]


def write_archive(path: Path, settings: Settings, arrays: Arrays) -> None:
    with whole_file(path) as file:
        np.savez(file, allow_pickle=False, settings=json.dumps(settings), **arrays)


def read_archive(path: Path) -> tuple[Settings, Arrays]:
    with np.load(path) as file:
        arrays = dict(file)
    return json.loads(str(arrays.pop("settings"))), arrays


def arrays_of(node: object, prefix: str) -> Arrays:
    """The variables of an NNX object, by `prefix` and their dotted paths."""
    flat = nnx.to_flat_state(nnx.state(node))
    return {_name(prefix, path): np.asarray(variable.get_value()) for path, variable in flat}


def fill(node: object, prefix: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Undoes `arrays_of`, in place. The object may come from `nnx.eval_shape`."""
    state = nnx.state(node)
    for path, variable in nnx.to_flat_state(state):
        name, wanted = _name(prefix, path), variable.get_value()
        if name not in arrays or arrays[name].shape != wanted.shape:
            raise ValueError(f"it has no {name} of shape {list(wanted.shape)}")
        variable.set_value(jax.device_put(arrays[name].astype(jnp.dtype(wanted.dtype))))
    nnx.update(node, state)


def _name(prefix: str, path: tuple[object, ...]) -> str:
    return ".".join([prefix, *map(str, path)])
