"""Brings a layer's traced counts to the host, out of any transformation, once for each mapped sample."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.custom_batching import custom_vmap

T = TypeVar("T")


def note_when_used(note: Callable[..., None], counts: Any, result: T) -> T:
    """With no side effect: the call is tied to the indices of `result`, which is otherwise returned as it is."""
    on_host = functools.partial(_for_each_mapped, note)
    zero = jax.pure_callback(on_host, jax.ShapeDtypeStruct((), np.int32), counts, vmap_method="expand_dims")
    return jax.tree.map(lambda leaf: leaf + zero if leaf.dtype == np.int32 else leaf, result)


def note_when_run(note: Callable[..., None], counts: Any) -> None:
    """`jax.debug.callback`, but with one call for a whole `vmap`, since a sharded one cannot be unrolled."""

    def on_host(counts: Any) -> None:
        _for_each_mapped(note, counts)

    @custom_vmap
    def send(counts: Any) -> None:
        jax.debug.callback(on_host, counts)

    @send.def_vmap
    def send_all(size: int, mapped: list[Any], counts: Any) -> tuple[None, None]:
        send(jax.tree.map(lambda each, is_mapped: each if is_mapped else each[None], counts, mapped[0]))
        return None, None

    send(counts)


def _for_each_mapped(note: Callable[..., None], counts: Any) -> np.ndarray:
    """On the host. Each `vmap` has given every array a leading axis, of size 1 if it is not mapped."""
    counts = jax.tree.map(np.asarray, counts)
    mapped = np.broadcast_shapes(counts[0].shape, counts[1].shape[:-1], *(each.shape for each in counts[2]))
    for place in np.ndindex(mapped):
        note(*jax.tree.map(functools.partial(_at, place), counts))
    return np.zeros(mapped, np.int32)


def _at(place: tuple[int, ...], array: np.ndarray) -> np.ndarray:
    return array[tuple(index % size for index, size in zip(place, array.shape, strict=False))]
