"""Benchmarks. Run them from the project's root: `python -m benchmarks.cpu`, `.training`, `.gpu` and so on."""

import sys
from pathlib import Path

# The examples are imported by name, as they import one another.
sys.path.append(str(Path(__file__).parent.parent / "examples"))
