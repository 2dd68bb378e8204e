"""The compiled part of the package, from python/native."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from ._arrays import Array
from ._error import Error as Error
from ._values import Parts

_Path: TypeAlias = str | os.PathLike[str]
_Fields: TypeAlias = tuple[Any, ...]

class Model:
    """A graph and its weights, which may be deferred."""

    def parameters(self) -> list[tuple[str, str, tuple[int, ...]]]:
        """The path, dtype and shape of each weight, in the file's order."""
    def tables(self) -> list[_Fields]:
        """The fields of a `Table` for each weight that a lookup reads."""
    def layers(self) -> list[_Fields]:
        """The fields of a `Layer` for each weight that a product reads."""
    def id_maps(self) -> list[_Fields]:
        """The fields of an `IdMap` for each use of one."""
    def inputs(self) -> list[_Fields]:
        """The fields of each `Port`."""
    def outputs(self) -> list[_Fields]: ...
    def bounds(self) -> list[tuple[int, int | None, str]]:
        """For each size of an input that is bounded: the least, the most, and both in words."""
    def input_spec(self) -> _Fields:
        """`(type, context, names, children)`. A part that is one port has the type "port"."""
    def output_spec(self) -> _Fields: ...
    def node_count(self) -> int: ...
    def graph_text(self) -> str: ...
    def graph_dot(self) -> str: ...
    def quantized(self, formats: Sequence[str], /) -> Model:
        """With each of `tables()`, and then of `layers()`, in its format, unless it must be left as it is."""
    def save(
        self,
        path: _Path,
        reference: tuple[list[Parts | None], list[Parts | None]] | None,
        chunks: Callable[[str], Iterable[Array]] | None,
    ) -> None:
        """`reference` has the Parts of each input and of each output. `chunks(path)` yields a weight's bytes."""

class Runner:
    """A compiled model. Any number of threads may run it at once."""

    def __init__(self, model: Model, threads: int, /) -> None: ...
    def run(self, inputs: list[Parts | None], /) -> list[Parts]: ...
    def time_steps(self, inputs: list[Parts | None], /) -> list[tuple[str, str, float]]:
        """Runs once, and gives each step's op, the type of its first output, and its seconds."""
    def describe_steps(self, shared: Sequence[str], /) -> list[tuple[str, str, bool, str, int, int]]:
        """For a request that shares these keys and tensors: each step's op, the type of its first output, and whether
        it runs once for each user. Then for a linear layer its weight's path, the inputs that it reads, and all."""
    def unknown_id_counts(self) -> dict[str, int]: ...
    def verify(self, path: _Path, tolerance: float, /) -> float: ...

class VersionWriter:
    """Has a folder of versions to itself until it is closed. One thread at a time may use it."""

    def __init__(self, folder: _Path, table_format: str | None) -> None: ...
    def continues(self, model: Model, /) -> bool:
        """Whether writing the model would give a delta, and not a base."""
    def write(self, model: Model, chunks: Callable[[str], Iterable[Array]], /) -> int:
        """Returns the version's number. `chunks(path)` yields a weight's bytes, in whole rows."""
    def close(self) -> None: ...

class ArrowTable:
    """The columns of an object with Arrow's PyCapsule interface. An array that is not of records is one column."""

    def __init__(self, source: object, /) -> None: ...
    def has_records(self) -> bool: ...
    def rows(self) -> int: ...
    def names(self) -> list[str]: ...
    def number_format(self, column: int, /) -> str: ...
    def bags(self, columns: Sequence[int], dtype: str, skips_nulls: bool) -> tuple[Array, Array]:
        """The values and offsets of the columns, one after another. `dtype` is int32, int64, float32 or float64."""

def open_file(path: _Path, copy_weights: bool, verify_weights: bool) -> Model: ...
def open_archive(path: _Path, copy_weights: bool) -> Model: ...
def newest_version(folder: _Path, /) -> tuple[int, list[os.PathLike[str]]]:
    """Its number, and its files: a base, and then any deltas."""

def compact(folder: _Path, /) -> int: ...
def id_table_shape(row_count: int, /) -> tuple[int, int]: ...
def make_id_table(row_count: int, ids: Array, rows: Array, /) -> Array:
    """The tensor of a map for a table of `row_count` rows, in which each of `ids` has that one of `rows`."""

def covered_ops() -> list[tuple[str, list[str]]]:
    """The ATen and FBGEMM ops that `open_archive` lowers, under their headings in the manual."""

def read_reference(path: _Path, /) -> tuple[dict[str, Parts], dict[str, Parts]] | None:
    """The inputs and outputs of a model file's reference request, by name."""

def widen_bfloat16(array: object, /) -> Array:
    """A copy of anything with DLPack, with bfloat16 as float32."""

def largest_difference(actual: Array, expected: Array, /) -> float: ...
