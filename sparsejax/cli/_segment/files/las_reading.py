"""Reads LAS and LAZ in chunks, and keeps only the columns that a classifier needs."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import laspy
import numpy as np

from sparsejax.cli._segment.errors import Refusal
from sparsejax.cli._segment.files.las_envelope import read_envelope
from sparsejax.cli._segment.files.las_units import read_unit
from sparsejax.cli._segment.files.scan import CHUNK, Scan, Unit, echoes_of

_Layer = laspy.DecompressionSelection
_NEEDED = _Layer.XY_RETURNS_CHANNEL | _Layer.Z | _Layer.CLASSIFICATION | _Layer.FLAGS | _Layer.INTENSITY


def read_las(path: Path, unit: Unit | None, thorough: bool) -> Scan:
    """`unit` overrules the file's. If `thorough`, the other columns are decoded too, to find any damage in them."""
    with as_refusal(path), path.open("rb") as file:
        read_envelope(file)  # laspy trusts the counts of records, and reads those that are cut off as shorter ones
    with as_refusal(path), laspy.open(path, decompression_selection=_Layer.all() if thorough else _NEEDED) as reader:
        header = reader.header
        # It does the same with a file that ends between two points.
        size = 0 if header.are_points_compressed else header.point_count * header.point_format.size
        if path.stat().st_size < header.offset_to_point_data + size:
            raise EOFError(f"its header promises at least {header.offset_to_point_data + size} bytes")
        if not header.point_count:
            raise Refusal(path, "it holds no points")
        if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
            raise Refusal(path, f"its scales {header.scales} or offsets {header.offsets} are damaged")
        unit = unit or read_unit(path, header)
        # The header's count sizes nothing, since it may be damaged.
        parts = [_columns(points) for points in reader.chunk_iterator(CHUNK)]
    columns = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
    return Scan(path, "las", **columns, scale=header.scales, offset=header.offsets, unit=unit)


def _columns(points: laspy.PackedPointRecord) -> dict[str, np.ndarray]:
    return {
        "stored": np.column_stack([points["X"], points["Y"], points["Z"]]),
        "codes": np.array(points["classification"]),
        "intensity": np.array(points["intensity"]),
        "echoes": echoes_of(np.asarray(points["return_number"]), np.asarray(points["number_of_returns"])),
        "aside": np.asarray(points["withheld"]).astype(bool),
    }


@contextlib.contextmanager
def as_refusal(path: Path) -> Iterator[None]:
    try:
        yield
    except (Refusal, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # laspy's decoders have no common exception, and a panic of lazrs is no Exception
        raise Refusal(path, f"cut off, or not a LAS file ({error})") from None
