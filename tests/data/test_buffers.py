"""A loader may refill one buffer for each sample."""

import numpy as np
import pytest

import sparsejax as sj
from sparsejax import data


def refilled(as_sample):
    features, coords = np.zeros((1, 1), np.float32), np.zeros((1, 1), np.int32)
    for value in range(3):
        features[...] = coords[...] = value
        yield as_sample(features, coords)


@pytest.mark.parametrize("join", [data.collate, lambda samples: next(data.pack(samples, capacity=3, batch_size=3))])
def test_batches_on_the_host(join):
    assert join(refilled(lambda features, _: {"values": features}))["values"][:3, 0].tolist() == [0, 1, 2]


def test_collate():
    x = sj.collate(refilled(lambda *pair: pair))
    assert x.features[:, 0].tolist() == x.coords[:, 0].tolist() == [0, 1, 2]


def test_a_tensor_owns_its_features():
    memory = np.zeros(2**20 + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # JAX may use an array in place if it is aligned
    buffer = memory[start : start + 2**20].reshape(1, -1)
    x = sj.SparseTensor(buffer, sj.make_grid([[0]]))
    buffer[...] = 1
    assert not np.asarray(x.features).any()
