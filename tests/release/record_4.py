"""Records the first segmenter that takes the terrain and colour. Run it only where that is not recorded.

python -m release.record_4
"""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from sparsejax import cli
from sparsejax.cli._segment import starting
from sparsejax.lidar import simulate_scene
from support import landscapes

RECORDED = Path(__file__).parent / "version_4"
TRAINING = ("--train", str(RECORDED / "scan.npz"), "--steps", "100")


def write_scan(path):
    """It has something for each step of the ground filter."""
    rng = np.random.default_rng(0)
    hall, suburb = landscapes.warehouse(rng, 36, density=0.7, around=8), simulate_scene(0, 30, 3)
    scene = np.concatenate([hall[0], suburb[0] + [52, 0, 0]]), np.concatenate([hall[1], suburb[1]])
    points, codes = landscapes.with_low_noise(landscapes.lifted(scene, lambda x, y: 0.05 * y), 8, rng)
    bands = np.uint8(20 * codes[:, None] + rng.integers(4, size=(len(codes), 4)) * 25)
    labels = np.int8(np.where(codes == landscapes.NOISE, -1, codes))
    np.savez_compressed(path, points=np.float32(points), labels=labels, colour=bands[:, :3], infrared=bands[:, 3])


if __name__ == "__main__":
    RECORDED.mkdir()
    write_scan(RECORDED / "scan.npz")
    with tempfile.TemporaryDirectory() as out, mock.patch.object(starting, "_WIDTHS", (4, 4)):
        cli.main(["segment", *TRAINING, "--test", TRAINING[1], "--confidence", "--out", out])
        shutil.copytree(Path(out, "model"), RECORDED / "model")
        for name in ("training.checkpoint", "scan_confidence.npy"):
            shutil.copy(Path(out, name), RECORDED)
