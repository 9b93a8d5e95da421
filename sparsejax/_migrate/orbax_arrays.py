"""Reads the arrays of an Orbax checkpoint that one process wrote, with TensorStore, in which Orbax keeps them.

Orbax itself takes a path for a pattern. In a folder with brackets in its name it therefore left out a save's last step,
which lists each process's arrays in one index, and cannot open what it wrote. The process's own index is whole.
"""

from pathlib import Path

import numpy as np

_METADATA = "/.zarray"


def read_arrays(checkpoint: Path) -> dict[str, np.ndarray]:
    """By their dotted paths. They have no checksums."""
    import tensorstore as ts  # only needed here

    root = checkpoint if (checkpoint / "manifest.ocdbt").exists() else checkpoint / "ocdbt.process_0"
    # From memory, since TensorStore too refuses some names of folders.
    context = ts.Context()
    files = ts.KvStore.open("memory://", context=context).result()
    for path in root.rglob("*"):
        if path.is_file():
            files[path.relative_to(root).as_posix()] = path.read_bytes()
    store = ts.KvStore.open({"driver": "ocdbt", "base": "memory://"}, context=context).result()
    names = [key.removesuffix(_METADATA) for key in map(bytes.decode, store.list().result()) if key.endswith(_METADATA)]
    if not names:
        raise ValueError(f"{checkpoint.name} has no arrays")
    opened = {name: ts.open({"driver": "zarr"}, kvstore=store / f"{name}/", read=True) for name in names}
    return {name: array.result().read().result() for name, array in opened.items()}
