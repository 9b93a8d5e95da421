"""What reading and writing both check before they start."""

import importlib.util
import os
from pathlib import Path

LAS_SUFFIXES = (".las", ".laz")
PathLike = str | os.PathLike[str]


def as_path(name: str, value: PathLike) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a str or a Path; got {type(value).__name__}")
    return Path(value)


def require_las_packages() -> None:
    if missing := [name for name in ("laspy", "lazrs", "pyproj") if not importlib.util.find_spec(name)]:
        raise ModuleNotFoundError(
            f"LAS and LAZ files need sparsejax's extra `las` ({', '.join(missing)} not found): "
            'pip install "laspy[lazrs]" pyproj',
            name=missing[0],
        )
