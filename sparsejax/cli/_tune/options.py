"""The command's options, and how a layer is written on the command line."""

import argparse
import dataclasses
import math
import re
from pathlib import Path
from typing import Literal, NamedTuple

from sparsejax.backends.gpu._tile_table import TUNED_DTYPES, TUNED_PASSES, Pass
from sparsejax.cli._numbers import at_least, length
from sparsejax.lidar._scan import UNITS

SUMMARY = "time tile sizes on this machine's GPU, and write a table for sparsejax.gpu_tiles"
GPU_BACKENDS, INTERPRETER = ("pallas", "triton"), "pallas-interpret"
SIMULATED_ROWS, MOST_ROWS = 100_000, 2**24
_MOST_LEVEL, _MOST_CHANNELS, _MOST_TAPS = 16, 2**14, 2**11
_LAYER_HELP = (
    "a layer's channels, then any of kernel=3 (or 3x3x1), stride=1, groups=1, level=0 (its voxels are 2^level times "
    "as large), rows=N, dtype=NAME, and inverse or transposed; as in 64:128 or 32:64,kernel=2,stride=2. Repeat it "
    "for each layer"
)


class LayerSpec(NamedTuple):
    """What `--layer` says. With a stride of 1, a plain layer is submanifold."""

    inputs: int
    outputs: int
    kernel: tuple[int, ...] = (3, 3, 3)
    stride: tuple[int, ...] = (1, 1, 1)
    kind: Literal["plain", "inverse", "transposed"] = "plain"
    groups: int = 1
    level: int = 0  # this and `rows` are of the grid that the layer starts from, or that an inverse one returns to
    rows: int | None = None
    dtype: str | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    """What `add_options` describes. `None` leaves a choice to the run."""

    layer: list[LayerSpec]
    model: Path | None
    dtype: str | None
    passes: list[Pass]
    scan: Path | None
    voxel_size: float | None
    unit: str | None
    columns: int | None
    rows: int | None
    out: Path
    minutes: float
    backend: str | None


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("layers (by default, those of models.UNet(4, 20))").add_argument
    add("--layer", action="append", default=[], type=layer_spec, metavar="IN:OUT[,...]", help=_LAYER_HELP)
    add("--model", type=Path, metavar="DIR", help="the layers of a model that models.save wrote")
    add("--dtype", choices=TUNED_DTYPES, help="of the layers that name none (float32); a --model has its own")
    add("--passes", nargs="+", choices=TUNED_PASSES, default=list(TUNED_PASSES), help="which to tune (all three)")

    add = parser.add_argument_group("sites (by default, a simulated scene)").add_argument
    add("--scan", type=Path, metavar="FILE", help="a .las, .laz, .bin or .npz file; it needs --voxel-size")
    add("--voxel-size", type=length, metavar="METRES", help="a voxel's side")
    add("--unit", choices=UNITS, help="of the scan's coordinates (the file's own, or else m)")
    add("--columns", type=int, choices=(4, 5), help="values for each point of a .bin file (detected)")
    add("--rows", type=at_least(1), help=f"the voxels in a batch (the scan's, or else {SIMULATED_ROWS})")

    add = parser.add_argument_group("the run").add_argument
    add("--out", type=Path, default=Path("tiles.json"), metavar="FILE", help="for the table (tiles.json)")
    add("--minutes", type=length, default=30.0, help="stop after this time, with what has been found (30)")
    backends = f"(the first of {' and '.join(GPU_BACKENDS)} that can run); {INTERPRETER} tries the command with no GPU"
    add("--backend", choices=(*GPU_BACKENDS, INTERPRETER), help=backends)


def checked_options(parser: argparse.ArgumentParser, given: argparse.Namespace) -> Options:
    """Ends the program, as `parser` does, if the options contradict each other."""
    for wrong, message in [
        (given.scan and not given.voxel_size, "--scan needs --voxel-size"),
        (
            not given.scan and (given.voxel_size or given.unit or given.columns),
            "--voxel-size, --unit and --columns need --scan",
        ),
        (given.model and given.dtype and not given.layer, "--dtype does not apply to a --model, which has its own"),
        ((given.rows or 0) > MOST_ROWS, f"--rows can be at most {MOST_ROWS}"),
    ]:
        if wrong:
            parser.error(message)
    return Options(**{field.name: getattr(given, field.name) for field in dataclasses.fields(Options)})


def layer_spec(text: str) -> LayerSpec:
    try:
        return _parsed(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"in {text!r}, {error}") from None


def _parsed(text: str) -> LayerSpec:
    channels, *words = (word.strip() for word in text.split(","))
    if channels.count(":") != 1:
        raise ValueError("expected the input and output channels first, such as 64:128")
    inputs, outputs = (_number("a number of channels", each, 1, _MOST_CHANNELS) for each in channels.split(":"))
    given = _settings(words)
    kernel, stride = _window(given.get("kernel", "3"), given.get("stride", "1"))
    groups = _number("groups", given.get("groups", "1"), 1, _MOST_CHANNELS)
    if inputs % groups or outputs % groups:
        raise ValueError(f"groups={groups} must divide the {inputs} input and {outputs} output channels")
    if given.get("dtype") not in (None, *TUNED_DTYPES):
        raise ValueError(f"dtype must be one of {', '.join(TUNED_DTYPES)}")
    if "inverse" in given and "transposed" in given:
        raise ValueError("a layer is either inverse or transposed")
    return LayerSpec(
        *(inputs, outputs, kernel, stride),
        kind="inverse" if "inverse" in given else "transposed" if "transposed" in given else "plain",
        groups=groups,
        level=_number("level", given.get("level", "0"), 0, _MOST_LEVEL),
        rows=_number("rows", given["rows"], 1, MOST_ROWS) if "rows" in given else None,
        dtype=given.get("dtype"),
    )


def _settings(words: list[str]) -> dict[str, str]:
    given = {}
    for word in words:
        if not re.fullmatch(r"(kernel|stride|groups|level|rows|dtype) *=.*|inverse|transposed", word):
            raise ValueError(
                f"{word!r} is none of kernel=, stride=, groups=, level=, rows=, dtype=, inverse and transposed"
            )
        name, _, value = (part.strip() for part in word.partition("="))
        if name in given:
            raise ValueError(f"{name} is given twice")
        given[name] = value
    return given


def _window(kernel: str, stride: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """One number stands for every axis. There are three, unless the other setting lists more or fewer."""
    sizes, steps = (
        tuple(_number(name, each, 1, _MOST_TAPS) for each in re.split("[x×]", text))
        for name, text in (("kernel", kernel), ("stride", stride))
    )
    axes = 3 if len(sizes) == len(steps) == 1 else max(len(sizes), len(steps))
    sizes, steps = (each * axes if len(each) == 1 else each for each in (sizes, steps))
    if len(sizes) != len(steps) or axes > 4:
        raise ValueError("kernel and stride must list the same axes, and at most 4")
    if math.prod(sizes) > _MOST_TAPS:
        raise ValueError(f"kernel has {math.prod(sizes)} taps, and at most {_MOST_TAPS} can be tuned")
    return sizes, steps


def _number(name: str, text: str, least: int, most: int) -> int:
    if not text.strip().isdecimal() or not least <= int(text) <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}; got {text!r}")
    return int(text)
