"""Prints arrays as Arrow hands them over through its C data interface, each with the bags that Arrow says it holds."""

import ctypes
import json
from ctypes import POINTER, c_char_p, c_int64, c_void_p

import pyarrow as pa


class Schema(ctypes.Structure):
    pass


class Array(ctypes.Structure):
    pass


Schema._fields_ = [
    *[(name, c_char_p) for name in ["format", "name", "metadata"]],
    *[(name, c_int64) for name in ["flags", "n_children"]],
    ("children", POINTER(POINTER(Schema))),
    *[(name, c_void_p) for name in ["dictionary", "release", "private_data"]],
]
Array._fields_ = [
    *[(name, c_int64) for name in ["length", "null_count", "offset", "n_buffers", "n_children"]],
    ("buffers", POINTER(c_void_p)),
    ("children", POINTER(POINTER(Array))),
    *[(name, c_void_p) for name in ["dictionary", "release", "private_data"]],
]


def describe(schema, array, buffers):
    return {
        "format": schema.format.decode(),
        "name": (schema.name or b"").decode(),
        "dictionary": bool(schema.dictionary),
        **{name: getattr(array, name) for name in ["length", "null_count", "offset"]},
        "buffers": [list(buffers[address]) if address else None for address in array.buffers[: array.n_buffers]],
        "children": [describe(schema.children[i][0], array.children[i][0], buffers) for i in range(array.n_children)],
    }


def bag_of(row):
    return [value for value in (row if isinstance(row, list) else [row]) if value is not None]


def record(case, data):
    schema, array = Schema(), Array()
    data._export_to_c(ctypes.addressof(array), ctypes.addressof(schema))
    columns = data.columns if isinstance(data, pa.RecordBatch) else [data]
    buffers = {}
    for buffer in sorted((b for column in columns for b in column.buffers() if b is not None), key=len):
        buffers[buffer.address] = buffer.to_pybytes()
    rows = data.to_pylist()
    if schema.format == b"+s":
        bags = {name: [bag_of(row and row[name]) for row in rows] for name in rows[0]}
    else:
        bags = [bag_of(row) for row in rows]
    print(json.dumps({"case": case, "array": describe(schema, array, buffers), "bags": bags}, separators=(",", ":")))


ROWS = [[1, 2], [], [3], None, [4, 5, 6], [7], None, [], [8, 9], [10]]
lists = pa.array(ROWS, pa.list_(pa.int64()))
large = pa.array(ROWS, pa.large_list(pa.int64()))
holes = pa.array([[1, None], [None], None, [None, 2, None, 3], [4, 5, 6]], pa.list_(pa.int64()))
numbers = pa.array([1, None, 3, 4, 5, 6, None, 8, 9, 10], pa.int32())
pairs = pa.array([[1, 2], None, [3, 4], [5, 6], [7, 8]], pa.list_(pa.int64(), 2))
counting = pa.array(range(12), pa.int64())
fields = {"history": lists, "note": pa.array(["x"] * 10), "user": numbers, "clicks": large}

record("borrowed values: list", lists)
record("borrowed values: sliced list", lists.slice(2, 7))
record("borrowed values: sliced large list", large.slice(4, 5))
record("borrowed values: sliced child", pa.ListArray.from_arrays([1, 3, 3, 6], counting.slice(5)))
record("borrowed values: sliced fixed-size list", pairs.slice(2, 2))
record("borrowed values: sliced numbers", counting.slice(9))
record("borrowed values and offsets: large list", large)
record("borrowed values and offsets: start of a large list", large.slice(0, 4))
record("copied: no rows", lists.slice(0, 0))
record("copied: int32", pa.array(ROWS, pa.list_(pa.int32())).slice(1))
record("copied: null values", holes)
record("copied: sliced null values", holes.slice(3))
record(
    "copied: a null row with values",
    pa.ListArray.from_arrays([0, 2, 5, 6], counting, mask=pa.array([False, True, False])),
)
record("copied: null in a fixed-size list", pairs)
record("copied: sliced null numbers", numbers.slice(1, 8))
record("weights", pa.array([row and [value / 2 for value in row] for row in ROWS], pa.list_(pa.float64())))
record("batch", pa.record_batch(fields))
record("batch: sliced", pa.record_batch(fields).slice(3, 6))
record("batch: sliced struct", pa.record_batch(fields).slice(1).to_struct_array().slice(2, 6))
record("null record", pa.array([{"user": 1}, None]))
record("strings", pa.array([["a"]]))
record("nested lists", pa.array([[[1]]]))
record("dictionary", pa.array([7, 7]).dictionary_encode())
