"""Exports TorchRec models for C++ servers that have no LibTorch, and scores them with only NumPy."""

from ._deltas import DeltaWriter, compact
from ._error import Error
from ._export import ExportReport, export
from ._ports import Port
from ._program import Program, load
from ._quantize import QuantizeReport, quantize
from ._sparse import JaggedTensor, KeyedJaggedTensor, KeyedTensor

__all__ = [
    "DeltaWriter",
    "Error",
    "ExportReport",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "Port",
    "Program",
    "QuantizeReport",
    "compact",
    "export",
    "load",
    "quantize",
]
