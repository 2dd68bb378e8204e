"""leaf_api.h through ctypes. It knows DLPack, and nothing of PyTorch.

The library is the file that JAGREC_LIBRARY names, or else the extension of the package jagrec, or else libjagrec_c.so
wherever the system's loader finds it.
"""

import ctypes
import functools
import importlib.util
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p, py_object
from typing import Any, NamedTuple, Protocol, TypeVar

DYNAMIC = -1
MAX_RANK = 4

Tensor = TypeVar("Tensor")


class JagrecError(RuntimeError):
    """The library refused a module or its input."""


class TensorType(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]  # Any may be DYNAMIC.


class Producer(Protocol):
    def __dlpack__(self, *, max_version: tuple[int, int]) -> object: ...


class _Type(ctypes.Structure):
    _fields_ = (("dtype", c_char_p), ("rank", c_int32), ("sizes", c_int64 * MAX_RANK))


class _OpInfo(ctypes.Structure):
    _fields_ = (
        ("metadata", c_char_p),
        ("input_spec", c_char_p),
        ("output_spec", c_char_p),
        ("output_count", c_size_t),
        ("parameter_count", c_size_t),
        ("parameter_names", POINTER(c_char_p)),
    )


def _installed_library() -> str | None:
    extension = importlib.util.find_spec("jagrec") and importlib.util.find_spec("jagrec._native")
    return extension.origin if extension else None


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(os.environ.get("JAGREC_LIBRARY") or _installed_library() or "libjagrec_c.so")
    types, tensors = (POINTER(_Type), c_size_t), (POINTER(c_void_p), c_size_t)
    signatures: dict[str, tuple[Any, ...]] = {
        "jagrec_op_create": (c_char_p, c_char_p, c_char_p, *types, POINTER(c_void_p)),
        "jagrec_op_destroy": (None, c_void_p),
        "jagrec_op_info": (c_char_p, c_void_p, POINTER(_OpInfo)),
        "jagrec_op_infer": (c_char_p, c_void_p, *types, *types),
        "jagrec_op_run": (c_char_p, c_void_p, *tensors, *tensors),
        "jagrec_tensor_release": (None, c_void_p),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def _check(error: bytes | None) -> None:
    if error is not None:
        raise JagrecError(error.decode(errors="replace"))


def _to_c(types: Sequence[TensorType | None]) -> "ctypes.Array[_Type]":
    # The library refuses a rank that is too great before it reads any size.
    items = [_Type(each.dtype.encode(), len(each.sizes), each.sizes[:MAX_RANK]) if each else _Type() for each in types]
    return (_Type * len(items))(*items)


# A capsule owns its tensor until a consumer renames it. It keeps a pointer to its name, so the names are constants.
_UNUSED, _USED = b"dltensor_versioned", b"used_dltensor_versioned"
_new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_is_named = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_rename = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))


def _take_over(tensors: Sequence[Producer | None]) -> "ctypes.Array[c_void_p]":
    """Pointers that the caller owns. No capsule is renamed until every tensor has given a good one."""
    capsules = [None if tensor is None else tensor.__dlpack__(max_version=(1, 0)) for tensor in tensors]
    pointers = [None if capsule is None else _pointer_in(capsule, _UNUSED) for capsule in capsules]
    for capsule in filter(None, capsules):
        _rename(capsule, _USED)
    return (c_void_p * len(pointers))(*pointers)


def _hand_over(pointers: Sequence[int], from_capsule: Callable[[object], Tensor]) -> list[Tensor]:
    """The consumer's tensors. If it raises, those that it has not taken are released."""
    capsules = [_new_capsule(pointer, _UNUSED, None) for pointer in pointers]
    try:
        return [from_capsule(capsule) for capsule in capsules]
    finally:
        for pointer, capsule in zip(pointers, capsules, strict=True):
            if _is_named(capsule, _UNUSED):
                _rename(capsule, _USED)
                library().jagrec_tensor_release(pointer)


class Op:
    """A JagrecOp. Its inputs are the slots of its spec, with None in each that is empty, and then its parameters."""

    def __init__(self, metadata: str, input_spec: str, inputs: Sequence[TensorType | None]) -> None:
        self._op, info = c_void_p(), _OpInfo()
        _check(library().jagrec_op_create(metadata.encode(), input_spec.encode(), _to_c(inputs), len(inputs), self._op))
        weakref.finalize(self, library().jagrec_op_destroy, self._op)
        _check(library().jagrec_op_info(self._op, info))
        self.metadata: str = info.metadata.decode()
        self.input_spec: str = info.input_spec.decode()
        self.output_spec: str = info.output_spec.decode()
        self.output_count: int = info.output_count
        self.parameter_names: list[str] = [name.decode() for name in info.parameter_names[: info.parameter_count]]

    def infer(self, inputs: Sequence[TensorType | None]) -> list[TensorType]:
        """The types of the outputs. The parameters may be left out."""
        outputs = (_Type * self.output_count)()
        _check(library().jagrec_op_infer(self._op, _to_c(inputs), len(inputs), outputs, len(outputs)))
        return [TensorType(output.dtype.decode(), tuple(output.sizes[: output.rank])) for output in outputs]

    def run(self, inputs: Sequence[Producer | None], from_capsule: Callable[[object], Tensor]) -> list[Tensor]:
        """The outputs, made by `from_capsule`. One that the module passes on unchanged shares that input's memory."""
        outputs = (c_void_p * self.output_count)()
        _check(library().jagrec_op_run(self._op, _take_over(inputs), len(inputs), outputs, len(outputs)))
        return _hand_over(list(outputs), from_capsule)
