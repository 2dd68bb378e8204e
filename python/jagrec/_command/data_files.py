"""Reads and writes Parquet and Arrow IPC files through pyarrow, a batch at a time."""

import contextlib
import importlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from .._error import Error

#: Gives record batches that have at least these columns, of about so many rows.
_Reader: TypeAlias = Callable[[Sequence[str], int], Iterable[Any]]


def import_pyarrow(module: str = "pyarrow") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Error("Parquet and Arrow files need pyarrow: pip install pyarrow") from None


@contextlib.contextmanager
def _errors_naming(path: object) -> Iterator[None]:
    failures = (import_pyarrow().ArrowException, OSError)
    try:
        yield
    except failures as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        raise Error(f"{path}: {' '.join(cause.split())}", "bad_file") from error


class DataFile:
    """A Parquet file or a folder of them, or an Arrow IPC file or stream, whatever its name."""

    def __init__(self, path: str) -> None:
        self._path = path
        with _errors_naming(path):
            self.schema, self._read = _open_folder(path) if os.path.isdir(path) else _open_file(path)

    def no_rows(self, columns: Sequence[str]) -> Any:
        """An empty record batch of these columns."""
        return import_pyarrow().RecordBatch.from_pylist([], self.schema).select(columns)

    def batches(self, columns: Sequence[str], rows: int) -> Iterator[Any]:
        """Record batches of these columns, with 1 to `rows` rows each."""
        with _errors_naming(self._path):
            for whole in self._read(columns, rows):
                batch = whole.select(columns)
                batch.validate(full=True)  # An IPC file is mapped, and nothing else has checked its offsets.
                for first in range(0, batch.num_rows, rows):
                    yield batch.slice(first, rows)


def _open_file(path: str) -> tuple[Any, _Reader]:
    pyarrow = import_pyarrow()
    with open(path, "rb") as file:
        start = file.read(6)
    if start.startswith(b"PAR1"):
        # By default pyarrow reads a row group's columns whole.
        parquet = import_pyarrow("pyarrow.parquet")
        stored = parquet.ParquetFile(pyarrow.OSFile(path), buffer_size=1 << 16, pre_buffer=False)
        return stored.schema_arrow, lambda columns, rows: stored.iter_batches(rows, columns=columns, use_threads=False)
    if start == b"ARROW1":
        stored = pyarrow.ipc.open_file(pyarrow.memory_map(path))
        return stored.schema, lambda *_: map(stored.get_batch, range(stored.num_record_batches))
    if start.startswith(b"\xff\xff\xff\xff"):
        stored = pyarrow.ipc.open_stream(pyarrow.memory_map(path))
        return stored.schema, lambda *_: stored
    raise Error(f"{path}: expected a Parquet or Arrow IPC file, got something else", "bad_file")


def _open_folder(path: str) -> tuple[Any, _Reader]:
    """As Spark writes one. The files are read in the order of their paths."""
    stored = import_pyarrow("pyarrow.dataset").dataset(path, format="parquet", partitioning="hive")
    if not stored.files:
        raise Error(f"{path}: expected Parquet files in the folder, got none", "bad_file")
    in_turn = {"use_threads": False, "fragment_readahead": 1, "batch_readahead": 1}
    return stored.schema, lambda columns, rows: stored.to_batches(columns, batch_size=rows, **in_turn)


def write_batches(path: Path, batches: Iterator[Any]) -> int:
    """Writes one or more record batches, and returns their rows. The file appears whole or not at all."""
    if path.suffix not in (".parquet", ".pq", ".arrow", ".feather", ".ipc"):
        raise Error(f"expected an output whose name ends in .parquet or .arrow, got {path}")
    is_parquet = path.suffix in (".parquet", ".pq")
    make_writer = import_pyarrow("pyarrow.parquet").ParquetWriter if is_parquet else import_pyarrow().ipc.new_file
    partial = path.with_name(f".jagrec-{uuid.uuid4().hex}.partial")
    rows = 0
    with _errors_naming(path), open(partial, "xb") as file:
        try:
            batch = next(batches)
            with make_writer(file, batch.schema) as writer:
                while batch is not None:
                    writer.write_batch(batch)
                    rows += batch.num_rows
                    batch = next(batches, None)
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return rows
