"""Prints arrays as pyarrow and polars hand them over through Arrow's C data interface, each with the bags it holds."""

import ctypes
import json
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_void_p, py_object

import polars as pl
import pyarrow as pa


class Schema(ctypes.Structure):
    pass


class Array(ctypes.Structure):
    pass


Schema._fields_ = [
    *[(name, c_char_p) for name in ["format", "name", "metadata"]],
    *[(name, c_int64) for name in ["flags", "n_children"]],
    ("children", POINTER(POINTER(Schema))),
    ("dictionary", POINTER(Schema)),
    *[(name, c_void_p) for name in ["release", "private_data"]],
]
Array._fields_ = [
    *[(name, c_int64) for name in ["length", "null_count", "offset", "n_buffers", "n_children"]],
    ("buffers", POINTER(c_void_p)),
    ("children", POINTER(POINTER(Array))),
    ("dictionary", POINTER(Array)),
    *[(name, c_void_p) for name in ["release", "private_data"]],
]


class Stream(ctypes.Structure):
    _fields_ = [
        ("get_schema", CFUNCTYPE(c_int, c_void_p, POINTER(Schema))),
        ("get_next", CFUNCTYPE(c_int, c_void_p, POINTER(Array))),
    ]


ITEM_BYTES = dict(zip("cCsSiIlLefg", [1, 1, 2, 2, 4, 4, 8, 8, 2, 4, 8], strict=True))
OFFSET_BYTES = {"+l": 4, "+L": 8}


def buffers_of(form, array):
    """As many bytes as the array spans. Of a type that jagrec refuses, only the validity."""
    items = array.offset + array.length
    sizes = [(items + 7) // 8, ITEM_BYTES.get(form, 0) * items + OFFSET_BYTES.get(form, 0) * (items + 1)]
    sizes += [0] * array.n_buffers
    addresses = [array.buffers[i] for i in range(array.n_buffers)]
    return [list(ctypes.string_at(at, size)) if at else None for at, size in zip(addresses, sizes, strict=False)]


def describe(schema, array):
    return {
        "format": schema.format.decode(),
        "name": (schema.name or b"").decode(),
        "dictionary": describe(schema.dictionary[0], array.dictionary[0]) if schema.dictionary else None,
        **{name: getattr(array, name) for name in ["length", "null_count", "offset"]},
        "buffers": buffers_of(schema.format.decode(), array),
        "children": [describe(schema.children[i][0], array.children[i][0]) for i in range(array.n_children)],
    }


def export(data):
    schema, array = Schema(), Array()
    if isinstance(data, pl.DataFrame):
        capsule = data.__arrow_c_stream__()
        unwrap = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
        address = unwrap(capsule, b"arrow_array_stream")
        stream = Stream.from_address(address)
        assert stream.get_schema(address, schema) == 0 and stream.get_next(address, array) == 0
    else:
        data._export_to_c(ctypes.addressof(array), ctypes.addressof(schema))
    return describe(schema, array)


def bag_of(row):
    return [value for value in (row if isinstance(row, list) else [row]) if value is not None]


def record(case, data):
    array = export(data)
    rows = data.to_dicts() if isinstance(data, pl.DataFrame) else data.to_pylist()
    if case.startswith("refused"):
        bags = None
    elif array["format"] == "+s":
        bags = {name: [bag_of(row and row[name]) for row in rows] for name in rows[0]}
    else:
        bags = [bag_of(row) for row in rows]
    print(json.dumps({"case": case, "array": array, "bags": bags}, separators=(",", ":")))


ROWS = [[1, 2], [], [3], None, [4, 5, 6], [7], None, [], [8, 9], [10]]
lists = pa.array(ROWS, pa.list_(pa.int64()))
large = pa.array(ROWS, pa.large_list(pa.int64()))
holes = pa.array([[1, None], [None], None, [None, 2, None, 3], [4, 5, 6]], pa.list_(pa.int64()))
numbers = pa.array([1, None, 3, 4, 5, 6, None, 8, 9, 10], pa.int32())
pairs = pa.array([[1, 2], None, [3, 4], [5, 6], [7, 8]], pa.list_(pa.int64(), 2))
counting = pa.array(range(12), pa.int64())
fields = {"history": lists, "note": pa.array(["x"] * 10), "user": numbers, "clicks": large}

record("borrowed values and offsets: list", lists)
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

encoded = pa.array([70, None, 90, 70, None, 80])
extremes = {"int8": -128, "uint8": 255, "int16": -32768, "uint16": 65535, "uint32": 2**32 - 1, "uint64": 2**63 - 1}
for kind, extreme in extremes.items():
    record(
        f"copied: {kind}", pa.array([[5], [extreme, None, 1], None, [2]], pa.list_(pa.type_for_alias(kind))).slice(1)
    )
record("copied: all null", pa.array([None, None, None]).slice(1))
record("copied: lists of nulls", pa.array([[], [None], None]))
record("copied: dictionary", encoded.dictionary_encode().slice(1))
record("copied: null in a dictionary", encoded.dictionary_encode(null_encoding="encode"))
record("copied: lists with a dictionary", pa.ListArray.from_arrays([0, 3, 3, 6], encoded.dictionary_encode()))
record("copied: sliced dictionary", pa.DictionaryArray.from_arrays(pa.array([2, 0], "uint8"), counting.slice(4)))

request = [{"user": 7, "history": [], "city": None}]
names = pl.DataFrame({"name": ["b", "a", None, "b"], "history": [[1, 2], [], None, [3]]})
record("inferred: pyarrow", pa.RecordBatch.from_pylist(request))
record("inferred: polars", pl.DataFrame(request))
record(
    "inferred: polars ids",
    names.with_row_index().select(
        "index",
        hashed=pl.col("name").hash() % 1000,
        rank=pl.col("name").rank("dense"),
        category=pl.col("name").cast(pl.Categorical).to_physical(),
        enum=pl.col("name").cast(pl.Enum(["a", "b"])).to_physical(),
        narrow=pl.col("history").cast(pl.List(pl.Int16)),
        empty=pl.lit([]),
    )[1:],
)
record(
    "too large", pa.record_batch({"hash": pa.array([1, 2**63], "uint64"), "id": [1, -(2**31) - 1], "weight": [1, 1e39]})
)

pair = pa.struct([("id", "int64")])
refused = {
    "lists of strings": pa.array([["a"]]),
    "lists of lists": pa.array([[[1]]]),
    "lists of structs": pa.array([[{"id": 1}]], pa.list_(pair)),
    "list views": pa.array([[1]], pa.list_view(pa.int64())),
    "maps": pa.array([[(1, 2)]], pa.map_(pa.int64(), pa.int64())),
    "booleans": pa.array([True]),
    "timestamps": pa.array([1], pa.timestamp("s")),
    "decimals": pa.array([1], pa.decimal128(9)),
    "a dictionary of strings": pa.array(["a"]).dictionary_encode(),
}
record("refused: pyarrow", pa.record_batch(refused))
kinds = {"strings": pl.String, "a dictionary of strings": pl.Categorical, "int128": pl.Int128}
record("refused: polars", pl.DataFrame({name: pl.Series(["1"]).cast(kind) for name, kind in kinds.items()}))
