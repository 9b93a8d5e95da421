"""A coordinate system in its horizontal and vertical parts, of which a file may give any or none."""

import dataclasses
import math
from typing import NamedTuple

import pyproj

from sparsejax.lidar._scan import Unit


class Length(NamedTuple):
    name: str
    metres: float


@dataclasses.dataclass(frozen=True)
class System:
    """The units are apart from the parts, since GeoTIFF's keys can give either without the other."""

    plane: pyproj.CRS | None = None
    heights: pyproj.CRS | None = None
    horizontal: Length | None = None
    vertical: Length | None = None
    angle: str | None = None  # the unit of x and y, if they are longitude and latitude
    geocentric: bool = False

    @classmethod
    def of(cls, whole: pyproj.CRS) -> "System":
        parts = whole.sub_crs_list or [whole]
        plane = next((part for part in parts if not part.is_vertical), None)
        heights = next((part for part in parts if part.is_vertical), None)
        axes = [axis for part in (heights, plane) if part for axis in part.axis_info]  # a third part would be time
        lengths = {
            axis.direction in ("up", "down"): Length(axis.unit_name, axis.unit_conversion_factor) for axis in axes
        }
        if plane and plane.is_geographic:
            return cls(plane, heights, None, lengths.get(True), angle=lengths[False].name)
        return cls(plane, heights, lengths.get(False), lengths.get(True), geocentric=whole.is_geocentric)

    @classmethod
    def coded(cls, code: int | None) -> "System":
        """Empty unless EPSG has such a system."""
        try:
            return cls.of(pyproj.CRS.from_epsg(code)) if code else cls()
        except pyproj.exceptions.CRSError:
            return cls()

    @property
    def unit(self) -> Unit | None:
        """Heights have the horizontal unit unless they have their own."""
        if self.angle or not (horizontal := self.horizontal or self.vertical):
            return None
        vertical = self.vertical or horizontal
        same = same_length(horizontal.metres, vertical.metres)
        name = horizontal.name if same else f"{horizontal.name}, with heights in {vertical.name}"
        return Unit(name, horizontal.metres, vertical.metres)

    @property
    def points_down(self) -> bool:
        return any(axis.direction == "down" for part in (self.plane, self.heights) if part for axis in part.axis_info)

    @property
    def coded_heights(self) -> "System":
        """What the EPSG code that `heights` cites stands for, which WKT can contradict."""
        plain = self.heights and (self.heights.source_crs if self.heights.is_bound else self.heights)
        cited = plain.to_json_dict().get("id", {}) if plain else {}
        return System.coded(cited["code"] if cited.get("authority") == "EPSG" else None)

    def completed_by(self, other: "System") -> "System":
        """Takes what this one leaves unsaid from `other`, unless the two disagree on what x and y are."""
        if not (self.horizontal or self.angle or self.geocentric):
            flat = other
        elif self._contradicts(other):
            return self
        else:
            flat = dataclasses.replace(self, plane=self.plane or other.plane)
        three_axes = flat.plane and len(flat.plane.axis_info) == 3
        heights = None if three_axes else self.heights or other.heights
        return dataclasses.replace(flat, heights=heights, vertical=self.vertical or other.vertical)

    def same_as(self, other: "System") -> bool:
        """Whatever their names, and the order of their axes, which LAS fixes."""
        parts = [(self.plane, other.plane), (self.heights, other.heights)]
        if not all(ours.equals(theirs, ignore_axis_order=True) if ours else not theirs for ours, theirs in parts):
            return False
        ours, theirs = self.unit, other.unit
        if ours and theirs:
            return same_length(ours.horizontal, theirs.horizontal) and same_length(ours.vertical, theirs.vertical)
        return ours == theirs

    def _contradicts(self, other: "System") -> bool:
        if not (other.horizontal or other.angle or other.geocentric):
            return False
        if self.geocentric != other.geocentric or bool(self.angle) != bool(other.angle):
            return True
        return bool(
            self.horizontal and other.horizontal and not same_length(self.horizontal.metres, other.horizontal.metres)
        )


def same_length(first: float, second: float) -> bool:
    """WKT rounds a unit's length. The two kinds of foot differ by two parts in a million."""
    return math.isclose(first, second, rel_tol=2e-7)
