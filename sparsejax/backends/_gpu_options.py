"""What the GPU backends need to know of the machine and from the caller. Imports no GPU package."""

import importlib.metadata
import re
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from sparsejax._core import jax_compat

Tiles = tuple[tuple[str, int], ...]

# jax-triton reaches into the internals of both JAX and Triton, so each release fits few of theirs.
TRITON_VERSIONS = {"jax": "0.11.2", "triton": "3.6.0", "jax-triton": "0.3.1"}

_SIZES = (16, 32, 64, 128, 256)
_TILE_CHOICES = {
    "rows": _SIZES,
    "inputs": _SIZES,
    "outputs": _SIZES,
    "warps": (1, 2, 4, 8, 16),
    "stages": tuple(range(1, 9)),
    "splits": tuple(range(1, 65)),
}
_CAPABILITIES = {
    "A100|A30": 80,
    "A10G?|RTX 30[0-9]0": 86,
    "L4|L40S?|RTX 40[0-9]0": 89,
    "G?H[12]00": 90,
    "G?B[23]00": 100,
}
_tiles = jax_compat.Setting[Tiles](())


@contextmanager
def gpu_tiles(
    *,
    rows: int | None = None,
    inputs: int | None = None,
    outputs: int | None = None,
    warps: int | None = None,
    stages: int | None = None,
    splits: int | None = None,
) -> Iterator[None]:
    """Overrides the GPU kernels' tile sizes, in both passes. It is part of `jit`'s cache key.

    Args:
        rows, inputs, outputs: a program's rows or pairs, and its channels; powers of two from 16 to 256.
        warps: a power of two up to 16.
        stages: of the load pipeline, up to 8.
        splits: into how many partial sums a tile's taps, or a tap's pairs, are cut; up to 64.
    """
    values = zip(_TILE_CHOICES, (rows, inputs, outputs, warps, stages, splits), strict=True)
    given = {name: value for name, value in values if value is not None}
    for name, value in given.items():
        choices = _TILE_CHOICES[name]
        if type(value) is not int or value not in choices:
            allowed = f"one of {choices}" if len(choices) < 8 else f"from 1 to {choices[-1]}"
            raise ValueError(f"{name} must be an int, {allowed}; got {value!r}")
    with _tiles.set_to(tuple(sorted((dict(_tiles.value) | given).items()))):
        yield


def requested_tiles() -> Tiles:
    return _tiles.value


def compute_capability() -> int | None:
    """That of the abstract device being compiled for, or else of this machine's first NVIDIA GPU: 90 for sm_90."""
    if (kind := jax_compat.abstract_device_kind()) is not None:
        for pattern, capability in _CAPABILITIES.items():
            if re.search(rf"\b({pattern})\b", kind):
                return capability
    try:
        return round(10 * float(jax.devices("cuda")[0].compute_capability))
    except RuntimeError:
        return None


def triton_problem() -> str | None:
    installed = {}
    for package in TRITON_VERSIONS:
        try:
            installed[package] = importlib.metadata.version(package).split("+")[0]
        except importlib.metadata.PackageNotFoundError:
            installed[package] = "missing"
    if installed == TRITON_VERSIONS:
        return None
    wanted, found = (", ".join(map(" ".join, each.items())) for each in (TRITON_VERSIONS, installed))
    return f"it needs {wanted} (the extra `triton`, on Python 3.12 or later), but found {found}"
