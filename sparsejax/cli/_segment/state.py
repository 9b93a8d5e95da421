"""NNX state as the named arrays of an archive, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sparsejax._store.archives import Arrays

Settings = dict[str, Any]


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
