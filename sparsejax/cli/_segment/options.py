"""The command's options. Nothing here needs the extra, so `--help` works without it."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from sparsejax.cli._numbers import at_least, length
from sparsejax.lidar._scan import UNITS

SUMMARY = "train a network on labelled point clouds, and classify others; with no files, on a simulated scene"
_LARGEST_CODE = 2**31 - 1
_ONNX_POINTS, _MOST_ONNX_POINTS = 2**17, 2**22


@dataclasses.dataclass(frozen=True)
class Options:
    """What `add_options` describes. `None` leaves a choice to the run."""

    train: list[Path]
    validate: list[Path]
    test: list[Path]
    load: Path | None
    out: Path
    columns: int | None
    unit: str | None
    map: dict[int, int]
    ignore: frozenset[int] | None
    keep: frozenset[int]
    only_unclassified: bool
    voxel_size: float | None
    window: float | None
    steps: int | None
    seed: int
    checkpoint_every: int
    resume: bool
    confidence: bool
    int8: bool
    onnx: int | None

    @property
    def inputs(self) -> list[Path]:
        return [*self.train, *self.validate, *self.test]

    @property
    def trains(self) -> bool:
        return bool(self.train) or not self.load


def add_options(parser: argparse.ArgumentParser) -> None:
    paths: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "type": Path, "metavar": "FILE"}
    add = parser.add_argument_group("files").add_argument
    add("--train", **paths, help="labelled .las, .laz, .bin (with .label) or .npz files, or folders of them")
    add("--validate", **paths, help="labelled files on which the best checkpoint is chosen")
    add("--test", **paths, help="files or folders to classify, labelled or not")
    add("--load", type=Path, metavar="DIR/model", help="use a saved model; with --train, fine-tune it")
    add("--out", type=Path, default=Path("out"), metavar="DIR", help="for the model and the results (out)")
    add("--unit", choices=UNITS, help="of the coordinates (the file's own, or else m)")
    add("--columns", type=int, choices=(4, 5), help="values for each point of a .bin file (detected)")

    codes: dict[str, Any] = {"action": "extend", "type": _codes, "metavar": "CODE"}
    add = parser.add_argument_group("classes").add_argument
    add("--map", nargs="+", action="extend", default=[], type=_merger, metavar="FROM:TO", help="merge, as in 3,4:5")
    add("--ignore", nargs="*", **codes, help="codes that mean 'unlabelled' (0; in KITTI also 1)")
    add("--keep", nargs="+", default=[], **codes, help="codes that are never changed")
    add("--only-unclassified", action="store_true", help="change only the unlabelled points")

    add = parser.add_argument_group("training").add_argument
    add("--voxel-size", type=length, metavar="METRES", help="a voxel's side (0.5)")
    add("--window", type=length, metavar="METRES", help="the widest crop that is trained on (32, or 64 voxels)")
    add("--steps", type=at_least(1), help="(3600, or 100 on the simulated scene)")
    add("--seed", type=at_least(0), default=0, help="of the first weights and the crops (0)")
    add("--checkpoint-every", type=at_least(1), default=100, metavar="STEPS", help="also validates (100)")
    add("--resume", action="store_true", help="go on from the checkpoint in --out")

    add = parser.add_argument_group("results").add_argument
    add("--confidence", action="store_true", help="also write the probability of each point's class")
    add("--int8", action="store_true", help="also score the model quantised to int8")
    exporting = f"also write model.onnx, for clouds of up to so many points ({_ONNX_POINTS})"
    add("--onnx", nargs="?", const=_ONNX_POINTS, type=at_least(1), metavar="POINTS", help=exporting)


def checked_options(parser: argparse.ArgumentParser, given: argparse.Namespace) -> Options:
    """Ends the program, as `parser` does, if the options contradict each other."""
    for wrong, message in [
        (given.test and not (given.train or given.load), "--test needs --train or --load"),
        (given.load and not (given.test or given.train or given.onnx), "--load needs --test, --train or --onnx"),
        ((given.onnx or 0) > _MOST_ONNX_POINTS, f"--onnx can take at most {_MOST_ONNX_POINTS} points"),
        (given.validate and not given.train, "--validate needs --train"),
        (given.resume and given.load and not given.train, "--resume needs the --train of the run that was stopped"),
        (given.int8 and (given.train or given.load) and not given.test, "--int8 needs --test"),
    ]:
        if wrong:
            parser.error(message)
    merged: dict[int, int] = {}
    for sources, target in given.map:
        for code in sources:
            if merged.setdefault(code, target) != target:
                parser.error(f"--map sends {code} to both {merged[code]} and {target}")
    ignored = None if given.ignore is None else frozenset().union(*given.ignore)
    for code in ignored or ():
        if merged.get(code, code) not in (ignored or ()):
            parser.error(f"{code} is both in --ignore and sent to {merged[code]} by --map")
    parsed = {"map": merged, "ignore": ignored, "keep": frozenset().union(*given.keep)}
    values: dict[str, Any] = {**vars(given), **parsed}
    return Options(**{field.name: values[field.name] for field in dataclasses.fields(Options)})


def _codes(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",") if word.strip()]
    if not all(word.isdecimal() and int(word) <= _LARGEST_CODE for word in words):
        raise argparse.ArgumentTypeError(f"expected class codes, such as 2 or 3,4; got {text!r}")
    return [int(word) for word in words]


def _merger(text: str) -> tuple[list[int], int]:
    sources, *targets = map(_codes, text.split(":"))
    if not sources or [len(codes) for codes in targets] != [1]:
        raise argparse.ArgumentTypeError(f"expected codes and then their one class, such as 3,4:5; got {text!r}")
    return sources, targets[0][0]
