"""The table's file: whether it can be written, and writing it."""

import tempfile
from pathlib import Path

from sparsejax._store.drafts import whole_file
from sparsejax.backends.gpu._tile_file import read_table, table_text
from sparsejax.backends.gpu._tile_table import TileTable
from sparsejax.cli._errors import Refusal


def check_writable(path: Path) -> None:
    """Makes the file's folder. Only an earlier table may be replaced, so a slip of the hand destroys nothing else."""
    try:
        if path.exists() and not path.is_file():
            raise Refusal(path, "--out must name a file, such as tiles.json")
        if path.exists() and path.stat().st_size:
            read_table(path)
        (folder := path.resolve().parent).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Refusal(path, f"the table cannot be written there ({error.strerror})") from None
    except ValueError as error:
        raise Refusal("--out", f"only an earlier table is replaced, so delete it or choose another; {error}") from None


def write_table(path: Path, table: TileTable) -> None:
    """It appears whole or not at all."""
    with whole_file(path.resolve()) as file:
        file.write(table_text(table).encode())
