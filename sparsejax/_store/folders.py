"""A model's folder: one archive, among whatever else its user keeps there."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np

from sparsejax._store.archives import Format, Settings, as_damage
from sparsejax._store.drafts import is_draft

Model = TypeVar("Model")


class EarlierLayout(Protocol):
    """The module of `_migrate` that knows the files in which earlier releases kept such a model."""

    def is_saved_in(self, folder: Path) -> bool: ...

    def is_leftover(self, name: str) -> bool:
        """Whether a file of this name can only be a part of such a model."""

    def remove_from(self, folder: Path) -> None:
        """Deletes such a model and its leftovers, and no other file."""


@dataclasses.dataclass(frozen=True)
class ModelFolders(Generic[Settings]):
    """Those of one kind of model.

    Attributes:
        file: the archive's name. Whatever has it in such a folder is taken for a model, sound or damaged.
        format: the archive's.
        earlier: what a save replaces besides the archive.
    """

    file: str
    format: Format[Settings]
    earlier: EarlierLayout

    def holds_model(self, folder: Path) -> bool:
        # In this order, since a save adds the archive before it removes an earlier layout.
        return self.earlier.is_saved_in(folder) or (folder / self.file).is_file()

    def check_replaceable(self, folder: Path) -> None:
        """Raises `FileExistsError` or `LaterVersion`, unless the folder is new, empty or a saved model."""
        if os.path.lexists(folder) and not (self._is_empty(folder) or self.holds_model(folder)):
            raise FileExistsError(f"{folder} exists and is not a saved model; choose another path")
        self.format.check_replaceable(folder / self.file)

    def write(self, folder: Path, settings: Settings, arrays: Mapping[str, np.ndarray]) -> None:
        """The caller has checked the folder, perhaps before it trained the model."""
        self.format.write(folder / self.file, settings, arrays)
        self.earlier.remove_from(folder)

    def read(self, folder: Path, archive: Callable[[Path], Model], earlier: Callable[[Path], Model]) -> Model:
        """What `archive` makes of the file, or else `earlier` of the folder. Raises `Damaged` or `LaterVersion`."""
        file = folder / self.file
        with as_damage():
            if not file.exists():
                try:
                    return earlier(folder)
                except Exception:
                    if not file.exists():  # otherwise a save has just taken its files away
                        raise
            return archive(file)

    def _is_empty(self, folder: Path) -> bool:
        """But for what a killed save has left."""
        return folder.is_dir() and all(is_draft(name) or self.earlier.is_leftover(name) for name in os.listdir(folder))
