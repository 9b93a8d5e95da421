"""Calls a handler in `csrc/ffi`."""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

ABSENT = np.zeros(0, np.int32)  # a handler takes an empty array for an operand or a result that is left out


def run(handler: str, results: Any, *operands: ArrayLike | None, **attributes: object) -> Any:
    """Returns a pytree of arrays shaped like `results`."""
    shapes, structure = jax.tree.flatten(results)
    # Under vmap a shared operand gets an axis of size 1, so it is never copied.
    function = jax.ffi.ffi_call(f"sparsejax_{handler}", shapes, vmap_method="expand_dims")
    return jax.tree.unflatten(
        structure, function(*(ABSENT if each is None else each for each in operands), **attributes)
    )
