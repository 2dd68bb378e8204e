"""Reads a program's inputs from Arrow's arrays, record batches and tables, through the PyCapsule interface."""

import math
from collections.abc import Sequence

import numpy as np

from . import _native
from ._arrays import FLOAT32, Array, as_array, numpy_dtype, offsets_of
from ._error import Error
from ._ports import Port
from ._sparse import JaggedTensor, KeyedJaggedTensor, KeyedTensor

WEIGHTS_SUFFIX = "_weights"
_FLOAT_FORMATS = ("e", "f", "g")


def is_arrow(value: object) -> bool:
    return hasattr(value, "__arrow_c_array__") or hasattr(value, "__arrow_c_stream__")


class ColumnNames:
    """Finds columns by name, or else in another letter case if only one matches."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._exact: dict[str, list[int]] = {}
        self._folded: dict[str, list[int]] = {}
        for column, name in enumerate(names):
            self._exact.setdefault(name, []).append(column)
            self._folded.setdefault(name.casefold(), []).append(column)

    def find(self, name: str) -> int | None:
        matches = self._exact.get(name) or self._folded.get(name.casefold())
        if matches is None:
            return None
        if len(matches) > 1:
            raise Error(f'expected one column "{name}", got {[self.names[column] for column in matches]}')
        return matches[0]

    def find_all(self, names: Sequence[str]) -> list[int]:
        """Raises with every name that is missing."""
        columns = [self.find(name) for name in names]
        missing = [name for name, column in zip(names, columns, strict=True) if column is None]
        if missing:
            raise Error(f"expected the columns {', '.join(dict.fromkeys(missing))}; have {', '.join(self.names)}")
        return [column for column in columns if column is not None]

    def wanted_by(self, port: Port) -> list[str]:
        """The names of the columns that an input is read from. Some may be missing."""
        if port.kind in ("KeyedJaggedTensor", "KeyedTensor"):
            names = [key for key in port.keys if key in port.required_keys] or list(port.keys)
        else:
            last = port.name.rpartition(".")[2]
            present = (name for name in (port.name, port.short_name, last) if self.find(name) is not None)
            names = [next(present, port.short_name if "." in port.short_name or not last.isdigit() else port.name)]
        return names + [name + WEIGHTS_SUFFIX for name in names if port.is_weighted]


def read_input(source: object, port: Port, names: Sequence[str] | None = None) -> object:
    """The value of an input, from the columns `names`: by default those that `wanted_by` gives.

    A tensor comes from all the columns, side by side, if none has its name.
    """
    table = _native.ArrowTable(source)
    if table.has_records():
        columns = ColumnNames(table.names())
        names = columns.wanted_by(port) if names is None else names
        takes_all = port.kind == "tensor" and len(names) == 1 and columns.find(names[0]) is None
        found = list(range(len(columns.names))) if takes_all else columns.find_all(names)
    elif port.kind in ("tensor", "JaggedTensor") and not port.is_weighted:
        names, found = [""], [0]
    else:
        raise Error("expected a record batch or a table, got one Arrow array")

    if port.kind == "tensor":
        return _read_tensor(table, found, port)
    if port.kind == "KeyedTensor":
        matrices = [_read_matrix(table, column, port) for column in found]
        return KeyedTensor.from_tensor_list(names, [m if port.key_dim == 1 else m.T for m in matrices], port.key_dim)
    count = len(found) // 2 if port.is_weighted else len(found)
    values, offsets = _read_bags(table, found[:count], port.dtype, skips_nulls=not port.is_weighted)
    if len(port.shape) > 1:
        values, offsets = _as_rows(values, offsets, port)
    weights = _read_weights(table, found[count:], offsets) if port.is_weighted else None
    if port.kind == "JaggedTensor":
        return JaggedTensor(values, weights, offsets=offsets)
    return KeyedJaggedTensor(names[:count], values, weights, offsets=offsets)


def read_bags(source: object, dtype: str) -> JaggedTensor:
    """The bags of one Arrow array."""
    table = _native.ArrowTable(source)
    if table.has_records():
        raise Error("expected one Arrow array, got a table")
    values, offsets = _read_bags(table, [0], dtype, skips_nulls=True)
    return JaggedTensor(values, offsets=offsets)


def _read_bags(table: _native.ArrowTable, columns: list[int], dtype: str, skips_nulls: bool) -> tuple[Array, Array]:
    """Integers stay integers, for `as_array` to convert."""
    are_floats = ["float" in dtype and table.number_format(column) in _FLOAT_FORMATS for column in columns]
    if not any(are_floats):
        return table.bags(columns, "int32" if dtype == "int32" else "int64", skips_nulls)
    if all(are_floats):
        return table.bags(columns, "float64" if dtype == "float64" else "float32", skips_nulls)
    values, offsets = zip(*(_read_bags(table, [column], dtype, skips_nulls) for column in columns), strict=True)
    return np.concatenate(values), offsets_of(np.concatenate([np.diff(each) for each in offsets]))


def _as_rows(numbers: Array, offsets: Array, port: Port) -> tuple[Array, Array]:
    """For bags whose values are vectors, which a column has end to end."""
    row = [size if isinstance(size, int) else 0 for size in port.shape[1:]]
    width = math.prod(row)
    if width == 0 or (offsets % width).any():
        raise Error(f"expected bags of whole values of the shape {list(port.shape[1:])}")
    return numbers.reshape(-1, *row), offsets // width


def _read_weights(table: _native.ArrowTable, columns: list[int], offsets: Array) -> Array:
    weights, own = _read_bags(table, columns, "float32", skips_nulls=False)
    if not np.array_equal(own, offsets):
        bag = int(np.argmax(own != offsets)) - 1
        key, row = divmod(bag, table.rows())
        counts = f"{offsets[bag + 1] - offsets[bag]} weights, got {own[bag + 1] - own[bag]}"
        raise Error(f'column "{table.names()[columns[key]]}": row {row}: expected {counts}')
    return as_array(weights, FLOAT32)


def _read_matrix(table: _native.ArrowTable, column: int, port: Port, width: int | None = None) -> Array:
    """A row of `width` numbers for each of the table's. By default that is the longest row's length."""
    values, offsets = _read_bags(table, [column], port.dtype, skips_nulls=False)
    lengths = offsets[1:] - offsets[:-1]
    if width is None:
        width = int(lengths.max(initial=1 if table.rows() > 0 else 0))
    if (lengths != width).any():
        row = int(np.argmax(lengths != width))
        given = lengths[row] or "a null or an empty list"
        raise Error(f'column "{table.names()[column]}": row {row}: expected a length of {width}, got {given}')
    return as_array(values, numpy_dtype(port.dtype)).reshape(table.rows(), width)


def _read_tensor(table: _native.ArrowTable, columns: list[int], port: Port) -> Array:
    """Each row has a sample's numbers in row-major order. At most one of a sample's sizes may be free."""
    fixed = [size for size in port.shape[1:] if isinstance(size, int)]
    free_count = len(port.shape[1:]) - len(fixed)
    if not port.shape or free_count > 1 or not columns:
        raise Error(f"cannot make a tensor of the shape {list(port.shape)} from {len(columns)} columns")
    width = math.prod(fixed)
    known = width if free_count == 0 and len(columns) == 1 else None
    matrices = [_read_matrix(table, column, port, known) for column in columns]
    matrix = matrices[0] if len(matrices) == 1 else np.concatenate(matrices, axis=1)
    free_size, rest = divmod(matrix.shape[1], max(width, 1))
    if table.rows() > 0 and (rest != 0 or (free_count == 0 and matrix.shape[1] != width)):
        names = ", ".join(table.names()[column] for column in columns)
        raise Error(f"expected rows of the shape {list(port.shape[1:])}, got {matrix.shape[1]} numbers from {names}")
    return matrix.reshape(table.rows(), *(size if isinstance(size, int) else free_size for size in port.shape[1:]))
