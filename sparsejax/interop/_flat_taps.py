"""MinkowskiEngine and TorchSparse store a window as one axis of taps: their order, and where the window lies."""

import math
from collections.abc import Sized

import jax
import numpy as np

from sparsejax._core import arguments
from sparsejax._core.arguments import Ints
from sparsejax._core.window import Window
from sparsejax._values.make_grid import MOST_AXES

FLAT_SOURCES = ("minkowski", "torchsparse")
# TorchSparse's values of `kmap_mode`. They order the taps alike, and place the window differently.
ON_THE_FLY, HASHMAP = "hashmap_on_the_fly", "hashmap"


def unflattened(weight: jax.Array | np.ndarray, source: str, kernel_size: Ints | None) -> jax.Array | np.ndarray:
    """`[taps, I, O]`, one tap's `[I, O]` or a channelwise `[taps, C]`, as `[*window, I // groups, O]`."""
    if weight.ndim not in (2, 3):
        raise ValueError(f"weight from {source} must be [taps, I, O] or [I, O]; got shape {list(weight.shape)}")
    window = _window(weight.shape[0] if weight.ndim == 3 else 1, kernel_size)
    taps = math.prod(window)
    flat = weight
    if weight.ndim == 2:
        flat = weight[:, None] if source == "minkowski" and taps > 1 else weight[None]
    if len(flat) != taps:
        raise ValueError(f"kernel_size={window} has {taps} taps, but weight has shape {list(weight.shape)}")
    if source == "torchsparse" and taps % 2 == 0:
        return flat.reshape(*window, *flat.shape[1:])
    # The first axis varies fastest.
    axes = len(window)
    return flat.reshape(*window[::-1], *flat.shape[1:]).transpose(*reversed(range(axes)), axes, axes + 1)


def _window(taps: int, kernel_size: Ints | None) -> tuple[int, ...]:
    if kernel_size is None:
        kernel_size = round(taps ** (1 / 3))
        if not taps or kernel_size**3 != taps:
            raise ValueError(f"kernel_size must be given, since weight has {taps} taps, which are not a cube")
    axes = len(kernel_size) if isinstance(kernel_size, Sized) and np.ndim(kernel_size) else 3
    if not 1 <= axes <= MOST_AXES:
        raise ValueError(f"kernel_size must have 1 to {MOST_AXES} axes; got {kernel_size!r}")
    return arguments.per_axis("kernel_size", kernel_size, axes, 1)


def check_unshifted(name: str, source: str, layout: str | None, window: Window, submanifold: bool) -> None:
    """Refuses a layer whose taps would meet other sites than they did in `source`."""
    padding = _padding_in(source, layout, window)
    if padding == window.padding:
        return
    cure = f"build it with padding={padding}"
    if submanifold:
        cure = f"use nn.SparseConv{len(padding)}d with padding={padding}, and call it with out_grid=x.grid"
    if layout == ON_THE_FLY and _padding_in(source, HASHMAP, window) == window.padding:
        cure += f". If it was trained with kmap_mode={HASHMAP!r} or before TorchSparse 2.1, pass layout={HASHMAP!r}"
    raise ValueError(
        f"{name} would be shifted: from source={source!r} a window of size {window.kernel_size} has padding={padding}, "
        f"but this {'submanifold ' * submanifold}layer has padding={window.padding}; {cure}"
    )


def _padding_in(source: str, layout: str | None, window: Window) -> tuple[int, ...]:
    """The padding that `source` gives this window, which is the window's own on an axis where its user chooses."""
    if layout == ON_THE_FLY and set(window.stride) == {1} and math.prod(window.kernel_size) % 2 == 0:
        return (0,) * len(window.stride)  # on its odd axes too

    def on_axis(size: int, stride: int, padding: int, dilation: int) -> int:
        centred = dilation * ((size - 1) // 2)
        if source == "minkowski":
            return centred if size % 2 else 0
        return centred if layout == HASHMAP or (stride == 1 and size % 2) else padding

    return tuple(on_axis(*axis) for axis in window.axes())
