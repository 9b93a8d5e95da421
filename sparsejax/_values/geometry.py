"""The static side of a window: its arguments, output extents and the most sites it can generate."""

import math

import numpy as np

from sparsejax._core import arguments, limits
from sparsejax._core.arguments import INT32_MAX, Ints
from sparsejax._core.ledger import Source
from sparsejax._core.window import GEOMETRY_LIMIT, Window
from sparsejax._values.grid import Grid, grid_source


def make_window(ndim: int, kernel_size: Ints, stride: Ints = 1, padding: Ints = 0, dilation: Ints = 1) -> Window:
    window = Window(
        arguments.per_axis("kernel_size", kernel_size, ndim, 1, GEOMETRY_LIMIT),
        arguments.per_axis("stride", stride, ndim, 1, GEOMETRY_LIMIT),
        arguments.per_axis("padding", padding, ndim, 0, GEOMETRY_LIMIT),
        arguments.per_axis("dilation", dilation, ndim, 1, GEOMETRY_LIMIT),
    )
    if any(d * (k - 1) > GEOMETRY_LIMIT for k, _, _, d in window.axes()):
        raise ValueError(f"kernel_size={kernel_size} with dilation={dilation} spans more than 2^28 cells")
    return window


def submanifold_window(ndim: int, kernel_size: Ints, dilation: Ints) -> Window:
    window = make_window(ndim, kernel_size, dilation=dilation)
    limits.check_taps("kernel_size", window.kernel_size)
    return window._replace(padding=tuple(d * ((k - 1) // 2) for k, _, _, d in window.axes()))


def centre_tap(window: Window) -> int:
    """The tap of a submanifold window that lies on the output site itself."""
    return int(np.ravel_multi_index([(size - 1) // 2 for size in window.kernel_size], window.kernel_size))


def make_output_padding(ndim: int, output_padding: Ints) -> tuple[int, ...]:
    return arguments.per_axis("output_padding", output_padding, ndim, 0, GEOMETRY_LIMIT)


def output_shape(
    shape: tuple[int, ...] | None, window: Window, transposed: bool, output_padding: tuple[int, ...]
) -> tuple[int, ...] | None:
    if shape is None:
        return None
    result = tuple(
        (n - 1) * s - 2 * p + d * (k - 1) + 1 + extra if transposed else (n + 2 * p - d * (k - 1) - 1) // s + 1
        for n, (k, s, p, d), extra in zip(shape, window.axes(), output_padding, strict=True)
    )
    if not all(1 <= n <= INT32_MAX for n in result):
        raise ValueError(
            f"spatial_shape={shape} with {describe(window)} gives the output extent {result}; "
            "each must be from 1 to 2^31 - 1"
        )
    return result


def describe(window: Window) -> str:
    return ", ".join(f"{name}={value}" for name, value in window._asdict().items())


def site_bound(grid: Grid, window: Window, transposed: bool, out_shape: tuple[int, ...] | None) -> int:
    bound = grid.capacity * math.prod(window.reach(transposed))
    return bound if out_shape is None else min(bound, grid.batch_size * math.prod(out_shape))


def window_source(
    grid: Grid, window: Window, transposed: bool, out_shape: tuple[int, ...] | None, *deciding: object
) -> Source:
    """For the sites that a window generates from the grid."""
    bound, reach = site_bound(grid, window, transposed, out_shape), math.prod(window.reach(transposed))
    return grid_source(grid, *deciding)._replace(bound=bound, reach=reach)
