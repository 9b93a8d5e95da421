"""`linen.wrap` neither changes the caller's modules nor loses a model's state."""

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

from sparsejax import linen
from support.checks import assert_equal

pytestmark = pytest.mark.usefixtures("standard_promotion")
KEY, X = jax.random.key(0), np.float32([[1, 2, 3]])


class Holder(nnx.Module):
    """`use(held, x)`, for whatever `make(rngs)` gives."""

    def __init__(self, make, use, rngs):
        self.held, self.use = nnx.data(make(rngs)), use

    def __call__(self, x):
        return self.use(self.held, x)


@pytest.mark.parametrize("by", ["argument", "closure"])
def test_a_pretrained_module_is_left_as_it_was(by):
    pretrained = nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(1)), nnx.BatchNorm(2, rngs=nnx.Rngs(1)))
    pretrained.eval()
    expected = pretrained(X)
    module = (
        linen.wrap(lambda inner: nnx.Sequential(inner), pretrained)
        if by == "argument"
        else linen.wrap(lambda: pretrained)
    )
    variables = module.init(KEY, X, train=True)
    assert_equal(module.apply(variables, X, train=False), expected)
    step = jax.jit(lambda variables: module.apply(variables, X, train=True, mutable="batch_stats"))
    step(jax.tree.map(lambda value: value + 1, variables))
    assert_equal(pretrained(X), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda rngs: [rngs.normal((3,)), rngs.normal((3,))],
        lambda rngs: nnx.List([rngs.normal((3,))]),
        lambda rngs: {"gains": (rngs.normal((3,)),)},
        lambda rngs: np.random.default_rng().normal(size=3).astype(np.float32),
        lambda rngs: nnx.Param({"gain": rngs.normal((3,))}),
    ],
    ids=["list", "nnx.List", "dict", "NumPy", "a variable of several arrays"],
)
def test_random_arrays_are_the_same_in_init_and_apply(make):
    module = linen.wrap(
        Holder, make, lambda held, x: x * sum(jax.tree.leaves(list(held) if isinstance(held, nnx.List) else held))
    )
    expected, variables = module.init_with_output(KEY, X, train=False)
    restored = serialization.msgpack_restore(serialization.to_bytes(variables))
    assert_equal(jax.jit(lambda variables: module.apply(variables, X, train=False))(restored), expected)
    with pytest.raises(ValueError, match="has no held"):
        module.apply({}, X, train=False)


def test_a_constant_that_is_not_random_need_not_be_stored():
    module = linen.wrap(
        Holder, lambda rngs: [jnp.arange(3.0), np.array(2)], lambda held, x: (x * held[0])[:, : held[1]]
    )
    for variables in (module.init(KEY, X, train=False), {}):
        assert jax.jit(lambda variables: module.apply(variables, X, train=False))(variables).tolist() == [[0, 2]]


@pytest.mark.parametrize("make", [lambda rngs: rngs, lambda rngs: nnx.Rngs(7)], ids=["given", "its own seed"])
def test_noise_needs_a_key_and_follows_it(make):
    module = linen.wrap(Holder, make, lambda rngs, x: x + jax.random.normal(rngs.noise(), x.shape))
    variables = module.init(KEY, X, train=False)
    keys = (jax.random.key(1), jax.random.PRNGKey(1), jax.random.key(2))
    first, again, other = (module.apply(variables, X, train=False, rngs={"noise": key}) for key in keys)
    assert (first == again).all() and (first != other).all()
    with pytest.raises(flax.errors.InvalidRngError, match="rngs="):
        module.apply(variables, X, train=False)


class Count(nnx.Variable):
    pass


def counted(count, x):
    count[...] += 1
    return x


@pytest.mark.parametrize("train", [True, False])
def test_a_variable_that_is_written_must_be_mutable(train):
    module = linen.wrap(Holder, lambda rngs: Count(jnp.zeros(())), counted)
    variables = module.init(KEY, X, train=train)
    assert module.apply(variables, X, train=train, mutable="Count")[1] == {"Count": {"held": 1}}
    with pytest.raises(flax.errors.ModifyScopeVariableError, match="Count"):
        module.apply(variables, X, train=train)


def test_a_transformation_inside_is_no_write_and_draws_nothing():
    def make(rngs):
        return nnx.Sequential(nnx.BatchNorm(3, epsilon=0, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    for transform in (nnx.remat, nnx.jit):
        module = linen.wrap(Holder, make, transform(lambda inner, x: inner(x)))
        assert_equal(module.apply(module.init(KEY, X, train=False), X, train=False), X)


def test_a_list_among_the_arguments_may_change_afterwards():
    widths = [2]
    module = linen.wrap(lambda widths, rngs: nnx.Linear(3, sum(widths), rngs=rngs), widths)
    widths.append(5)
    assert module.init_with_output(KEY, X, train=False)[0].shape == (1, 2)
