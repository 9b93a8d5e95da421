"""Reads point clouds, and writes predictions beside them. Every problem is a `ScanError` of one line."""

import dataclasses
import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import laspy
import numpy as np

UNLABELLED = -1
_UNLABELLED_CODES = (0, 1)  # LAS: never classified, unclassified. SemanticKITTI: unlabelled, outlier.


class ScanError(Exception):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path}: {' '.join(str(cause).split())}")


@dataclasses.dataclass
class Scan:
    """One cloud, in its file's order. Attributes that the file lacks are constant."""

    path: Path
    points: np.ndarray  # float64 [N, 3]; z is up
    labels: np.ndarray  # [N]; class codes, or UNLABELLED
    intensity: np.ndarray  # [N]
    return_number: np.ndarray  # [N]; from 1
    returns: np.ndarray  # [N]; of the point's pulse
    las: Any = None


def make_scan(path: Path, points: np.ndarray, las: Any = None, **columns: np.ndarray) -> Scan:
    if not len(points):
        raise ScanError(path, "it holds no points")
    defaults = {"labels": UNLABELLED, "intensity": 0, "return_number": 1, "returns": 1}
    columns = {name: np.full(len(points), value) for name, value in defaults.items()} | columns
    for name, values in [("position", points), *columns.items()]:
        for row in np.nonzero(~np.isfinite(values))[0][:1]:
            raise ScanError(path, f"the {name} of point {row} is not finite")
    return Scan(path, points.astype(np.float64), las=las, **columns)


def read_scan(path: Path, columns: int | None = None) -> Scan:
    """Reads LAS, LAZ, `.npz`, or a raw `.bin` of `columns` float32 values a point, with its `.label` if any."""
    suffix = path.suffix.lower()
    data = _read_bytes(path)
    if suffix in (".las", ".laz"):
        return _read_las(path, data)
    if suffix == ".npz":
        return _read_npz(path, data)
    if suffix == ".bin":
        return _read_bin(path, data, columns)
    raise ScanError(path, "unknown format; expected .las, .laz, .bin or .npz")


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise ScanError(path, "no such file") from None
    except OSError as error:
        raise ScanError(path, error.strerror) from None
    if not data:
        raise ScanError(path, "the file is empty")
    return data


def _known(codes: np.ndarray) -> np.ndarray:
    return np.where(np.isin(codes, _UNLABELLED_CODES), UNLABELLED, codes.astype(np.int64))


def _read_las(path: Path, data: bytes) -> Scan:
    try:
        with laspy.open(io.BytesIO(data)) as reader:
            header = reader.header
            # laspy reads a file that ends between two points, or inside its header, as a shorter one.
            size = 0 if header.are_points_compressed else header.point_count * header.point_format.size
            if len(data) < header.offset_to_point_data + size:
                raise EOFError(f"its header promises at least {header.offset_to_point_data + size} bytes")
            las = reader.read()
    except Exception as error:  # laspy and its LAZ decoders have no common exception
        raise ScanError(path, f"cut off, or not a LAS file ({error})") from None
    return make_scan(
        path,
        las.xyz,
        las,
        labels=_known(np.asarray(las.classification)),
        intensity=np.asarray(las.intensity),
        return_number=np.asarray(las.return_number),
        returns=np.asarray(las.number_of_returns),
    )


def _read_npz(path: Path, data: bytes) -> Scan:
    if not zipfile.is_zipfile(io.BytesIO(data)):
        raise ScanError(path, "cut off, or not an .npz file")
    try:
        arrays = dict(np.load(io.BytesIO(data)))
    except Exception as error:  # from zipfile, zlib or NumPy
        raise ScanError(path, f"damaged ({error})") from None
    points = arrays.pop("points", None)
    if np.ndim(points) != 2 or points.shape[1] != 3 or points.dtype.kind not in "fiu":
        found = f"found {sorted(arrays)}" if points is None else f"its shape is {list(np.shape(points))}"
        raise ScanError(path, f"it needs an array 'points' of N rows of x, y, z; {found}")
    columns = {name: arrays[name] for name in ("labels", "intensity", "return_number", "returns") if name in arrays}
    for name, values in columns.items():
        what, kinds = ("integer", "iu") if name == "labels" else ("number", "fiu")
        if values.shape != (len(points),) or values.dtype.kind not in kinds:
            raise ScanError(path, f"{name!r} must hold one {what} a point; got {values.dtype}{list(values.shape)}")
    if "labels" in columns:
        columns["labels"] = np.maximum(columns["labels"].astype(np.int64), UNLABELLED)
    return make_scan(path, points, **columns)


def label_path(path: Path) -> Path | None:
    """The labels of a `.bin`: beside it, or where SemanticKITTI keeps them."""
    places = [path.with_suffix(".label"), path.with_suffix(".LABEL")]
    if path.parent.name == "velodyne":
        places.append(path.parent.parent / "labels" / places[0].name)
    return next((place for place in places if path.suffix.lower() == ".bin" and place.exists()), None)


def _read_bin(path: Path, data: bytes, columns: int | None) -> Scan:
    widths = [width for width in ([columns] if columns else [4, 5]) if len(data) % (4 * width) == 0]
    if not widths:
        raise ScanError(path, f"cut off: {len(data)} bytes are not whole rows of {columns or '4 or 5'} float32 values")
    tables = [np.frombuffer(data, "<f4").reshape(-1, width) for width in widths]
    if not columns:
        tables = [table for table in tables if _looks_right(table)]
    if len(tables) != 1:
        raise ScanError(
            path,
            "cut off, or neither clearly KITTI's 4 columns (remission from 0 to 1) nor nuScenes' 5 "
            "(a whole ring number); if it is whole, say which with --columns",
        )
    (table,) = tables
    if (labels_file := label_path(path)) is None:
        return make_scan(path, table[:, :3], intensity=table[:, 3])
    labels = _read_bytes(labels_file)
    if len(labels) != 4 * len(table):
        short = labels_file if len(labels) < 4 * len(table) else path
        raise ScanError(short, f"cut off: {len(table)} points in {path.name}, {len(labels) // 4} in {labels_file.name}")
    return make_scan(path, table[:, :3], intensity=table[:, 3], labels=_known(np.frombuffer(labels, "<u4") & 0xFFFF))


def _looks_right(table: np.ndarray) -> bool:
    """Read with the wrong width, the last column is a mix of coordinates, which fails these tests."""
    last = table[:, -1]
    if table.shape[1] == 4:
        return not ((last < 0) | (last > 1)).any()
    return bool(((last >= 0) & (last < 256) & (last == np.round(last))).all())


def output_paths(path: Path, folder: Path) -> list[Path]:
    """Where a scan's codes, its picture and, for LAS, its classified copy go."""
    names = [f"{path.stem}.npy", f"{path.stem}.png"]
    if path.suffix.lower() in (".las", ".laz"):
        names.append(f"{path.stem}_classified{path.suffix.lower()}")
    return [folder / name for name in names]


def check_outputs(inputs: Sequence[Path], tests: Sequence[Scan], folder: Path, classes: np.ndarray) -> None:
    """Stops before any work if a result could not be written, or would replace an input or another result."""
    protected = [*inputs, *filter(None, map(label_path, inputs))]
    writers: dict[str, Path] = {}
    for scan in tests:
        if scan.las is not None and classes.max() > 255:
            raise ScanError(scan.path, f"LAS cannot hold the model's class code {classes.max()}")
        for output in output_paths(scan.path, folder):
            if writers.setdefault(output.name.lower(), scan.path) != scan.path:
                raise ScanError(scan.path, f"its results would replace those of {writers[output.name.lower()]}")
            for path in protected:
                if output.exists() and output.samefile(path):
                    raise ScanError(path, f"the results of {scan.path.name} would overwrite it; choose another --out")


def write_results(scan: Scan, codes: np.ndarray, folder: Path) -> None:
    codes_path, picture_path, *las_paths = output_paths(scan.path, folder)
    np.save(codes_path, codes)
    _draw(scan, codes, picture_path)
    for path in las_paths:
        point_format = scan.las.point_format.id
        if point_format < 6 and codes.max() > 31:  # these formats have five bits for the class
            point_format = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}[point_format]
        copy = laspy.convert(scan.las, point_format_id=point_format)
        if point_format != scan.las.point_format.id:
            copy.scan_angle = np.round(np.asarray(scan.las.scan_angle_rank) / 0.006)  # convert leaves it out
        copy.classification = codes
        copy.write(path)


def _draw(scan: Scan, codes: np.ndarray, path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    panels = {"predicted": codes} | ({"labels": scan.labels} if (scan.labels != UNLABELLED).any() else {})
    shown = np.unique(np.concatenate(list(panels.values())))
    colours = colormaps["tab10" if len(shown) <= 10 else "turbo"].resampled(max(len(shown), 10))(range(len(shown)))
    colours[shown == UNLABELLED] = (0.85, 0.85, 0.85, 1)
    lowest_first = np.argsort(scan.points[:, 2])[:: len(codes) // 1_000_000 + 1]
    x, y, _ = (scan.points[lowest_first] - scan.points.min(0)).T
    figure = Figure(figsize=(6 * len(panels) + 1.5, 6), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.scatter(x, y, s=3, linewidths=0, c=colours[np.searchsorted(shown, values[lowest_first])])
        axes.set_title(f"{scan.path.stem}: {title}", parse_math=False)
        axes.set_aspect("equal")
    names = ["none" if code == UNLABELLED else str(code) for code in shown]
    figure.legend([Patch(color=colour) for colour in colours], names, title="class", loc="outside right upper")
    figure.savefig(path, dpi=110)
