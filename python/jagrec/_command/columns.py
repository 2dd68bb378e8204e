"""Between the columns of a record batch and a model's inputs and outputs."""

import fnmatch
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import Array, offsets_of
from .._arrow import ColumnNames, read_input
from .._error import Error
from .._ports import Port
from .._sparse import JaggedTensor
from .._values import Parts, PortReader, put_together
from .data_files import import_pyarrow


class InputColumns:
    """Says which of a file's columns each input comes from."""

    def __init__(self, ports: Sequence[Port], names: Sequence[str], choices: Sequence[str]) -> None:
        """`choices` are the values of `--input`. Raises with every column that is missing."""
        available = ColumnNames(names)
        keys = {key for port in ports if port.keys for key in available.wanted_by(port)}
        pairs = [choice.partition("=")[::2] for choice in choices]
        renamed = {name: column for name, column in pairs if name in keys}
        chosen = dict(_parse_choice(name, listed, ports, available) for name, listed in pairs if name not in keys)
        self._readers = [PortReader(port) for port in ports]
        #: For each input, the names that it reads and their columns. None if it is left out.
        self._sources: list[list[tuple[str, str]] | None] = []
        hint = ""
        for port in ports:
            wanted = chosen.get(port.name) or available.wanted_by(port)
            sources = [(name, renamed.get(name, name) if port.keys else name) for name in wanted]
            missing = [name for name, column in sources if available.find(column) is None]
            is_left_out = missing and port.is_optional and port.name not in chosen
            self._sources.append(None if is_left_out else sources)
            if missing and not is_left_out and port.name not in chosen:
                hint = f". To make an input of other columns, pass --input {missing[0]}=COLUMN"
                hint += ",..." if port.kind == "tensor" else ""
        columns = [column for sources in self._sources for _, column in sources or []]
        try:
            self._as_in_file = dict(zip(columns, (names[at] for at in available.find_all(columns)), strict=True))
        except Error as error:
            raise Error(f"{error}{hint}") from None
        self.used = list(dict.fromkeys(self._as_in_file.values()))

    def read(self, batch: Any) -> list[Parts | None]:
        flat = {name: _as_flat_numbers(name, batch[name]) for name in self.used}

        def read_one(reader: PortReader, sources: list[tuple[str, str]]) -> Parts:
            # A keyed input takes its keys from the names. For another, messages should name the file's column.
            in_file = [(name, self._as_in_file[column]) for name, column in sources]
            named = [(name if reader.port.keys else column, flat[column]) for name, column in in_file]
            plain = import_pyarrow().record_batch(dict(named))
            return reader.read(read_input(plain, reader.port, [name for name, _ in named]))

        pairs = zip(self._readers, self._sources, strict=True)
        return [None if sources is None else read_one(reader, sources) for reader, sources in pairs]


def _parse_choice(name: str, listed: str, ports: Sequence[Port], available: ColumnNames) -> tuple[str, list[str]]:
    unkeyed = [port for port in ports if port.kind in ("tensor", "JaggedTensor")]
    matches = [port for port in unkeyed if name in (port.name, port.short_name, port.name.rpartition(".")[2])]
    if len(matches) != 1 or not listed:
        known = ", ".join(port.name for port in unkeyed)
        raise Error(f"--input: expected NAME=COLUMN,... for a key or one of the inputs [{known}], got {name}={listed}")
    port = matches[0]
    columns = match_columns(listed, available)
    if port.kind == "JaggedTensor" and len(columns) != (2 if port.is_weighted else 1):
        expected = "a column of values and one of weights" if port.is_weighted else "one column"
        raise Error(f"--input: expected {expected} for {port.name}, got {', '.join(columns)}")
    return port.name, columns


def match_columns(listed: str, available: ColumnNames) -> list[str]:
    """The names in a list with commas. A pattern gives its matches in the file's order, or else stays as it is."""
    names = []
    for pattern in listed.split(","):
        matches = [] if pattern in available.names else fnmatch.filter(available.names, pattern)
        names += matches or [pattern]
    return names


def _as_flat_numbers(name: str, column: Any) -> Any:
    """The library reads numbers and lists of them, so bools become bytes, and a list of equal lists becomes one."""
    pyarrow = import_pyarrow()
    types = pyarrow.types

    def is_list(arrow_type: Any) -> bool:
        return bool(
            types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type)
        )

    def lengths_of(lists: Any) -> Any:
        return import_pyarrow("pyarrow.compute").list_value_length(lists).fill_null(0).to_numpy()

    while is_list(column.type) and is_list(column.type.value_type):
        inner = column.flatten()
        lengths = lengths_of(inner)
        if len(np.unique(lengths)) > 1:
            raise Error(f'column "{name}": expected inner lists of one length, got {lengths.min()} to {lengths.max()}')
        column = pyarrow.LargeListArray.from_arrays(
            offsets_of(lengths)[offsets_of(lengths_of(column))], inner.flatten()
        )
    if types.is_boolean(column.type):
        return column.cast(pyarrow.uint8())
    if is_list(column.type) and types.is_boolean(column.type.value_type):
        return column.cast(pyarrow.large_list(pyarrow.uint8()))
    return column


def is_per_sample(port: Port) -> bool:
    """False for an output such as a loss, whose size does not follow the batch's."""
    return port.kind != "tensor" or (len(port.shape) > 0 and isinstance(port.shape[0], str))


def output_columns(port: Port, parts: Parts) -> list[tuple[str, Any]]:
    """The names and Arrow arrays of an output: one, or one for each key, and any weights."""
    is_named = port.name != "result" and not port.short_name[0].isdigit()
    name = port.short_name if is_named else port.name.replace("result", "score", 1)
    value = put_together(parts, port.kind)
    if port.kind == "tensor":
        is_one_number = port.shape[1:] == (1,)
        return [(name, _nested(value[:, 0], ()) if is_one_number else _nested(value, port.shape[1:]))]
    if port.kind == "JaggedTensor":
        return _bag_columns(name, value, port)
    prefix = "" if port.name == "result" else f"{name}."
    if port.kind == "KeyedTensor":
        matrices = {key: part if port.key_dim == 1 else part.T for key, part in value.to_dict().items()}
        return [(prefix + key, _nested(matrix, matrix.shape[1:])) for key, matrix in matrices.items()]
    return [column for key, bags in value.to_dict().items() for column in _bag_columns(prefix + key, bags, port)]


def _bag_columns(name: str, bags: JaggedTensor, port: Port) -> list[tuple[str, Any]]:
    make_lists = import_pyarrow().LargeListArray.from_arrays
    columns = [(name, make_lists(bags.offsets(), _nested(bags.values(), port.shape[1:])))]
    if port.is_weighted:
        columns.append(
            (f"{name}_weights", make_lists(bags.offsets(), _nested(bags.weights(), bags.weights().shape[1:])))
        )
    return columns


def _nested(array: Array, row_shape: Sequence[int | str]) -> Any:
    """A list for each axis but the first. Its size is part of its type only if every batch will have it."""
    pyarrow = import_pyarrow()
    column = pyarrow.array(array.reshape(-1))
    for axis in range(array.ndim - 1, 0, -1):
        size = array.shape[axis]
        if isinstance(row_shape[axis - 1], int) and size > 0:
            column = pyarrow.FixedSizeListArray.from_arrays(column, size)
        else:
            column = pyarrow.LargeListArray.from_arrays(np.arange(np.prod(array.shape[:axis]) + 1) * size, column)
    return column
