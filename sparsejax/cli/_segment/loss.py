"""What training minimises."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax.cli._segment.classes import LAS_OTHER
from sparsejax.cli._segment.inputs import Input

_RARE, _HEAVIEST = 0.04, 10.0  # a share of the labels, and the weight of a far rarer class
# Surveyors leave in LAS code 1 whatever they were unsure of, hedges and sheds too, so it is weak evidence.
_TRUST_IN_OTHER = 0.3
_IOU_SHARE = 0.5


def class_weights(classes: tuple[int, ...], files: Sequence[Input]) -> np.ndarray:
    """float32 `[classes]`, the weight of each one's points."""
    counts = np.array([sum(np.count_nonzero(roles.targets == code) for _, roles in files) for code in classes])
    weights = np.sqrt(_RARE * counts.sum() / np.maximum(counts, 1)).clip(1, _HEAVIEST).astype(np.float32)
    # Beside a single class, code 1 is as sure as that class.
    if len(classes) > 2 and all(scan.format == "las" for scan, _ in files):
        weights[np.equal(classes, LAS_OTHER)] *= _TRUST_IN_OTHER
    return weights


def loss_of(logits: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    """Cross-entropy, and what a smooth mean IoU lacks. In that mean a rare class counts as much as a common one."""
    truth, logs = jax.nn.one_hot(targets, logits.shape[1]) * weights[:, None], jax.nn.log_softmax(logits)
    cross_entropy = -(truth * logs).sum() / jnp.maximum(weights.sum(), 1)
    hits, true, predicted = (truth * jnp.exp(logs)).sum(0), truth.sum(0), (weights[:, None] * jnp.exp(logs)).sum(0)
    misses = jnp.where(true > 0, 1 - hits / jnp.maximum(true + predicted - hits, 1), 0)
    return cross_entropy + _IOU_SHARE * misses.sum() / jnp.maximum((true > 0).sum(), 1)
