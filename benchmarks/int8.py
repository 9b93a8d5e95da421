"""int8 beside float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sparsejax as sj
from benchmarks.measure import take_turns
from benchmarks.networks import INPUTS, NETWORKS, fitted
from benchmarks.workloads import Figures, build_plan, from_coordinates, layer, normal, rng, spot_check
from sparsejax import quant


def int8(coords: np.ndarray) -> Figures:
    plan = build_plan(coords)
    rows, few = spot_check(plan)
    run = functools.partial(quant.conv_bias_activation, in_scale=1, kernel_scale=1, out_scale=999, activation="relu")
    for width in (64, 128):
        codes, kernel = (
            jnp.asarray(rng.integers(-128, 128, (*axes, width), np.int8))
            for axes in [coords.shape[:1], (3, 3, 3, width)]
        )
        layers = [functools.partial(jax.jit(run), x, kernel, None, plan) for x in (codes, jnp.maximum(codes, 0))]
        for ours in layers:
            np.testing.assert_array_equal(ours()[rows], run(ours.args[0], kernel, None, few, backend="reference"))
        signed, rectified, floating = take_turns(*layers, layer(plan, width, width))
        yield "int8 layer: speed over float32", f"{width} channels", floating / signed
        yield "int8 layer after a ReLU: speed over float32", f"{width} channels", floating / rectified

    x = sj.sparse_tensor(normal(len(coords), INPUTS), coords)
    for network in NETWORKS:
        model = fitted(network, coords)
        model.eval()
        sides = [from_coordinates(each, x.features, coords) for each in (model, quant.quantize(model, [x]))]
        if not jnp.linalg.norm(sides[1]() - sides[0]()) < 0.03 * jnp.linalg.norm(sides[0]()):
            raise SystemExit("error: the int8 U-Net is more than 3% from the float one")
        floating, integer = take_turns(*sides, rounds=4)
        print(f"  {network}: float32 {floating:.2f} s, int8 {integer:.2f} s")
        yield "int8 U-Net from coordinates: speed over float32", network, floating / integer
