"""A trained segmenter as an ONNX file, from a cloud's own columns to its classes."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import sparsejax as sj
from sparsejax import interop
from sparsejax._store.drafts import whole_file
from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment.classes import Merger
from sparsejax.cli._segment.features import BANDS, INTENSITY_LIMIT, point_features
from sparsejax.cli._segment.network import Segmenter, with_room
from sparsejax.cli._segment.traced_terrain import heights_above_terrain
from sparsejax.lidar._scan import NO_CODE

_FARTHEST = 2**17  # voxels from 0; beyond, float32 is coarser than 1/64 of one


def check_exporter() -> None:
    try:
        interop.export_onnx(jnp.negative, np.zeros(1, np.float32))
    except ImportError as error:
        raise Refusal("--onnx", error) from None


def save_onnx(path: Path, model: Segmenter, merger: Merger, capacity: int) -> None:
    """For clouds of up to `capacity` points."""
    model, design = with_room(model), model.design

    def classify(
        points: jax.Array,
        intensity: jax.Array,
        return_number: jax.Array,
        returns: jax.Array,
        mask: jax.Array,
        colour: jax.Array | None,
        infrared: jax.Array | None,
    ) -> dict[str, jax.Array]:
        points = jnp.where(mask[:, None], points, 0) / design.voxel_size
        sound = (abs(points) <= _FARTHEST).all() & (jnp.isfinite(intensity) | ~mask).all()
        positions = points - points.min(0, initial=_FARTHEST, where=mask[:, None])
        echoes = jnp.column_stack([returns > 1, return_number < returns])
        columns = {"intensity": _standardised(intensity, mask), "echoes": echoes}
        for name, band in (("colour", colour), ("infrared", infrared)):
            if band is not None:
                columns[name] = jnp.where(mask[:, None], band.reshape(capacity, -1), 0)
                sound &= ((columns[name] >= 0) & (columns[name] <= 1)).all()
        if "terrain" in design.inputs:
            columns["terrain"] = heights_above_terrain(positions, mask & sound, design.voxel_size)
        features = point_features(positions, columns, design.inputs)
        voxels, rows = sj.voxelize(positions, features, 1.0, mask=mask)
        described = model(voxels)
        probabilities = jax.nn.softmax(model.head(described.gather(rows), features)) @ merger.matrix
        ok = described.grid.ok & sound
        codes = jnp.asarray(merger.classes, jnp.int32)[probabilities.argmax(1)]
        return {
            "classes": jnp.where(ok & mask, codes, NO_CODE),
            "probabilities": jnp.where(ok, jnp.where(mask[:, None], probabilities, 0), jnp.nan),
            "ok": ok,
        }

    columns = [jax.ShapeDtypeStruct((capacity,), dtype) for dtype in ("float32", "int32", "int32", "bool")]
    bands = {"colour": np.zeros((capacity, 3), np.float32), "infrared": np.zeros(capacity, np.float32)}
    bands = {name: zeros for name, zeros in bands.items() if name in design.inputs}
    exported = interop.export_onnx(
        classify, jax.ShapeDtypeStruct((capacity, 3), "float32"), *columns, *map(bands.get, BANDS)
    )
    for name, zeros in bands.items():  # an input with a value of its own name may be left out
        float32 = exported.graph.input[0].type.tensor_type.elem_type
        exported.graph.initializer.add(name=name, data_type=float32, dims=zeros.shape, raw_data=zeros.tobytes())
    exported.metadata_props.add(key="classes", value=json.dumps(merger.classes))
    with whole_file(path) as file:
        file.write(exported.SerializeToString())


def _standardised(intensity: jax.Array, mask: jax.Array) -> jax.Array:
    """As `Cloud` does. The shift makes equal values exactly 0, where a rounded mean would leave noise to magnify."""
    shifted = jnp.where(mask, intensity - intensity.min(initial=jnp.inf, where=mask), 0)
    count = jnp.maximum(mask.sum(), 1)
    centred = jnp.where(mask, shifted - shifted.sum() / count, 0)
    return (centred / (jnp.sqrt((centred**2).sum() / count) + 1e-9)).clip(-INTENSITY_LIMIT, INTENSITY_LIMIT)
