"""The first formats with a checksum open as the earlier ones do, from which they were recorded."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from release import released_2
from release.record_3 import RECORDED, SAVED, checkpoints_at

from sparsejax import models, nn
from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment.saving import load_model
from sparsejax.cli._segment.state import arrays_of
from support.stored import flips, read_archive


def test_a_saved_model():
    model, earlier = models.load(SAVED), models.load(SAVED.with_name("saved_version_1"))
    assert model.head.bias.dtype == jnp.bfloat16 and model.stem.norm.use_running_average
    np.testing.assert_equal(arrays_of(model, ""), arrays_of(earlier, ""))


def test_the_segmenters_folder():
    trained, earlier = (load_model(folder / "model") for folder in (RECORDED, released_2.RECORDED))
    np.testing.assert_equal(trained.arrays, earlier.arrays)
    assert trained.design == earlier.design
    assert nn.get_capacities(trained.exportable) == nn.get_capacities(earlier.exportable)


def test_the_segmenters_checkpoint_unless_it_is_damaged(tmp_path):
    shutil.copy(RECORDED / "training.checkpoint", tmp_path)
    checkpoints = checkpoints_at(tmp_path / "training.checkpoint")
    assert checkpoints.resume().step == 80
    found = arrays_of(checkpoints.model, "model") | arrays_of(checkpoints.optimizer, "optimizer")
    np.testing.assert_equal(found, read_archive(released_2.RECORDED / "training.checkpoint")[1])
    for _ in flips(checkpoints.path, [10, 50_000, checkpoints.path.stat().st_size - 1]):
        with pytest.raises(Refusal, match="the checkpoint is damaged"):
            checkpoints.resume()
