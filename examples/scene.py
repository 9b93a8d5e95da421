"""The simulated aerial scan on which `sparsejax segment` runs when it has no files."""

from sparsejax.cli._segment.scene import BUILDING, GROUND, VEGETATION, simulate_scene

__all__ = ["BUILDING", "GROUND", "VEGETATION", "simulate_scene"]
