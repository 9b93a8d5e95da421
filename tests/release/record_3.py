"""Records the first formats with a checksum, from what the earlier ones hold. Run it only where they are not recorded.

python -m release.record_3
"""

import dataclasses
from pathlib import Path

import jax.numpy as jnp
from flax import nnx
from release import released_2

from sparsejax import models
from sparsejax.cli._segment.checkpoints import DESIGN, Checkpoints
from sparsejax.cli._segment.saving import load_model, save_model
from sparsejax.cli._segment.training import Schedule, _optimizer
from support.stored import read_archive

RECORDED = Path(__file__).parent / "version_3"
SAVED = Path(__file__).parents[1] / "models/saved_version_2"


def checkpoints_at(path):
    """Of the run that version 2 recorded, with a model and an optimizer for them to fill."""
    recipe = read_archive(released_2.RECORDED / "training.checkpoint")[0]["recipe"]
    model = load_model(released_2.RECORDED / "model").exportable
    recipe[DESIGN] = dataclasses.asdict(model.design)
    optimizer = nnx.eval_shape(lambda model: _optimizer(model, Schedule(100, 4e-3, 64.0, 0, 80, None)), model)
    return Checkpoints(path, recipe, model, optimizer)


if __name__ == "__main__":
    RECORDED.mkdir()
    model = models.load(SAVED.with_name("saved_version_1"))
    model.head.bias.set_value(model.head.bias[...].astype(jnp.bfloat16))
    models.save(model, SAVED)
    save_model(RECORDED / "model", load_model(released_2.RECORDED / "model").exportable)
    checkpoints = checkpoints_at(released_2.RECORDED / "training.checkpoint")
    progress, checkpoints.path = checkpoints.resume(), RECORDED / "training.checkpoint"
    checkpoints.save(progress)
