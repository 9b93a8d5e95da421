"""The networks whose whole steps are timed, and their dense twins. They run on any release."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn

INPUTS, CLASSES = 4, 20


class Block(nn.SparseModule):
    def __init__(self, inputs: int, width: int, key: str, **common: Any) -> None:
        self.body = nn.Sequential(
            *conv_norm(nn.SubMConv3d, inputs, width, 3, indice_key=key, **common),
            nnx.relu,
            *conv_norm(nn.SubMConv3d, width, width, 3, indice_key=key, **common),
        )
        projection = [] if inputs == width else conv_norm(nn.SubMConv3d, inputs, width, 1, **common)
        self.shortcut = nn.Sequential(*projection)

    def __call__(self, x: sj.SparseTensor) -> sj.SparseTensor:
        return (self.body(x) + self.shortcut(x)).map(nnx.relu)


class DeepUNet(nn.SparseModule):
    """38 convolutions on five levels, written as a user would, with no thought of fusion."""

    def __init__(self, widths: Sequence[int] = (32, 32, 64, 128, 256), **common: Any) -> None:
        def unit(kind: type, inputs: int, outputs: int, size: int, **options: Any) -> nn.Sequential:
            return nn.Sequential(*conv_norm(kind, inputs, outputs, size, **options, **common), nnx.relu)

        def stage(level: int, inputs: int, blocks: int) -> nn.Sequential:
            sizes = [inputs] + [widths[level]] * (blocks - 1)
            return nn.Sequential(*(Block(size, widths[level], f"level{level}", **common) for size in sizes))

        upper = range(len(widths) - 1)
        self.stem = unit(nn.SubMConv3d, INPUTS, widths[0], 3, indice_key="level0")
        self.downs = nnx.List(
            unit(nn.SparseConv3d, widths[i], widths[i + 1], 2, stride=2, indice_key=f"down{i}") for i in upper
        )
        self.encoders = nnx.List(stage(i + 1, widths[i + 1], 2) for i in upper)
        self.ups = nnx.List(
            unit(nn.SparseInverseConv3d, widths[i + 1], widths[i], 2, indice_key=f"down{i}") for i in upper
        )
        self.decoders = nnx.List(stage(i, 2 * widths[i], 1) for i in upper)
        self.head = nn.SubMConv3d(widths[0], CLASSES, 1, **common)

    def __call__(self, x: sj.SparseTensor) -> sj.SparseTensor:
        x, skips = self.stem(x), []
        for down, encoder in zip(self.downs, self.encoders, strict=True):
            skips.append(x)
            x = encoder(down(x))
        for up, decoder, skip in reversed(list(zip(self.ups, self.decoders, skips, strict=True))):
            x = decoder(sj.concat([up(x), skip]))
        return self.head(x)


def conv_norm(kind: type, inputs: int, outputs: int, size: int, **options: Any) -> list[nn.SparseModule]:
    return [kind(inputs, outputs, size, use_bias=False, **options), nn.BatchNorm(outputs, rngs=options["rngs"])]


NETWORKS: dict[str, Callable[..., nnx.Module]] = {
    "models.UNet": lambda **options: models.UNet(INPUTS, CLASSES, rngs=nnx.Rngs(0), **options),
    "38 convolutions": lambda **options: DeepUNet(rngs=nnx.Rngs(0), **options),
}


class DenseTwin(nnx.Module):
    """A `Linear` for each convolution, with its rows and channels, and after all but the last a norm and a ReLU."""

    def __init__(self, shapes: Sequence[tuple[int, int, int]]) -> None:
        rngs, last = nnx.Rngs(0), len(shapes) - 1
        self.rows = tuple(rows for rows, _, _ in shapes)
        self.linears = nnx.List(nnx.Linear(*shape[1:], use_bias=i == last, rngs=rngs) for i, shape in enumerate(shapes))
        self.norms = nnx.List(nnx.BatchNorm(outputs, rngs=rngs) for _, _, outputs in shapes[:last])

    def __call__(self, x: jax.Array) -> jax.Array:
        for rows, linear, norm in zip(self.rows, self.linears, [*self.norms, None], strict=True):
            x = x[:rows, : linear.in_features]
            x = linear(jnp.pad(x, ((0, rows - len(x)), (0, linear.in_features - x.shape[1]))))
            x = x if norm is None else nnx.relu(norm(x))
        return x


class Step:
    """A training step from coordinates, with Adam. Each call goes on from the state that the last one left."""

    def __init__(self, model: Any, coords: np.ndarray, capacity: int | None = None) -> None:
        rng, rows = np.random.default_rng(0), capacity or len(coords)
        features, labels = rng.standard_normal((rows, INPUTS), np.float32), rng.integers(0, CLASSES, rows, np.int32)
        padded = np.pad(coords, ((0, rows - len(coords)), (0, 0)))
        self.batch = jax.device_put((features, padded, np.arange(rows) < len(coords), labels))
        graph, self.state = nnx.split((model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)))

        def step(state: Any, features: jax.Array, coords: jax.Array, mask: jax.Array, labels: jax.Array) -> Any:
            def loss_of(model: Any) -> jax.Array:
                dense = isinstance(model, DenseTwin)
                logits = model(features) if dense else model(sj.sparse_tensor(features, coords, mask=mask)).features
                return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean(
                    where=mask
                )

            model, optimizer = nnx.merge(graph, state)
            loss, gradients = nnx.value_and_grad(loss_of)(model)
            optimizer.update(model, gradients)
            return nnx.state((model, optimizer)), loss

        self.jitted = jax.jit(step)

    def compiled(self) -> jax.stages.Compiled:
        return self.jitted.lower(self.state, *self.batch).compile()

    def __call__(self) -> jax.Array:
        self.state, loss = self.jitted(self.state, *self.batch)
        return loss


def fitted(network: str, coords: np.ndarray, spare: int = 1, **options: Any) -> Any:
    """The network, with `spare` times the rows that these sites need on each level."""
    model, needs = NETWORKS[network](**options), _needs(network, coords.astype(np.int32).tobytes())
    nn.set_capacities(model, {name: spare * rows for name, rows in needs.items()})
    return model


@functools.cache
def _needs(network: str, sites: bytes) -> dict[str, Any]:
    coords = np.frombuffer(sites, np.int32).reshape(-1, 3)
    sample = sj.sparse_tensor(np.zeros((len(coords), INPUTS), np.float32), coords)
    return nn.get_capacities(nn.fit_capacities(NETWORKS[network](), [sample], headroom=1))
