"""What a backend is: a table from kernels to the functions that run them."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax import lax

Tiles = tuple[tuple[str, Hashable], ...]  # the arguments of `gpu_tiles` by name: sizes, and a table once it is read
Precision = tuple[lax.Precision, lax.Precision] | lax.DotAlgorithm | lax.DotAlgorithmPreset | None

# `function(call, *operands, **parameters)`. A kernel's function in `backends.reference` defines it, and is its key
# in every table. The other backends' functions have the same signature.
KernelFunction = Callable[..., Any]
Table = Mapping[KernelFunction, KernelFunction]


class Call(NamedTuple):
    """What is known of one use of a kernel when its program is lowered."""

    platform: str  # "cpu", "cuda" or "other"
    exporting: bool  # by `jax.export`
    dtype: np.dtype  # of the first operand
    precision: Precision
    tiles: Tiles
    results: Any  # a pytree of `jax.ShapeDtypeStruct`, for one sample


class Surprise(str):
    """A reason why a backend cannot run where people expect it to. A call that gets `xla` instead warns."""


class Declined(Exception):
    """Raised by a backend's function, while it is traced, to leave this call to the backend's fallback.

    A user who named the backend is told the reason. Leave that out only where the fallback is as good.
    """


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Backend:
    """One way to run kernels.

    Attributes:
        name: what users pass as `backend=`.
        why_unavailable: the reason why it cannot run a call, or for `None` anything on this machine; else `None`.
        kernels: returns the table. It is first called when a program needs it, so it may import heavy packages.
        fallback: runs the kernels that are not in the table. After the last fallback comes the kernel's definition.
        runs_on: describes the hardware, for `backend_status`.
        automatic: whether a call that names no backend may get this one.
        takes_batches: whether its functions do well under `jax.vmap`. Otherwise they are looped over the samples.
        forward_mode: whether it always runs as inside `forward_mode()`.
    """

    name: str
    why_unavailable: Callable[[Call | None], str | None]
    kernels: Callable[[], Table]
    fallback: "Backend | None"
    runs_on: Callable[[], str] = lambda: "any platform"
    automatic: bool = False
    takes_batches: bool = False
    forward_mode: bool = False

    def __repr__(self) -> str:
        return f"Backend({self.name!r})"


def always_available(call: Call | None) -> None:
    return None


def why_not_custom_kernels(call: Call) -> str | None:
    """What stops any backend whose kernels are not made of XLA's own operations."""
    if call.exporting:
        return "its kernels cannot be stored by jax.export"
    if isinstance(call.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return f"it has no kernels for precision={call.precision}"
    return None
