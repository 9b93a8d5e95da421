"""The same work in spconv, or in a library with its API. Each method returns a call to time."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from flax import nnx

from benchmarks import networks
from sparsejax import models, nn

Call = Callable[[], Any]
Stage = Callable[[Any], Any]  # from one sparse tensor to another


class Peer:
    def __init__(self, package: str = "spconv", device: str = "cpu", dtype: str = "float32") -> None:
        self.api: Any = importlib.import_module(f"{package}.pytorch")
        self.device, self.dtype = device, getattr(torch, dtype)
        if device == "cuda":  # as JAX does by default, they are to multiply float32 as TF32
            vars(importlib.import_module(f"{package}.constants"))["SPCONV_ALLOW_TF32"] = True
            torch.backends.cuda.matmul.allow_tf32 = True

    def layer(self, coords: np.ndarray, channels: int, backward: bool = False) -> Call:
        """A 3×3×3 submanifold layer whose plan is already built, or both its gradients."""
        conv = self._placed(self.api.SubMConv3d(channels, channels, 3, bias=False, indice_key="plan")).train(backward)
        features = self._placed(torch.randn(len(coords), channels)).requires_grad_(backward)
        with torch.set_grad_enabled(backward):
            out = conv(self.api.SparseConvTensor(features, *self._sites(coords)))
        if not backward:
            return self._timed(lambda: conv(out).features)
        return self._timed(lambda: torch.autograd.grad(out.features, [features, conv.weight], features, True))

    def plan(self, coords: np.ndarray) -> Call:
        """On a CPU, the plan alone. Elsewhere, the plan with the narrowest layer that tensor cores run."""
        sites = self._sites(coords)
        if self.device == "cpu":
            geometry = [[3] * 3, [1] * 3, [1] * 3, [1] * 3, [0] * 3]
            return lambda: self.api.ops.get_indice_pairs(
                sites[0], 1, sites[1], self.api.ConvAlgo.Native, *geometry, True
            )
        conv, features = self._placed(self.api.SubMConv3d(16, 16, 3)).eval(), self._placed(torch.ones(len(coords), 16))
        return self._timed(lambda: conv(self.api.SparseConvTensor(features, *sites)).features)

    def max_pool(self, coords: np.ndarray, features: np.ndarray) -> Call:
        """A 2×2×2 pool with its plan."""
        pool, rows, sites = self.api.SparseMaxPool3d(2, 2).eval(), torch.tensor(features), self._sites(coords)
        return self._timed(lambda: pool(self.api.SparseConvTensor(rows, *sites)).features)

    def backbone(self, ours: Any, coords: np.ndarray, features: np.ndarray, shape: tuple[int, ...]) -> Call:
        """A newly made detection backbone, from coordinates to its dense output, with the channels second."""
        layers = []
        for conv, norm, _ in (unit.layers for unit in ours.units.layers):
            layers += [self._conv(conv), torch.nn.BatchNorm1d(norm.num_features, norm.epsilon), torch.nn.ReLU(True)]
        model, rows, sites = self.api.SparseSequential(*layers).eval(), torch.tensor(features), self._sites(coords)[0]
        return self._timed(lambda: model(self.api.SparseConvTensor(rows, sites, list(shape), 1)).dense())

    def unet(self, ours: Any, coords: np.ndarray, features: np.ndarray, train: bool = False) -> Call:
        """A newly made U-Net from coordinates: its output in evaluation mode, or one step of gradient descent."""
        parts = torch.nn.ModuleList()

        def twin(*layers: Any) -> Stage:
            return self._twin(layers, parts)

        if isinstance(ours, models.UNet):  # whose ReLUs are in its call
            stem, encoders, after = twin(ours.stem, nnx.relu, ours.encoders[0]), ours.encoders[1:], [nnx.relu]
        else:
            stem, encoders, after = twin(ours.stem), ours.encoders, []
        downs = [twin(down, *after, encoder) for down, encoder in zip(ours.downs, encoders, strict=True)]
        ups = [(twin(up, *after), twin(decoder)) for up, decoder in zip(ours.ups, ours.decoders, strict=True)]
        head, sites, rows = twin(ours.head), self._sites(coords), self._placed(torch.tensor(features))
        optimizer = torch.optim.SGD(self._placed(parts).train(train).parameters(), 1e-3)

        def forward() -> Any:
            x, skips = stem(self.api.SparseConvTensor(rows, *sites)), []
            for down in downs:
                skips.append(x.features)
                x = down(x)
            for up, decoder in reversed(ups):
                x = up(x)
                x = decoder(x.replace_feature(torch.cat([x.features, skips.pop()], 1)))
            return head(x).features

        def step() -> None:
            optimizer.zero_grad()
            with torch.enable_grad():
                forward().float().square().mean().backward()
            optimizer.step()

        return self._timed(step if train else forward)

    def _twin(self, ours: Any, parts: torch.nn.ModuleList) -> Stage:
        """What does the work of a layer, or of a tuple of them in turn. Its modules are added to `parts`."""
        if ours is nnx.relu:
            return lambda x: x.replace_feature(x.features.relu_())
        match ours:
            case tuple():
                stages = [self._twin(each, parts) for each in ours if each is not None]
                return lambda x: functools.reduce(lambda x, stage: stage(x), stages, x)
            case nn.Sequential():
                return self._twin(tuple(ours.layers), parts)
            case models.ConvNorm():
                return self._twin((ours.conv, ours.norm), parts)
            case models.ResidualBlock():
                return self._residual((ours.first, nnx.relu, ours.second), ours.shortcut, parts)
            case networks.Block():
                return self._residual(ours.body, ours.shortcut, parts)
            case nn.BatchNorm():
                norm = parts.append(torch.nn.BatchNorm1d(ours.num_features))[-1]
                return lambda x: x.replace_feature(norm(x.features))
        return parts.append(self._conv(ours))[-1]

    def _residual(self, body: Any, shortcut: Any, parts: torch.nn.ModuleList) -> Stage:
        main, side = self._twin(body, parts), self._twin((shortcut,), parts)
        return lambda x: (y := main(x)).replace_feature(y.features.add_(side(x).features).relu_())

    def _conv(self, ours: Any) -> Any:
        """The twin of one of our convolutions, with its weights."""
        kernel, arguments = np.array(ours.kernel[...]), (ours.in_features, ours.out_features, list(ours.kernel_size))
        stride = {"stride": list(ours.stride), "padding": list(ours.padding)} if hasattr(ours, "capacity") else {}
        twin = getattr(self.api, type(ours).__name__)(
            *arguments, **stride, bias=ours.use_bias, indice_key=ours.indice_key
        )
        one_tap = kernel[..., 0, 0].size == 1  # spconv reshapes such a weight where it should transpose it
        twin.weight.data.copy_(
            torch.tensor(kernel.reshape(twin.weight.shape) if one_tap else np.moveaxis(kernel, -1, 0))
        )
        if ours.use_bias:
            twin.bias.data.copy_(torch.tensor(np.array(ours.bias[...])))
        return twin

    def _sites(self, coords: np.ndarray) -> tuple[Any, list[int], int]:
        # A multiple of 16 keeps four strides of 2 from dropping the far border.
        shape = ((coords.max(0) // 16 + 1) * 16).tolist()
        return torch.tensor(np.pad(coords, ((0, 0), (1, 0))), device=self.device), shape, 1

    def _placed(self, value: Any) -> Any:
        return value.to(self.device, self.dtype)

    def _timed(self, run: Call) -> Call:
        return torch.no_grad()(run)


def on_one_thread(run: Call) -> np.ndarray:
    """spconv's CPU results are right on one thread only."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    result = run().numpy()
    torch.set_num_threads(threads)
    return result
