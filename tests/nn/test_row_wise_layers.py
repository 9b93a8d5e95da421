"""`Linear` and `LayerNorm`, against Flax's layers of those names."""

import jax
import jax.numpy as jnp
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
    if name == "Linear":  # which rounds its operands
        x = x.astype(jnp.bfloat16).astype("f")
        wide.kernel[...] = wide.kernel[...].astype(jnp.bfloat16).astype("f")
    assert_close(out.features[:20], wide(x.features[:20]))


def test_a_block_runs_whatever_layers_stand_in_its_own_ones_places(x):
    """As after fine-tuning with adapters, or from a pickle of an earlier release."""
    block, groups = models.TransformerBlock(8, 2, rngs=nnx.Rngs(0)), sj.sample_groups(x.grid)
    expected = nnx.jit(lambda block: block(x, groups).features)(block)
    for _, layer in nnx.iter_modules(block):
        if isinstance(layer, nn.Linear | nn.LayerNorm):
            object.__setattr__(layer, "__class__", getattr(nnx, type(layer).__name__))
    block.attn.qkv = nnx.LoRA(8, 2, 24, base_module=block.attn.qkv, rngs=nnx.Rngs(1))  # it starts by adding zeros
    assert_close(nnx.jit(lambda block: block(x, groups).features)(block), expected)


def test_bad_input_is_named(x):
    with pytest.raises(ValueError, match=r"8 channels.*in_features=3"):
        nn.Linear(3, 2, rngs=nnx.Rngs(0))(x)
    with pytest.raises(ValueError, match=r"8 channels.*num_features=3"):
        nn.LayerNorm(3, rngs=nnx.Rngs(0))(x)
    with pytest.raises(TypeError, match="x must be a SparseTensor"):
        nn.Linear(8, 8, rngs=nnx.Rngs(0))(x.features, residual=x)
