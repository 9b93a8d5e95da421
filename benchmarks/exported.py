"""The U-Nets as ONNX files, from coordinates to logits."""

import functools
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import sparsejax as sj
from benchmarks.clouds import load_clouds
from benchmarks.measure import take_turns
from benchmarks.networks import INPUTS, NETWORKS, fitted
from benchmarks.workloads import Figures, from_coordinates, normal, verify
from sparsejax import interop

_SPARE = 2
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or onnxruntime reports to its makers over the network


def exported(folder: Path | None) -> Figures:
    """On the first cloud, which is the sweep if there is one."""
    from benchmarks import spconv_peer

    cloud, coords = next(iter(load_clouds(folder).items()))
    features = np.array(normal(len(coords), INPUTS))
    for network in NETWORKS:
        model, roomy = fitted(network, coords), fitted(network, coords, _SPARE)
        model.eval()
        roomy.eval()
        start = time.perf_counter()
        file, inputs = export(model, features, coords, len(coords))
        print(f"  {network} on {cloud}: {len(file) / 1e6:.1f} MB, written in {time.perf_counter() - start:.0f} s")

        ours, native = in_onnxruntime(file, inputs), from_coordinates(model, features, coords)
        padded = in_onnxruntime(*export(roomy, features, coords, _SPARE * len(coords)))
        peer = spconv_peer.Peer().unet(model, coords, features)
        alone = in_onnxruntime(file, inputs, threads=1), functools.partial(spconv_peer.on_one_thread, peer)
        verify([ours(), padded()[: len(coords)], native()], [alone[1]()] * 3)
        times = take_turns(ours, peer, native, padded, *alone, rounds=5, patience=60)
        print("  seconds: onnxruntime {:.2f}, spconv {:.2f}, native {:.2f}".format(*times))
        yield "exported U-Net: speed over spconv", network, times[1] / times[0]
        yield "exported U-Net: speed over spconv, both on one thread", network, times[5] / times[4]
        yield "exported U-Net: time over native", network, times[0] / times[2]
        yield "exported U-Net with twice every capacity: time over an exact fit", network, times[3] / times[0]
        widest = largest_array(file, inputs) / (4 * len(coords))
        yield "exported U-Net: largest array, in floats for each voxel", network, widest


def export(model: Any, features: np.ndarray, coords: np.ndarray, capacity: int) -> tuple[bytes, dict[str, np.ndarray]]:
    """The file, and its inputs."""

    def logits(features: Any, coords: Any, mask: Any) -> Any:
        return model(sj.sparse_tensor(features, coords, mask=mask)).features

    spare = (0, capacity - len(coords)), (0, 0)
    inputs = {"features": np.pad(features, spare), "coords": np.pad(coords, spare)}
    inputs["mask"] = np.arange(capacity) < len(coords)
    return interop.export_onnx(logits, *inputs.values()).SerializeToString(), inputs


def in_onnxruntime(file: bytes, inputs: dict[str, np.ndarray], threads: int = 0) -> Callable[[], np.ndarray]:
    """With 0 `threads`, it takes one for each core."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    return lambda: session.run(None, inputs)[0]


def largest_array(file: bytes, inputs: dict[str, np.ndarray]) -> int:
    """The most bytes that any node writes, by onnxruntime's profile of a run."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(file, options)
        session.run(None, inputs)
        events = json.loads(Path(session.end_profiling()).read_text())
    return max(int(event["args"].get("output_size", 0)) for event in events)
