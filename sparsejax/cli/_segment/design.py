"""All that a model is, apart from its arrays and capacities."""

import dataclasses
from collections.abc import Mapping
from typing import Any

# The features that each optional input gives a point. Models of format versions 1 to 3 have the input "floors", whose
# features the network computes for each voxel.
POINT_INPUTS = {"terrain": 3, "colour": 4, "infrared": 2}
BASIC_POINT_FEATURES = 7


@dataclasses.dataclass(frozen=True)
class Design:
    """What the network is told, how large it is, and what it answers.

    Attributes:
        classes: the code of each logit, ascending.
        voxel_size: in metres.
        widths: the channels of the U-Net's levels.
        merged: the pairs of a code and its class that it was trained with.
        inputs: what it takes besides a point's place, intensity and returns, in the order of their features.
        densities: the least and the most points in a square metre of its training files, if they are known.
    """

    classes: tuple[int, ...]
    voxel_size: float
    widths: tuple[int, ...]
    merged: tuple[tuple[int, int], ...] = ()
    inputs: tuple[str, ...] = ("terrain",)
    densities: tuple[float, ...] = ()

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Design":
        merged = tuple((code, target) for code, target in saved["merged"])
        classes, widths, inputs, densities = (tuple(saved[key]) for key in ("classes", "widths", "inputs", "densities"))
        return cls(classes, saved["voxel_size"], widths, merged, inputs, densities)

    @property
    def point_features(self) -> int:
        return BASIC_POINT_FEATURES + sum(POINT_INPUTS.get(name, 0) for name in self.inputs)
