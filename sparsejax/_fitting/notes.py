"""The notes of a run, as one small array: int32 `[n, 5]`, in the order in which they were made.

`ledger.Column` names the columns. A row of zeros says nothing, so it serves as padding.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core import jax_compat
from sparsejax._core.ledger import Column

WIDTH = len(Column)


def joined(parts: Sequence[jax.Array]) -> jax.Array:
    """Of arrays `[..., 5]`, whose leading axes come from `vmap`, `scan` or `shard_map`."""
    with jax_compat.on_mesh_of(parts):
        rows = [jax_compat.replicated(part).reshape(-1, WIDTH) for part in parts]
        return jax_compat.vary_fully(jnp.concatenate([np.zeros((1, WIDTH), np.int32), *rows]))


def condensed(notes: jax.Array, requests: int) -> jax.Array:
    """`[1 + 2 * requests, 5]`, which says all that matters in any number of notes. It is itself a list of notes.

    The first row is the first fault, since later ones may only follow from it. Then come, for each request, the note
    with the most rows needed, and then for each the note with the most for each active row of its input.
    """
    with jax_compat.on_mesh_of(notes):
        needed, active = notes[:, Column.VALUE], notes[:, Column.ACTIVE]
        share = jnp.maximum(needed, 1).astype(np.float32) / jnp.maximum(active, 1).astype(np.float32)
        is_its_own = notes[None, :, Column.REQUEST] == np.arange(requests, dtype=np.int32)[:, None]

        def greatest(values: jax.Array) -> jax.Array:
            found = notes[jnp.where(is_its_own, values[None], -1).argmax(1)]
            without_fault = np.arange(WIDTH) != Column.KIND
            return jnp.where(is_its_own.any(1)[:, None] & without_fault[None], found, 0)

        first_fault = notes[(notes[:, Column.KIND] != 0).argmax()[None]]
        return jnp.concatenate([first_fault, greatest(needed), greatest(jnp.where(active > 0, share, 0))])
