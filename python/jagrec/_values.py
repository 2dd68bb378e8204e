"""Between a caller's objects and the arrays that the compiled program takes and gives for one port."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from . import _arrow
from ._arrays import FLOAT32, Array, DType, as_array, as_sizes, numpy_dtype
from ._error import Error
from ._ports import Port
from ._sparse import JaggedTensor, KeyedJaggedTensor, KeyedTensor

Slot: TypeAlias = Array | None
Parts: TypeAlias = tuple[Array, Slot, Slot, Slot, Slot, Slot, Sequence[str], Sequence[int], int]
"""Values, weights, offsets, lengths, strides, inverse indices, keys, widths and key_dim."""


def kind_of(value: object) -> str | None:
    """Which sparse type this is, whether ours or TorchRec's."""
    if hasattr(value, "offsets_or_none"):
        return "KeyedJaggedTensor" if hasattr(value, "keys") else "JaggedTensor"
    return "KeyedTensor" if hasattr(value, "key_dim") and hasattr(value, "length_per_key") else None


class PortReader:
    """Takes apart whatever may stand for one input. It changes nothing of what it is given."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self._dtype = numpy_dtype(port.dtype)

    def read(self, value: Any) -> Parts:
        try:
            if self.port.kind == "tensor":
                if type(value) is not np.ndarray:
                    value = self._to_tensor(value)
                return (as_array(value, self._dtype), None, None, None, None, None, (), (), 1)
            if kind_of(value) != self.port.kind:
                value = self._to_sparse(value)
            return take_apart(value, self.port.kind, self._dtype)
        except Error as error:
            raise Error(f"run: at {self.port.name}, {error}", error.kind) from error.__cause__

    def _to_tensor(self, value: Any) -> Any:
        if kind_of(value) is not None:
            raise Error(f"expected a tensor, got a {kind_of(value)}")
        return _arrow.read_input(value, self.port) if _arrow.is_arrow(value) else value

    def _to_sparse(self, value: Any) -> Any:
        port = self.port
        if _arrow.is_arrow(value):
            return _arrow.read_input(value, port)
        if port.kind == "JaggedTensor":
            return self._to_bags(value)
        if not isinstance(value, Mapping):
            raise Error(f"expected a {port.kind}, a dict or an Arrow table, got {type(value).__name__}")
        missing = [key for key in port.required_keys if key not in value]
        if missing:
            raise Error(f"expected the keys {missing}; have {list(value)}")
        keys = [key for key in port.keys if key in value]
        if port.kind == "KeyedTensor":
            return KeyedTensor.from_tensor_list(keys, [value[key] for key in keys], port.key_dim)
        lists = [value[key] for key in keys]
        if all(type(each) is list and len(each) == len(lists[0]) for each in lists):
            # One conversion for all the keys is many times quicker. If it fails, those below name the key.
            with contextlib.suppress(Error):
                bags = self._to_bags([bag for each in lists for bag in each])
                return KeyedJaggedTensor(keys, bags.values(), lengths=bags.lengths())
        return KeyedJaggedTensor.from_jt_dict({key: self._bags_of_key(key, value[key]) for key in keys})

    def _bags_of_key(self, key: str, value: Any) -> JaggedTensor:
        try:
            return self._to_bags(value)
        except Error as error:
            raise Error(f'key "{key}": {error}', error.kind) from error.__cause__

    def _to_bags(self, value: Any) -> JaggedTensor:
        if kind_of(value) == "JaggedTensor":
            bags = value
        elif kind_of(value) is not None:
            raise Error(f"expected a JaggedTensor, got a {kind_of(value)}")
        elif _arrow.is_arrow(value):
            bags = _arrow.read_bags(value, self.port.dtype)
        else:
            bags = JaggedTensor.from_dense(value)
        values = as_array(bags.values(), self._dtype)
        row = self.port.shape[1:]
        if values.shape == (0,) and all(isinstance(size, int) for size in row):
            values = values.reshape(0, *map(int, row))
        return JaggedTensor(values, bags.weights_or_none(), bags.lengths_or_none(), bags.offsets_or_none())


def take_apart(value: Any, kind: str, dtype: DType) -> Parts:
    """The Parts of one of the three sparse types. It calls none of TorchRec's methods that fill a cache."""
    values = as_array(value.values(), dtype)
    if kind == "KeyedTensor":
        widths = [int(width) for width in value.length_per_key()]
        return (values, None, None, None, None, None, _checked(value.keys()), widths, value.key_dim())
    weights = value.weights_or_none()
    if weights is not None:
        weights = as_array(weights, FLOAT32)
    offsets = value.offsets_or_none()
    lengths = None
    if offsets is not None:
        offsets = as_sizes(offsets)
    elif value.lengths_or_none() is not None:
        lengths = as_sizes(value.lengths_or_none())
    if kind == "JaggedTensor":
        return (values, weights, offsets, lengths, None, None, (), (), 1)

    keys = _checked(value.keys())
    strides = value.stride_per_key_per_rank() or None
    inverse = value.inverse_indices_or_none()
    if inverse is not None:
        inverse = _rows_in_order(keys, *inverse)
        if strides is None and keys:
            bags = offsets.size - 1 if offsets is not None else 0 if lengths is None else lengths.size
            strides = [[bags // len(keys)]] * len(keys)
    return (values, weights, offsets, lengths, None if strides is None else as_sizes(strides), inverse, keys, (), 1)


def _checked(keys: Sequence[str]) -> Sequence[str]:
    try:
        "".join(keys).encode()
    except (TypeError, UnicodeError):
        raise Error(f"expected keys that are strings, got {list(keys)!r}") from None
    return keys


def _rows_in_order(keys: Sequence[str], own_keys: Sequence[str], indices: Any) -> Array:
    matrix = as_sizes(indices)
    if matrix.ndim != 2 or len(matrix) != len(own_keys):
        raise Error(f"expected a row of inverse indices for each of {len(own_keys)} keys, got the shape {matrix.shape}")
    if list(own_keys) == list(keys):
        return matrix
    row_of = {key: row for row, key in enumerate(own_keys)}
    missing = [key for key in keys if key not in row_of]
    if missing:
        raise Error(f"expected inverse indices for the keys {missing}; have {list(own_keys)}")
    return matrix[[row_of[key] for key in keys]]


def put_together(parts: Parts, kind: str) -> Any:
    """An array, or one of our sparse types."""
    if kind == "tensor":
        return parts[0]
    values, weights, offsets, lengths, strides, inverse, keys, widths, key_dim = parts
    if kind == "JaggedTensor":
        return JaggedTensor(values, weights, lengths, offsets)
    if kind == "KeyedTensor":
        return KeyedTensor(keys, widths, values, key_dim)
    inverse_indices = None if inverse is None else (keys, inverse)
    return KeyedJaggedTensor(keys, values, weights, lengths, offsets, None, strides, inverse_indices)
