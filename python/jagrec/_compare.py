"""Compares two results, by the rule that C++'s `verify` has for tensors."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from . import _native
from ._arrays import INT64, as_array, offsets_of, to_numpy
from ._error import Error
from ._values import Parts, kind_of, take_apart


def compare(actual: Any, expected: Any) -> float:
    """The largest |a - b| / (1 + |b|) over two results, which may hold NumPy's, PyTorch's or TorchRec's objects.

    NaN equals NaN. It is infinite if the structures, keys or shapes differ, or any integers or infinities.
    """
    kind = kind_of(actual)
    if kind != kind_of(expected):
        return math.inf
    if kind is not None:
        return compare_parts(*(take_apart(each, kind, to_numpy(each.values()).dtype) for each in (actual, expected)))
    if actual is None or expected is None or isinstance(actual, str) or isinstance(expected, str):
        return 0.0 if type(actual) is type(expected) and actual == expected else math.inf

    actual_fields, expected_fields = _fields_of(actual), _fields_of(expected)
    if actual_fields is not None and expected_fields is not None:
        if actual_fields.keys() != expected_fields.keys():
            return math.inf
        return _largest((item, expected_fields[name]) for name, item in actual_fields.items())
    if isinstance(actual, tuple | list) and isinstance(expected, tuple | list):
        return _largest(zip(actual, expected, strict=True)) if len(actual) == len(expected) else math.inf
    if any(isinstance(each, tuple | list | Mapping) for each in (actual, expected)):
        return math.inf
    return _compare_arrays(actual, expected)


def compare_parts(actual: Parts, expected: Parts) -> float:
    """As `compare`, for one port."""

    def arrays(parts: Parts) -> list[Any]:
        values, weights, offsets, lengths, strides, inverse, *_ = parts
        return [values, weights, offsets if lengths is None else offsets_of(lengths), strides, inverse]

    def layout(parts: Parts) -> list[Any]:
        *_, keys, widths, key_dim = parts
        return [list(keys), list(widths), key_dim]

    return compare(arrays(actual), arrays(expected)) if layout(actual) == layout(expected) else math.inf


def _largest(pairs: Iterable[tuple[Any, Any]]) -> float:
    return max((compare(actual, expected) for actual, expected in pairs), default=0.0)


def _fields_of(value: Any) -> dict[str, Any] | None:
    """Of a mapping, a namedtuple or a dataclass. Export drops a dataclass's fields that are None, and so does this."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        names = list(value._fields)
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        return None
    return {name: getattr(value, name) for name in names if getattr(value, name) is not None}


def _compare_arrays(actual: Any, expected: Any) -> float:
    try:
        arrays = [to_numpy(actual), to_numpy(expected)]
    except Error:
        return math.inf
    kinds = {array.dtype.kind.replace("u", "i") for array in arrays}
    if len(kinds) > 1:
        return math.inf
    dtype = np.dtype(np.float64) if kinds == {"f"} else INT64
    return _native.largest_difference(as_array(arrays[0], dtype), as_array(arrays[1], dtype))
