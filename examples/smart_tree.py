"""Smart-Tree, trained in spconv: for each voxel of a tree, the radius of its branch, the way to its axis and a class.

The network and its weights are by the authors of github.com/uc-vision/smart-tree.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from weights import fail, load_weights, read_arrays

import sparsejax as sj
from sparsejax import nn

WIDTHS = (8, 16, 32, 64)


def unit(kind: Any, inputs: int, outputs: int, size: int, rngs: nnx.Rngs, **options: Any) -> list[Any]:
    conv = kind(inputs, outputs, size, use_bias=False, **options, rngs=rngs)
    return [conv, nn.BatchNorm(outputs, epsilon=1e-4, momentum=0.9, rngs=rngs), nnx.relu]


class Chain(nn.SparseModule):
    """The authors keep each run of layers under the name `sequence`."""

    def __init__(self, *layers: Any) -> None:
        self.sequence = nn.Sequential(*layers)

    def __call__(self, x: sj.SparseTensor) -> sj.SparseTensor:
        return self.sequence(x)


class Block(nn.SparseModule):
    def __init__(self, inputs: int, outputs: int, key: str, rngs: nnx.Rngs) -> None:
        first, second = (unit(nn.SubMConv3d, width, outputs, 3, rngs, indice_key=key) for width in (inputs, outputs))
        self.sequence = nn.Sequential(*first, *second[:2])
        projection = [nn.SubMConv3d(inputs, outputs, 1, use_bias=False, rngs=rngs)] if inputs != outputs else []
        self.identity = nn.Sequential(*projection)

    def __call__(self, x: sj.SparseTensor) -> sj.SparseTensor:
        return (self.sequence(x) + self.identity(x)).map(nnx.relu)


class Level(nn.SparseModule):
    def __init__(self, widths: Sequence[int], key: int, rngs: nnx.Rngs) -> None:
        width, self.is_last = widths[0], len(widths) == 1
        self.Head = Block(width, width, f"level{key}", rngs)
        if not self.is_last:
            self.Encode = Chain(*unit(nn.SparseConv3d, width, widths[1], 3, rngs, stride=2, padding=1, indice_key=key))
            self.U = Level(widths[1:], key + 1, rngs)
            self.Decode = Chain(*unit(nn.SparseInverseConv3d, widths[1], width, 3, rngs, indice_key=key))
            self.Tail = Block(2 * width, width, f"level{key}", rngs)

    def __call__(self, x: sj.SparseTensor) -> sj.SparseTensor:
        x = self.Head(x)
        return x if self.is_last else self.Tail(sj.concat([x, self.Decode(self.U(self.Encode(x)))]))


class SmartTree(nn.SparseModule):
    def __init__(self, rngs: nnx.Rngs) -> None:
        def head(outputs: int) -> Chain:
            hidden = [*unit(nn.SubMConv3d, WIDTHS[0], 8, 1, rngs), *unit(nn.SubMConv3d, 8, 4, 1, rngs)]
            return Chain(*hidden, nn.SubMConv3d(4, outputs, 1, use_bias=False, rngs=rngs))

        self.input_conv = Chain(*unit(nn.SubMConv3d, 3, WIDTHS[0], 1, rngs))
        self.UNet = Level(WIDTHS, 1, rngs)
        self.radius_head, self.direction_head, self.class_head = head(1), head(3), head(2)

    def __call__(self, x: sj.SparseTensor) -> sj.SparseTensor:
        """The heads' raw outputs, side by side: one for the radius, three for the direction and two class logits."""
        x = self.UNet(self.input_conv(x))
        return sj.concat([self.radius_head(x), self.direction_head(x), self.class_head(x)])


def tensor(features: np.ndarray, coords: np.ndarray) -> sj.SparseTensor:
    """The extent decides which sites a strided layer keeps at the border."""
    return sj.sparse_tensor(features.astype(np.float32), coords, spatial_shape=[int(n) + 1 for n in coords.max(0)])


def read_voxels(path: Path) -> sj.SparseTensor:
    arrays = read_arrays(path)
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    rows = shapes.get("coords", [0])[:1]
    if rows == [0] or not shapes["coords"] == shapes.get("features") == [*rows, 3]:
        fail(path, f"it needs the arrays 'coords' and 'features', each [N, 3]; found {shapes}")
    try:
        return tensor(arrays["features"], arrays["coords"])
    except (TypeError, ValueError) as error:
        fail(path, error)


def read_output(path: Path, rows: int) -> np.ndarray:
    arrays = list(read_arrays(path).values())
    if len(arrays) != 1 or arrays[0].shape != (rows, 6) or arrays[0].dtype.kind != "f":
        fail(path, f"it must hold one float array [{rows}, 6]; found {[list(array.shape) for array in arrays]}")
    return arrays[0]


def simulate_trunk() -> sj.SparseTensor:
    """A cylinder in voxels of 1 cm, whose features are its positions."""
    turn, height = (each.ravel() for each in np.meshgrid(np.linspace(0, 6.28, 64), np.arange(24)))
    coords = np.unique(np.column_stack([6 + 6 * np.cos(turn), 6 + 6 * np.sin(turn), height]).astype(int), axis=0)
    return tensor(coords * 0.01, coords)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="?", type=Path, help="a torch state, or an .npz of it; by default random")
    parser.add_argument("voxels", nargs="?", type=Path, help="an .npz of coords and features; by default simulated")
    parser.add_argument("--compare", type=Path, help="spconv's output [N, 6] for those voxels, as .npy or .npz")
    options = parser.parse_args(argv)

    if options.weights is None:
        print("No weights file: the weights are random.")
        model = SmartTree(nnx.Rngs(0))
    else:
        model = load_weights(nnx.eval_shape(lambda: SmartTree(nnx.Rngs(0))), options.weights, "spconv")
    model.eval()
    x = simulate_trunk() if options.voxels is None else read_voxels(options.voxels)
    expected = None if options.compare is None else read_output(options.compare, x.grid.capacity)
    out = np.asarray(nn.auto_jit(SmartTree.__call__)(model, x).features)
    classes = np.bincount(out[:, 4:].argmax(1), minlength=2)
    print(f"{options.voxels or 'a simulated trunk'}: {len(out)} voxels, {classes[0]} and {classes[1]} in the classes")
    if expected is not None:
        gap = np.abs(out - expected).max()
        print(f"largest difference from spconv: {gap:.1e}, or {gap / np.abs(expected).max():.1e} of the largest output")


if __name__ == "__main__":
    main()
