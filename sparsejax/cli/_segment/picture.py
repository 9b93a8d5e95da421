"""Draws a classified cloud from above and from the side, with its labels and the errors."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sparsejax._store.drafts import whole_file
from sparsejax.lidar._gaps import located
from sparsejax.lidar._scan import NO_CODE, Scan

_MOST_POINTS = 2_000_000  # in a view
_MOST_PIXELS = 700  # along a view
_MOST_LISTED = 40  # classes in the legend
_GREY, _RIGHT, _WRONG = "0.88", "0.6", "red"
_LAS_COLOURS = {2: "#c9a66b", 3: "#b5e07a", 4: "#63b94c", 5: "#1e7a34", 6: "#d9622b", 9: "#3b82d6"}


class _View(NamedTuple):
    rows: np.ndarray  # [height, width]; the point that each pixel shows, or -1
    extent: tuple[float, float, float, float]  # in metres


def draw(path: Path, scan: Scan, seen: np.ndarray, codes: np.ndarray, truth: np.ndarray, wrong: np.ndarray) -> None:
    """Shows the points that are `seen`. All arrays are `[N]`, and `truth` is `NO_CODE` where there is no label."""
    top, side, strip = _views(scan, seen if seen.any() else located(scan))
    classes = {"classified": codes} | ({"labels": truth} if (truth != NO_CODE).any() else {})
    visible = np.concatenate([view.rows[view.rows >= 0] for view in (top, side)])
    shown = np.unique([values[visible] for values in classes.values()])
    colours = _colours(shown, scan.format == "las")
    verdicts = np.array([to_rgba(colour) for colour in (_GREY, _RIGHT, _WRONG)])

    def paint(title: str, rows: np.ndarray) -> np.ndarray:
        if title == "errors":
            return verdicts[(truth[rows] != NO_CODE).astype(int) + wrong[rows]]
        return colours[np.searchsorted(shown, classes[title][rows])]

    titles = [*classes, *(["errors"] if "labels" in classes else [])]
    figure = Figure(figsize=(width := 5 * len(titles) + 2, 8))
    panels = figure.subplots(2, len(titles), squeeze=False, height_ratios=[2.2, 1])
    # A layout engine would take as long as the drawing.
    figure.subplots_adjust(0.6 / width, 0.07, 1 - 1.4 / width, 0.91, wspace=0.12, hspace=0.2)
    for title, (above, beside) in zip(titles, panels.T, strict=True):
        for axes, view in ((above, top), (beside, side)):
            image = np.ones((*view.rows.shape, 4))
            image[view.rows >= 0] = paint(title, view.rows[view.rows >= 0])
            axes.imshow(image, origin="lower", extent=view.extent, interpolation="nearest")
        for edge in strip:
            above.axhline(edge, color="black", linewidth=0.6, linestyle="--")
        above.set_title(title)
        beside.set(title="between the dashed lines, from the side", xlabel="metres", aspect="auto")
    legend = {"none" if code == NO_CODE else str(code): colour for code, colour in zip(shown, colours, strict=True)}
    legend = dict(list(legend.items())[:_MOST_LISTED])
    legend |= {"right": _RIGHT, "wrong": _WRONG} if "errors" in titles else {}
    figure.legend([Patch(color=colour) for colour in legend.values()], legend, title="class", loc="upper right")
    # The font has few scripts, and a name may hold bytes that are no text at all.
    figure.suptitle(scan.path.name.encode("latin-1", "replace").decode("latin-1"), parse_math=False)
    with whole_file(path) as file:
        figure.savefig(file, format="png", dpi=110, pil_kwargs={"compress_level": 2})


def _views(scan: Scan, shown: np.ndarray) -> tuple[_View, _View, tuple[float, float]]:
    """From above, from the side, and the edges in y of the strip that the second one shows."""
    if not shown.any():
        blank = _View(np.full((1, 1), -1), (0, 1, 0, 1))
        return blank, blank, (0, 1)
    rows = _thinned(shown)
    points = scan.stored[rows] * scan.step_in_metres
    corner = points.min(0)
    x, y, z = (points - corner).T
    middle, half = float(np.quantile(y, 0.5, method="nearest")), max(min(y.max() / 12, 10), 0.5)
    ends = sorted((corner[1] + middle + way * half) / scan.step_in_metres[1] for way in (-1, 1))
    inside = _thinned(shown & (scan.stored[:, 1] >= ends[0]) & (scan.stored[:, 1] <= ends[1]))
    side = _side_view(inside, scan.stored[inside] * scan.step_in_metres - corner)
    return _view(rows, x, y, z), side, (middle - half, middle + half)


def _side_view(rows: np.ndarray, points: np.ndarray) -> _View:
    """Heights are stretched to fill the panel. Stray echoes from far above or below would flatten the rest."""
    low, high = np.quantile(points[:, 2], [0.001, 0.999], method="nearest")
    near = abs(points[:, 2] - (low + high) / 2) <= high - low
    along, depth, height = points[near].T
    stretch = max(1, 0.4 * np.ptp(along) / max(np.ptp(height), 1))
    shown, (left, right, bottom, top) = _view(rows[near], along, height * stretch, -depth)
    return _View(shown, (left, right, bottom / stretch, top / stretch))


def _thinned(shown: np.ndarray) -> np.ndarray:
    step = shown.sum() // _MOST_POINTS + 1
    return np.flatnonzero(shown)[::step].copy()


def _view(rows: np.ndarray, right: np.ndarray, up: np.ndarray, nearness: np.ndarray) -> _View:
    """Each pixel shows its nearest point. Pixels are large enough that few of them stay empty."""
    (left, width), (bottom, height) = ((axis.min(), np.ptp(axis)) for axis in (right, up))
    pixel = max(max(width, height) / _MOST_PIXELS, min(1.8 * np.sqrt(width * height / len(rows)), width / 100), 1e-3)
    order = np.argsort(nearness)
    line, column = ((up[order] - bottom) / pixel).astype(int), ((right[order] - left) / pixel).astype(int)
    nearest = np.full((line.max() + 1, column.max() + 1), -1)
    np.maximum.at(nearest, (line, column), np.arange(len(rows)))
    extent = (left, left + pixel * nearest.shape[1], bottom, bottom + pixel * nearest.shape[0])
    return _View(np.where(nearest >= 0, rows[order][nearest], -1), extent)


def _colours(codes: np.ndarray, is_las: bool) -> np.ndarray:
    """`[classes, 4]`. The usual LAS classes have their usual colours."""
    usual = {NO_CODE: _GREY} | (_LAS_COLOURS if is_las else {})
    others = [code for code in codes.tolist() if code not in usual]
    palette = colormaps["cool" if is_las else "turbo"](np.linspace(0.05, 0.95, len(others)))
    chosen = dict(zip(others, map(tuple, palette), strict=True)) | usual
    return np.array([to_rgba(chosen[code]) for code in codes.tolist()]).reshape(-1, 4)
