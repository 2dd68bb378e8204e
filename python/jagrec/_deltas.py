"""Keeps a folder of a model's versions: a base, and the deltas that follow it."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _native
from ._error import Error
from ._export import make_exporter
from ._files import expect_path
from ._quantize import FORMATS


class DeltaWriter:
    """Publishes a PyTorch model again and again while it trains, for servers that follow the folder.

    It makes the folder if need be, and carries on from the newest version there. Until it is closed, by `close` or at
    the end of a `with` block, another writer for it is refused. `tables` is a format to store the tables in, as
    `quantize` would, such as "int8". By default they stay as the model has them.
    """

    __module__ = "jagrec"

    def __init__(self, folder: str | os.PathLike[str], *, tables: str | None = None) -> None:
        expect_path("DeltaWriter", folder)
        if tables is not None and tables not in FORMATS:
            raise Error(f"DeltaWriter: expected a table format among {', '.join(FORMATS)}, got {tables!r}")
        self._folder = os.path.abspath(folder)
        self._lock = threading.Lock()
        self._writer: _native.VersionWriter | None = _native.VersionWriter(self._folder, tables)

    def write(
        self,
        model: Any,
        args: Any,
        *,
        kwargs: Mapping[str, Any] | None = None,
        free_axes: Mapping[str, Sequence[int]] | None = None,
        lowerings: Mapping[Any, Callable[..., Any]] | None = None,
        tolerance: float | None = None,
    ) -> int:
        """Writes the model as the folder's next version, and returns its number. The arguments are those of `export`.

        That is a delta, with only what has changed, if the model traces to the same graph as the last version. If not,
        it is a base, which is first checked against the model as `export` does. If it raises, no version is added.
        The model is left as it was, and must not be trained meanwhile.
        """
        with self._lock:
            if self._writer is None:
                raise Error(f"DeltaWriter: {self._folder}: expected an open writer, got one that is closed")
            exporter = make_exporter(model, args, kwargs, free_axes, lowerings, tolerance)
            return exporter.write_version(self._writer, self._folder)

    def close(self) -> None:
        """Lets another writer have the folder. Closing again does nothing."""
        with self._lock:
            if self._writer is not None:
                self._writer.close()
                self._writer = None

    def __enter__(self) -> "DeltaWriter":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


def compact(folder: str | os.PathLike[str]) -> int:
    """Writes a folder's newest version as a base, removes the files that led to it, and returns its number.

    A writer and servers may be running. If a file is missing or damaged, it raises `Error` and removes nothing.
    """
    expect_path("compact", folder)
    return _native.compact(folder)
