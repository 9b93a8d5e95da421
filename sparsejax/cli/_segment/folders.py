"""Replaces a folder among the options by the scans in it."""

import dataclasses
from pathlib import Path

from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment.options import Options
from sparsejax.lidar._checks import LAS_SUFFIXES

_SUFFIXES = (*LAS_SUFFIXES, ".bin", ".npz")


def with_files_of_folders(options: Options) -> Options:
    train, validate, test = (
        [file for path in paths for file in _files(path)] for paths in (options.train, options.validate, options.test)
    )
    return dataclasses.replace(options, train=train, validate=validate, test=test)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # A copy from macOS has a hidden twin of each file, with the same suffix.
    found = [each for each in sorted(path.iterdir()) if each.suffix.lower() in _SUFFIXES and each.name[0] != "."]
    if not (found := [each for each in found if not each.is_dir()]):
        raise Refusal(path, "it holds no .las, .laz, .bin or .npz file; the folders inside it are not searched")
    return found
