"""`Linear` and `LayerNorm`, against Flax's layers of those names."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as flax_linen
from flax import nnx

import sparsejax as sj
from sparsejax import linen, models, nn
from support.oracle import assert_close, assert_equal, normal, random_sites


@pytest.fixture
def x(rng):
    return sj.sparse_tensor(normal(rng, 20, 8), random_sites(rng, 20, (4, 4, 4))[0], capacity=24)


def test_a_seed_gives_the_parameters_and_results_of_flaxs_layers(x):
    def network(layers, **norm):
        rngs = nnx.Rngs(0)
        parts = layers.LayerNorm(8, **norm, rngs=rngs), layers.Linear(8, 5, rngs=rngs), nnx.gelu
        return nn.Sequential(*parts, nn.GlobalPool("max"), layers.Linear(5, 2, rngs=rngs))

    ours, theirs = network(nn), network(nnx, epsilon=1e-5)
    jax.tree.map(assert_equal, nnx.state(ours), nnx.state(theirs))
    assert_close(ours(x), theirs(x))
    program = str(jax.make_jaxpr(lambda x: ours(x))(x))
    assert program.count("sparsejax_linear") == 1 and "tanh" not in program.replace("tanh_gelu", "")


def test_the_linen_modules_take_the_variables_of_linens_own(x):
    for ours, theirs in [(linen.Dense(5), flax_linen.Dense(5)), (linen.LayerNorm(), flax_linen.LayerNorm(1e-5))]:
        variables = theirs.init(jax.random.key(0), x.features)
        jax.tree.map(assert_equal, ours.init(jax.random.key(0), x), variables)
        variables = jax.tree.map(lambda leaf: leaf + 0.5, variables)
        assert_close(ours.apply(variables, x).features[:20], theirs.apply(variables, x.features)[:20])


@pytest.mark.parametrize(("name", "sizes"), [("Linear", (8, 8)), ("LayerNorm", (8,))])
def test_a_layers_dtype_is_its_results(x, name, sizes):
    out = getattr(nn, name)(*sizes, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))(x)
    assert out.dtype == jnp.bfloat16
    wide = getattr(nnx, name)(*sizes, rngs=nnx.Rngs(0))
    x = x.astype(jnp.bfloat16).astype("f")
    if name == "Linear":
        wide.kernel[...] = wide.kernel[...].astype(jnp.bfloat16).astype("f")
    assert_close(out.features[:20], wide(x.features[:20]))


def test_a_block_runs_whatever_stands_in_a_parts_place(x):
    class Halved(nnx.Linear):
        def __call__(self, rows):
            return super().__call__(rows) / 2

    block, groups = models.TransformerBlock(8, 2, rngs=nnx.Rngs(0)), sj.sample_groups(x.grid)
    expected = nnx.jit(lambda block: block(x, groups).features)(block)
    mlp, attention = block.mlp[0], block.attn

    # Each change is made up for, so that only a part that is passed over gives another result.
    attention.qkv.kernel[...] -= 1
    attention.qkv = nnx.LoRA(8, 1, 24, base_module=attention.qkv, rngs=nnx.Rngs(1))
    attention.qkv.lora_a[...], attention.qkv.lora_b[...] = jnp.ones((8, 1)), jnp.ones((1, 24))
    object.__setattr__(attention.proj, "__class__", Halved)
    mlp["fc2"].dot_general = lambda *arguments, **options: jax.lax.dot_general(*arguments, **options) / 2
    for layer in (attention.proj, mlp["fc2"]):
        layer.kernel[...] *= 2
    attention.proj.bias[...] *= 2
    conv = nn.SubMConv3d(8, 32, 1, rngs=nnx.Rngs(0))
    conv.kernel[...], conv.bias[...] = mlp["fc1"].kernel[...][None, None, None], mlp["fc1"].bias[...]
    mlp["fc1"] = conv
    assert_close(nnx.jit(lambda block: block(x, groups).features)(block), expected)


def test_a_block_multiplies_and_normalises_only_in_kernels(x):
    block = models.TransformerBlock(8, 2, rngs=nnx.Rngs(0))
    program = str(jax.make_jaxpr(lambda x: block(x, sj.sample_groups(x.grid)))(x))
    assert "sparsejax_linear" in program and not any(name in program for name in ("dot_general", "rsqrt", "erf"))


def test_integer_features_and_arrays_are_taken_as_flax_takes_them(x):
    layer, whole = nn.Linear(8, 3, rngs=nnx.Rngs(0)), x.astype(np.int32)
    expected = np.asarray(whole.features) @ np.asarray(layer.kernel[...], np.float64)
    assert_close(layer(whole).features, expected)
    assert_close(nn.Sequential(layer, nnx.relu)(whole.features.astype("f")), np.maximum(expected, 0))


def test_bad_input_is_named(x):
    with pytest.raises(ValueError, match=r"8 channels.*in_features=3"):
        nn.Linear(3, 2, rngs=nnx.Rngs(0))(x)
    with pytest.raises(ValueError, match=r"8 channels.*num_features=3"):
        nn.LayerNorm(3, rngs=nnx.Rngs(0))(x)
    with pytest.raises(TypeError, match="x must be a SparseTensor"):
        nn.Linear(8, 8, rngs=nnx.Rngs(0))(x.features, residual=x)
