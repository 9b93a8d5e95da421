"""A spconv U-Net, its twin in sparsejax, and the one call that moves the weights across.

With spconv installed, both run on a random cloud. Without it, the twin is checked against a recording of spconv.
"""

import importlib.util
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import sparsejax as sj
from sparsejax import interop, nn

RECORDING = Path(__file__).parent.parent / "tests/support/peers/spconv/unet3d_concat_k3_s2_p1.npz"


def spconv_unet() -> Any:
    import spconv.pytorch as spconv
    import torch

    def unit(kind: Any, inputs: int, outputs: int, key: str, **geometry: int) -> Any:
        conv = kind(inputs, outputs, 3, indice_key=key, bias=False, **geometry)
        return spconv.SparseSequential(conv, torch.nn.BatchNorm1d(outputs, eps=1e-3), torch.nn.ReLU())

    def concat(a: Any, b: Any) -> Any:
        return a.replace_feature(torch.cat([a.features, b.features], 1))

    class UNet(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.enc0 = unit(spconv.SubMConv3d, 3, 4, "s0")
            self.down1 = unit(spconv.SparseConv3d, 4, 6, "d1", stride=2, padding=1)
            self.enc1 = unit(spconv.SubMConv3d, 6, 6, "s1")
            self.down2 = unit(spconv.SparseConv3d, 6, 8, "d2", stride=2, padding=1)
            self.enc2 = unit(spconv.SubMConv3d, 8, 8, "s2")
            self.up2 = unit(spconv.SparseInverseConv3d, 8, 6, "d2")
            self.dec1 = unit(spconv.SubMConv3d, 12, 6, "s1")
            self.up1 = unit(spconv.SparseInverseConv3d, 6, 4, "d1")
            self.dec0 = unit(spconv.SubMConv3d, 8, 4, "s0")
            self.head = spconv.SubMConv3d(4, 5, 1)

        def forward(self, x: Any) -> Any:
            fine = self.enc0(x)
            middle = self.enc1(self.down1(fine))
            x = self.dec1(concat(self.up2(self.enc2(self.down2(middle))), middle))
            return self.head(self.dec0(concat(self.up1(x), fine)))

    return UNet()


class UNet(nn.SparseModule):
    def __init__(self, rngs: nnx.Rngs) -> None:
        def unit(kind: Any, inputs: int, outputs: int, key: str, **geometry: int) -> nn.Sequential:
            conv = kind(inputs, outputs, 3, indice_key=key, use_bias=False, **geometry, rngs=rngs)
            return nn.Sequential(conv, nn.BatchNorm(outputs, epsilon=1e-3, momentum=0.9, rngs=rngs), nnx.relu)

        self.enc0 = unit(nn.SubMConv3d, 3, 4, "s0")
        self.down1 = unit(nn.SparseConv3d, 4, 6, "d1", stride=2, padding=1)
        self.enc1 = unit(nn.SubMConv3d, 6, 6, "s1")
        self.down2 = unit(nn.SparseConv3d, 6, 8, "d2", stride=2, padding=1)
        self.enc2 = unit(nn.SubMConv3d, 8, 8, "s2")
        self.up2 = unit(nn.SparseInverseConv3d, 8, 6, "d2")
        self.dec1 = unit(nn.SubMConv3d, 12, 6, "s1")
        self.up1 = unit(nn.SparseInverseConv3d, 6, 4, "d1")
        self.dec0 = unit(nn.SubMConv3d, 8, 4, "s0")
        self.head = nn.SubMConv3d(4, 5, 1, rngs=rngs)

    def __call__(self, x: sj.SparseTensor) -> sj.SparseTensor:
        fine = self.enc0(x)
        middle = self.enc1(self.down1(fine))
        x = self.dec1(sj.concat([self.up2(self.enc2(self.down2(middle))), middle]))
        return self.head(self.dec0(sj.concat([self.up1(x), fine])))


def run_spconv() -> tuple[Any, ...]:
    """The state, the sites (sample first), their extent, the features and the output."""
    if importlib.util.find_spec("spconv") is None:
        print("spconv is not installed, so its side is a recording.")
        case = np.load(RECORDING)
        state = {name.removeprefix("state/"): case[name] for name in case if name.startswith("state/")}
        return state, case["coords"], json.loads(str(case["spec"]))["spatial_shape"], case["features"], case["out"]
    import spconv.pytorch as spconv
    import torch

    torch.set_num_threads(1)  # spconv's CPU results are right on one thread only
    model, shape = spconv_unet(), [14, 12, 10]
    sites = (torch.rand(2, *shape) < 0.1).nonzero().int().contiguous()
    x = spconv.SparseConvTensor(torch.randn(len(sites), 3), sites, shape, 2)
    with torch.no_grad():
        for _ in range(30):  # gives the norms real statistics
            model(x)
        return model.state_dict(), sites.numpy(), shape, x.features.numpy(), model.eval()(x).features.numpy()


def main() -> None:
    state, sites, shape, features, expected = run_spconv()
    model = interop.load_state_dict(UNet(nnx.Rngs(0)), state, source="spconv")
    model.eval()
    x = sj.sparse_tensor(features, sites[:, 1:], sites[:, 0], batch_size=2, spatial_shape=shape)
    # Closing over the grid lets jit count each level's rows. For changing clouds, call nn.fit_capacities.
    out = jax.jit(lambda features: model(x.with_features(features)).features)(x.features)
    print(f"{len(state)} entries loaded; largest difference from spconv: {abs(out - expected).max():.1e}")


if __name__ == "__main__":
    main()
