"""A segmenter that takes the terrain and colour opens with the same results, so neither input may change."""

import shutil

import numpy as np
import pytest
from release.record_4 import RECORDED, TRAINING

from support.oracle import assert_close
from support.surveys import segment


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "words", [("--load", RECORDED / "model"), (*TRAINING, "--resume")], ids=["model", "checkpoint"]
)
def test_the_segmenter_predicts_as_it_did(tmp_path, words):
    shutil.copy(RECORDED / "training.checkpoint", tmp_path)
    segment(*words, "--test", RECORDED / "scan.npz", "--confidence", "--out", tmp_path)
    assert_close(np.load(tmp_path / "scan_confidence.npy"), np.load(RECORDED / "scan_confidence.npy"))
