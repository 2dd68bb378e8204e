"""Makes NumPy arrays of whatever a caller has, with no copy where it can."""

import contextlib
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from . import _native
from ._error import Error

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = "np.dtype[Any]"

INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)


def numpy_dtype(name: str) -> DType:
    """NumPy has no bfloat16, so those numbers travel as float32."""
    return FLOAT32 if name == "bfloat16" else np.dtype(name)


def to_numpy(value: Any) -> Array:
    """An array of the numbers in a NumPy array, a tensor with DLPack, or nested lists."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    try:
        array = _view(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(
            f"expected an array of numbers, got a {type(value).__name__} that gives none: {error}".splitlines()[0]
        ) from error
    if array.dtype.name == "bfloat16":
        return array.astype(FLOAT32)
    if array.dtype.kind not in "biuf":
        given = f"an array of {array.dtype}" if array.ndim > 0 else type(value).__name__
        raise Error(f"expected an array of numbers, got {given}")
    return array


def _view(value: Any) -> Array:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("some of its numbers are masked")
    if hasattr(value, "detach") and hasattr(value, "numpy"):
        # PyTorch's DLPack refuses a tensor that requires a gradient, and takes several times as long.
        try:
            return np.asarray(value.numpy(force=True))
        except TypeError:
            return _native.widen_bfloat16(value.detach().cpu().contiguous())
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        with contextlib.suppress(TypeError):
            return _native.widen_bfloat16(value)
        raise


def as_array(value: Any, dtype: DType) -> Array:
    """Contiguous, aligned elements of `dtype`. Raises if a conversion would lose more than a float's rounding."""
    array = to_numpy(value)
    if array.dtype != dtype:
        array = _converted(array, dtype)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def as_sizes(value: Any) -> Array:
    """Lengths, offsets, strides or inverse indices, which a program takes as int32 or int64."""
    array = to_numpy(value)
    return as_array(array, INT32 if array.dtype == INT32 else INT64)


def _converted(array: Array, dtype: DType) -> Array:
    if array.dtype.kind == "f" and dtype.kind != "f" and array.size > 0:
        # A float may have been rounded before it came here, and would then be another id.
        raise Error(f"expected {dtype}, got {array.dtype}")
    if np.can_cast(array.dtype, dtype):
        return array.astype(dtype, order="C")
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
    if dtype.kind == "f":
        is_lost = np.isinf(result) & ~np.isinf(array)
    else:
        is_lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
    if is_lost.any():
        raise Error(f"expected numbers that {dtype} can hold, got {array[is_lost].flat[0]}")
    return result


def offsets_of(lengths: Array) -> Array:
    offsets = np.zeros(lengths.size + 1, INT64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
