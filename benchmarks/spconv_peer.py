"""The same work in spconv's CPU build. Each function returns a call to time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import spconv.pytorch as spconv
import torch
from spconv.core import ConvAlgo

from sparsejax import models

torch.set_grad_enabled(False)


def _sites(coords: np.ndarray) -> tuple[Any, list[int], int]:
    # A multiple of 8 keeps three strides of 2 from dropping the far border.
    return torch.tensor(np.pad(coords, ((0, 0), (1, 0)))), ((coords.max(0) // 8 + 1) * 8).tolist(), 1


def layer(coords: np.ndarray, channels: int) -> Callable[[], Any]:
    """A 3×3×3 submanifold layer whose plan is already built."""
    conv = spconv.SubMConv3d(channels, channels, 3, bias=False, indice_key="plan").eval()
    x = conv(spconv.SparseConvTensor(torch.randn(len(coords), channels), *_sites(coords)))
    return lambda: conv(x).features


def plan(coords: np.ndarray) -> Callable[[], Any]:
    indices, shape, _ = _sites(coords)
    geometry = [[3] * 3, [1] * 3, [1] * 3, [1] * 3, [0] * 3]
    return lambda: spconv.ops.get_indice_pairs(indices, 1, shape, ConvAlgo.Native, *geometry, True)


def _conv(ours: Any) -> Any:
    """spconv's twin of one of our convolutions, with its weights."""
    kernel, arguments = np.array(ours.kernel[...]), (ours.in_features, ours.out_features, list(ours.kernel_size))
    stride = {"stride": list(ours.stride)} if hasattr(ours, "capacity") else {}
    twin = getattr(spconv, type(ours).__name__)(*arguments, **stride, bias=ours.use_bias, indice_key=ours.indice_key)
    one_tap = kernel[..., 0, 0].size == 1  # spconv reshapes such a weight where it should transpose it
    twin.weight.copy_(torch.tensor(kernel.reshape(twin.weight.shape) if one_tap else np.moveaxis(kernel, -1, 0)))
    if ours.use_bias:
        twin.bias.copy_(torch.tensor(np.array(ours.bias[...])))
    return twin.eval()


def _unit(ours: Any, relu: bool = True) -> Any:
    norm = torch.nn.BatchNorm1d(ours.norm.num_features)
    return spconv.SparseSequential(_conv(ours.conv), norm, *([torch.nn.ReLU(inplace=True)] if relu else [])).eval()


def _stage(ours: Any) -> Callable[[Any], Any]:
    blocks = [
        (_unit(each.first), _unit(each.second, False), each.shortcut and _unit(each.shortcut, False))
        for each in ours.layers
    ]

    def run(x: Any) -> Any:
        for first, second, shortcut in blocks:
            y = second(first(x))
            x = y.replace_feature(y.features.add_((x if shortcut is None else shortcut(x)).features).relu_())
        return x

    return run


def unet(ours: models.UNet, coords: np.ndarray, features: np.ndarray) -> Callable[[], Any]:
    """The forward pass of a newly made U-Net in evaluation mode, from coordinates."""
    stem, head, sites, rows = _unit(ours.stem), _conv(ours.head), _sites(coords), torch.tensor(features)
    downs, ups = ([_unit(each) for each in units] for units in (ours.downs, ours.ups))
    encoders, decoders = ([_stage(each) for each in stages] for stages in (ours.encoders, ours.decoders))

    def run() -> Any:
        x, skips = encoders[0](stem(spconv.SparseConvTensor(rows, *sites))), []
        for down, encoder in zip(downs, encoders[1:], strict=True):
            skips.append(x.features)
            x = encoder(down(x))
        for up, decoder in zip(reversed(ups), reversed(decoders), strict=True):
            x = up(x)
            x = decoder(x.replace_feature(torch.cat([x.features, skips.pop()], 1)))
        return head(x).features

    return run


def on_one_thread(run: Callable[[], Any]) -> np.ndarray:
    """spconv's CPU results are right on one thread only."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    result = run().numpy()
    torch.set_num_threads(threads)
    return result
