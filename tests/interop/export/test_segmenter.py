"""`sparsejax segment --onnx`, and the page that runs its file."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from flax import nnx

from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.network import Segmenter
from sparsejax.cli._segment.saving import save_model
from support.exporting import running
from support.surveys import POINTS, segment

PAGE = Path(__file__).parents[3] / "docs/segment-onnx.md"
WITHOUT_JAX = "import sys; sys.modules.update(dict.fromkeys(['jax', 'sparsejax', 'onnx']))\n"


@pytest.mark.usefixtures("standard_promotion")
def test_the_file_classifies_as_the_command_does(tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(
        Path("model"),
        Segmenter(Design((2, 3, 4, 6), 0.5, (8, 16), inputs=("floors", "terrain", "colour")), nnx.Rngs(0)),
    )
    points = np.round(POINTS * 256) / 256  # exact in float32, so no point changes its voxel
    columns = {"intensity": rng.integers(9000, size=2000), "return_number": rng.integers(1, 3, 2000)}
    np.savez("cloud.npz", points=points + np.array([770_000, 6_277_000, 30]), returns=np.full(2000, 2), **columns)
    segment("--load", "model", "--test", "cloud.npz", "--map", "3,4:5", "--confidence", "--onnx", 2500)

    colour = np.resize(rng.integers(2**16, size=(2000, 3)), (2500, 3))
    np.savez("coloured.npz", **np.load("cloud.npz"), colour=colour[:2000])
    segment("--load", "model", "--test", "coloured.npz", "--map", "3,4:5", "--confidence")

    (script,) = re.findall(r"^```py\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    subprocess.check_call([sys.executable, "-c", WITHOUT_JAX + script, "out/model.onnx", "cloud.npz", "classes.npy"])
    np.testing.assert_array_equal(np.load("classes.npy"), np.load("out/cloud.npy"))

    run, mask = running(onnx.load("out/model.onnx")), np.arange(2500) < 2000
    padded = np.float32(np.concatenate([points - 40, np.full((500, 3), np.nan)]))
    rest = np.resize(columns["intensity"], 2500).astype("f4"), np.resize(columns["return_number"], 2500).astype("i4")
    rest, colour = (*rest, np.full(2500, 2, "i4")), np.float32(colour / 65535)
    classes, ok, probabilities = run(padded, *rest, mask, colour)
    assert ok and set(classes[2000:]) == {-1}
    np.testing.assert_allclose(probabilities[:2000].max(1), np.load("out/coloured_confidence.npy"), atol=1e-4)
    assert run(padded, *rest, mask & False, colour)[1]
    for arguments in [
        (padded + 770_000, *rest, mask, colour),
        (padded, *rest, mask | True, colour),
        (padded, *rest, mask, 255 * colour),
    ]:
        classes, ok, probabilities = run(*arguments)
        assert not ok and set(classes) == {-1} and np.isnan(probabilities).all()
