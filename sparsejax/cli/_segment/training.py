"""The training loop."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

from sparsejax import nn
from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment.ahead import one_ahead
from sparsejax.cli._segment.checkpoints import DESIGN, Checkpoints, Progress, digest
from sparsejax.cli._segment.classes import Merger, translate
from sparsejax.cli._segment.clouds import Cloud
from sparsejax.cli._segment.crops import WINDOWS, Crops
from sparsejax.cli._segment.inputs import Input
from sparsejax.cli._segment.loss import class_weights, loss_of
from sparsejax.cli._segment.network import Batch, Segmenter, as_tensor, with_room
from sparsejax.cli._segment.options import Options
from sparsejax.cli._segment.prediction import capacity_for, predict
from sparsejax.cli._segment.scores import Scores
from sparsejax.cli._segment.state import arrays_of, fill
from sparsejax.lidar._scan import NO_CODE

_STEPS, _DEMO_STEPS = 3600, 100
_LEARNING_RATE, _FINE_TUNING_RATE = 1e-2, 2.5e-3
_WINDOW_METRES, _WINDOW_VOXELS = 32.0, 64.0
_FITTING_BATCHES = 8


@dataclasses.dataclass(frozen=True)
class Schedule:
    steps: int
    learning_rate: float  # at its peak
    window: float  # in voxels
    seed: int
    checkpoint_every: int
    loaded: Path | None  # the model that is fine-tuned

    @classmethod
    def of(cls, options: Options, voxel_size: float) -> "Schedule":
        return cls(
            steps=options.steps or (_STEPS if options.train else _DEMO_STEPS),
            learning_rate=_FINE_TUNING_RATE if options.load else _LEARNING_RATE,
            window=options.window / voxel_size if options.window else max(_WINDOW_METRES / voxel_size, _WINDOW_VOXELS),
            seed=options.seed,
            checkpoint_every=options.checkpoint_every,
            loaded=options.load,
        )


class Training:
    """A run that is ready to start: making it raises whatever is wrong with its data or its checkpoint.

    Args:
        model: is trained in place.
        training: the files to learn from.
        validation: those on which the best checkpoint is chosen, if any.
        schedule: the run's options.
        checkpoint: its file.
        resume: whether to go on from that file.
    """

    def __init__(
        self,
        model: Segmenter,
        training: Sequence[Input],
        validation: Sequence[Input],
        schedule: Schedule,
        checkpoint: Path,
        resume: bool,
    ) -> None:
        self._model, self._schedule = model, schedule
        self._optimizer = _optimizer(model, schedule)
        self._judge = _Judge(model, validation) if validation else None
        clouds = [_with_targets(model, each) for each in training]
        self._crops = Crops(clouds, model.design, schedule.window, schedule.seed)
        self._class_weights = jnp.asarray(class_weights(model.design.classes, training))
        recipe = {
            DESIGN: dataclasses.asdict(model.design),
            "--steps": schedule.steps,
            "--seed": schedule.seed,
            "--window": schedule.window,
            "--load": schedule.loaded and str(schedule.loaded.resolve()),
            "the files of --train": digest(training, model.design),
            "the files of --validate": digest(validation, model.design),
            "--checkpoint-every": schedule.checkpoint_every if validation else None,
        }
        self._checkpoints = Checkpoints(checkpoint, recipe, model, self._optimizer)
        self._progress = self._checkpoints.resume() if resume else self._checkpoints.start()

    def run(self) -> None:
        """Leaves the model in evaluation mode."""
        model, progress, schedule = self._model, self._progress, self._schedule
        model.train()
        # Crops differ so much that a long run's norms should average over more of them.
        model.set_attributes(nn.BatchNorm, momentum=float(np.clip(1 - 100 / schedule.steps, 0.9, 0.98)))
        step = nn.auto_jit(_step, capacities=progress.capacities)
        with (
            one_ahead(map(self._crops.batch, range(progress.step, schedule.steps))) as batches,
            tqdm(desc="training", unit="step", initial=progress.step, total=schedule.steps) as bar,
        ):
            for batch in batches:
                loss = float(step(model, self._optimizer, batch, self._class_weights))
                if not np.isfinite(loss):
                    raise Refusal("--train", f"the loss is not finite at step {progress.step + 1}")
                progress.step += 1
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()
                if progress.step % schedule.checkpoint_every == 0 or progress.step == schedule.steps:
                    self._validate(progress)
                    progress.capacities = step.capacities
                    self._checkpoints.save(progress)
        if progress.best:
            print(f"Keeping the model of step {progress.best_step}, which validates best.")
            fill(model, "best", progress.best)
        model.eval()
        # Those that it is saved with, which are then the same whether or not the run was resumed.
        samples = (as_tensor(self._crops.batch(number), WINDOWS) for number in range(_FITTING_BATCHES))
        nn.fit_capacities(model, samples, relative=True)

    def _validate(self, progress: Progress) -> None:
        if self._judge:
            score = self._judge.mean_iou(self._model)
            tqdm.write(f"step {progress.step}: validation IoU {score:.3f}")
            if score >= progress.best_score:
                progress.best_score, progress.best_step = score, progress.step
                progress.best = arrays_of(self._model, "best")


class _Judge:
    """Scores a model on the validation files. Its own copy is in evaluation mode, and cannot overflow."""

    def __init__(self, model: Segmenter, files: Sequence[Input]) -> None:
        self._copy = with_room(model)
        self._copy.eval()
        self._clouds = [(Cloud(scan, roles.seen, model.design), roles.truth[roles.seen]) for scan, roles in files]
        self._capacity = capacity_for(max(len(cloud) for cloud, _ in self._clouds))

    def mean_iou(self, model: Segmenter) -> float:
        nnx.update(self._copy, nnx.state(model))
        merger, scores = Merger.of(model.design.classes, {}), Scores()
        for cloud, truth in self._clouds:
            choices = predict(self._copy, cloud, self._capacity, merger.matrix, quiet=True).choices
            scores += Scores.of(truth, np.array(merger.classes, np.int32)[choices])
        return scores.mean_iou or 0.0


def _with_targets(model: Segmenter, file: Input) -> tuple[Cloud, np.ndarray]:
    scan, roles = file
    places = {code: place for place, code in enumerate(model.design.classes)} | {NO_CODE: NO_CODE}
    targets = translate(roles.targets[roles.seen], places.__getitem__, np.int32)
    return Cloud(scan, roles.seen, model.design), targets


def _optimizer(model: Segmenter, schedule: Schedule) -> nnx.Optimizer:
    rates = optax.warmup_cosine_decay_schedule(0, schedule.learning_rate, schedule.steps // 20, schedule.steps + 1)
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rates, weight_decay=0.2))
    return nnx.Optimizer(model, optax.flatten(adam), wrt=nnx.Param)  # one flat vector compiles faster than many


def _step(model: Segmenter, optimizer: nnx.Optimizer, batch: Batch, weights: jax.Array) -> jax.Array:
    """Builds every plan and takes one gradient step, in one program."""

    def mean_loss(model: Segmenter) -> jax.Array:
        described = model(as_tensor(batch, WINDOWS))
        logits = model.head(described.features, batch["points"])
        labelled = batch["mask"] & (batch["targets"] != NO_CODE)
        return loss_of(logits, batch["targets"], jnp.where(labelled, batch["weights"] * weights[batch["targets"]], 0))

    loss, gradients = nnx.value_and_grad(mean_loss)(model)
    optimizer.update(model, gradients)
    return loss
