"""Where the results go, and whether they can."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment.failures import Failures
from sparsejax.cli._segment.options import Options
from sparsejax.lidar._arrays import label_path, sequence_folder


class Outputs(NamedTuple):
    """The results of one test file."""

    name: str  # for the terminal
    codes: Path
    picture: Path
    scores: Path
    confidence: Path | None
    copy: Path | None  # of a LAS file
    labels: Path | None  # of a sweep, as SemanticKITTI's evaluation reads them

    @property
    def paths(self) -> list[Path]:
        return [path for path in self if isinstance(path, Path)]


class RunOutputs(NamedTuple):
    """Those that belong to no one file."""

    model: Path
    checkpoint: Path
    onnx: Path
    scores: Path

    @classmethod
    def under(cls, out: Path) -> "RunOutputs":
        return cls(out / "model", out / "training.checkpoint", out / "model.onnx", out / "scores.json")


def place_outputs(tests: Sequence[Path], options: Options, failures: Failures) -> dict[Path, Outputs]:
    """In `--out` itself, unless files share a name: then in folders like their own."""
    folders = [Path(os.path.abspath(path)).parent for path in tests]
    if len({path.stem.casefold() for path in tests}) == len(tests):
        folders = [Path()] * len(tests)
    else:
        common = os.path.commonpath(folders)
        folders = [folder.relative_to(common) for folder in folders]
    placed = {path: _outputs(path, folder, options) for path, folder in zip(tests, folders, strict=True)}
    writers: dict[str, Path] = {}
    for path, outputs in placed.items():
        names = [str(output).casefold() for output in outputs.paths]
        with failures.noted_for(path):
            if first := next(filter(None, map(writers.get, names)), None):
                raise Refusal(path, f"its results would replace those of {first}")
            writers |= dict.fromkeys(names, path)
    return {path: outputs for path, outputs in placed.items() if path not in failures.causes}


def _outputs(path: Path, subfolder: Path, options: Options) -> Outputs:
    folder, stem, suffix = options.out / subfolder, path.stem, path.suffix.lower()
    sequence = sequence_folder(path) if suffix == ".bin" else None
    predictions = (options.out / "sequences" / sequence.name if sequence else folder) / "predictions"
    return Outputs(
        name=str(subfolder / path.name),
        codes=folder / f"{stem}.npy",
        picture=folder / f"{stem}.png",
        scores=folder / f"{stem}_scores.json",
        confidence=folder / f"{stem}_confidence.npy" if options.confidence else None,
        copy=folder / f"{stem}_classified{suffix}" if suffix in (".las", ".laz") else None,
        labels=predictions / f"{stem}.label" if suffix == ".bin" else None,
    )


def refuse_overwriting(inputs: Sequence[Path], placed: Mapping[Path, Outputs]) -> None:
    protected = {_identity(path): path for path in [*inputs, *filter(None, map(label_path, inputs))]}
    for test, outputs in placed.items():
        for identity in filter(None, map(_identity, outputs.paths)):
            if identity in protected:
                cause = f"the results of {test.name} would overwrite it; choose another --out"
                raise Refusal(protected[identity], cause)


def check_writable(paths: Sequence[Path]) -> None:
    """Makes the files' folders."""
    for folder in dict.fromkeys(path.parent for path in paths):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except FileExistsError:
            raise Refusal(folder, "it is not a folder; choose another --out") from None
        except OSError as error:
            raise Refusal(folder, f"results cannot be written there ({error.strerror})") from None
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            path.lstat()  # fails if the name is too long
        if path.is_dir():
            raise Refusal(path, "a folder has the name of this result; choose another --out")


def check_room(out: Path, size: int) -> None:
    if (free := shutil.disk_usage(out).free) < size:
        raise Refusal(out, f"the results need about {size / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free")


def _identity(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (status := path.stat()).st_dev, status.st_ino
    return None
