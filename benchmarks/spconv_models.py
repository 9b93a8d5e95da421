"""SpUNet and VoxelResBackbone in spconv, at their default widths and with the names of upstream's states."""

from collections import OrderedDict
from typing import Any

import spconv.pytorch as spconv
import torch


def _norm(width: int) -> Any:
    """With statistics and parameters as after training, so that the comparison covers them."""
    norm = torch.nn.BatchNorm1d(width, eps=1e-3)
    for values, middle in [(norm.weight, 1), (norm.running_var, 1), (norm.bias, 0), (norm.running_mean, 0)]:
        torch.nn.init.uniform_(values, middle - 0.2, middle + 0.2)
    return norm


def _unit(kind: Any, inputs: int, width: int, size: Any, **options: Any) -> Any:
    return spconv.SparseSequential(kind(inputs, width, size, bias=False, **options), _norm(width), torch.nn.ReLU(True))


class _Block(spconv.SparseModule):
    def __init__(self, inputs: int, width: int, key: str, bias: bool = False) -> None:
        super().__init__()
        self.conv1, self.conv2 = (spconv.SubMConv3d(n, width, 3, bias=bias, indice_key=key) for n in (inputs, width))
        self.bn1, self.bn2 = _norm(width), _norm(width)
        projection = [] if inputs == width else [spconv.SubMConv3d(inputs, width, 1, bias=False), _norm(width)]
        self.proj = spconv.SparseSequential(*projection)

    def forward(self, x: Any) -> Any:
        y = self.conv1(x)
        y = self.conv2(y.replace_feature(self.bn1(y.features).relu_()))
        return y.replace_feature(self.bn2(y.features).add_(self.proj(x).features).relu_())


def _stage(level: int, inputs: int, width: int, blocks: int) -> Any:
    named = ((f"block{i}", _Block(width if i else inputs, width, f"subm{level}")) for i in range(blocks))
    return spconv.SparseSequential(OrderedDict(named))


class SpUNet(torch.nn.Module):
    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        down, up, depths = (32, 32, 64, 128, 256), (96, 96, 128, 256, 256), (2, 3, 4, 6)
        self.conv_input = _unit(spconv.SubMConv3d, inputs, down[0], 5)
        self.down, self.enc, self.up, self.dec = (torch.nn.ModuleList() for _ in range(4))
        for s, depth in enumerate(depths):
            self.down.append(_unit(spconv.SparseConv3d, down[s], down[s + 1], 2, stride=2, indice_key=f"down{s}"))
            self.enc.append(_stage(s + 1, down[s + 1], down[s + 1], depth))
            self.up.append(_unit(spconv.SparseInverseConv3d, up[s + 1], up[s], 2, indice_key=f"down{s}"))
            self.dec.append(_stage(s, up[s] + down[s], up[s], 2))
        self.final = spconv.SubMConv3d(up[0], classes, 1)

    def forward(self, x: Any) -> Any:
        x, skips = self.conv_input(x), []
        for down, encoder in zip(self.down, self.enc, strict=True):
            skips.append(x.features)
            x = encoder(down(x))
        for up, decoder in zip(self.up[::-1], self.dec[::-1], strict=True):
            x = up(x)
            x = decoder(x.replace_feature(torch.cat([x.features, skips.pop()], 1)))
        return self.final(x)


def voxel_res_backbone(inputs: int) -> Any:
    stages = OrderedDict(conv_input=_unit(spconv.SubMConv3d, inputs, 16, 3, indice_key="res1"))
    for level, (width, padding) in enumerate([(16, None), (32, 1), (64, 1), (128, (0, 1, 1))], 1):
        down = [_unit(spconv.SparseConv3d, width // 2, width, 3, stride=2, padding=padding)] if padding else []
        blocks = [_Block(width, width, f"res{level}", bias=True) for _ in range(2)]
        stages[f"conv{level}"] = spconv.SparseSequential(*down, *blocks)
    stages["conv_out"] = _unit(spconv.SparseConv3d, 128, 128, (3, 1, 1), stride=(2, 1, 1))
    return spconv.SparseSequential(stages)
