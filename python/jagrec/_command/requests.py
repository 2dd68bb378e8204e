"""Makes requests to time a model with."""

from collections.abc import Sequence

import numpy as np

from .._arrays import Array, numpy_dtype
from .._error import Error
from .._ports import Port, Table
from .._sparse import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from .._values import Parts, PortReader, put_together

Request = list[Parts | None]


def samples_in(request: Request, ports: Sequence[Port]) -> int | None:
    """The batch size, if the inputs whose sizes are free agree on one. One user's features go with any."""
    counts = {_samples_in(parts, port) for parts, port in zip(request, ports, strict=True) if parts} - {None}
    shared = {1} if len(counts) > 1 else set()
    return (counts - shared).pop() if len(counts - shared) == 1 else None


def _samples_in(parts: Parts, port: Port) -> int | None:
    value = put_together(parts, port.kind)
    if port.kind == "KeyedJaggedTensor":
        return int(value.stride())
    if port.kind == "JaggedTensor":
        return len(value.lengths())
    axis = _batch_axis(port)
    return None if axis is None else parts[0].shape[axis]


def _batch_axis(port: Port) -> int | None:
    """Of a tensor or a KeyedTensor: the first whose size is free."""
    return next((axis for axis, size in enumerate(port.shape) if isinstance(size, str)), None)


def resized(request: Request, ports: Sequence[Port], samples: int) -> Request:
    """The request's first samples, repeated if it has too few."""
    own = samples_in(request, ports)
    if own == samples:
        return request
    if not own:
        raise Error("bench: cannot tell the reference request's samples apart; leave out --batch, or pass --data")
    chosen = np.arange(samples) % own
    return [
        parts if parts is None or _samples_in(parts, port) != own else PortReader(port).read(_take(parts, port, chosen))
        for parts, port in zip(request, ports, strict=True)
    ]


def _take(parts: Parts, port: Port, chosen: Array) -> object:
    value = put_together(parts, port.kind)
    if port.kind == "JaggedTensor":
        return _take_bags(value, chosen)
    if port.kind == "KeyedJaggedTensor":
        inverse = value.inverse_indices_or_none()
        return {
            key: _take_bags(bags, chosen if inverse is None else inverse[1][row][chosen])
            for row, (key, bags) in enumerate(value.to_dict().items())
        }
    axis = _batch_axis(port)
    values = parts[0] if axis is None else parts[0].take(chosen, axis)
    return values if port.kind == "tensor" else KeyedTensor(value.keys(), value.length_per_key(), values, port.key_dim)


def _take_bags(bags: JaggedTensor, chosen: Array) -> JaggedTensor:
    if chosen.max() >= len(bags.lengths()):
        raise Error("bench: the reference request's keys differ in their samples; leave out --batch, or pass --data")
    offsets = bags.offsets()
    positions = np.concatenate([np.arange(offsets[bag], offsets[bag + 1]) for bag in chosen])
    weights = bags.weights_or_none()
    return JaggedTensor(
        bags.values()[positions], None if weights is None else weights[positions], bags.lengths()[chosen]
    )


def random_request(ports: Sequence[Port], tables: Sequence[Table], samples: int, seed: int) -> Request:
    """Each bag has one id, drawn evenly from the rows of its key's tables, or else from those of the smallest table."""
    random = np.random.default_rng(seed)
    fewest_rows = min((table.rows for table in tables), default=1)
    rows_of_key = {key: table.rows for table in sorted(tables, key=lambda each: -each.rows) for key in table.keys}

    def numbers(port: Port, rows: int = fewest_rows) -> Array:
        shape = [size if isinstance(size, int) else 1 for size in port.shape]
        axis = _batch_axis(port)
        if axis is not None:
            shape[axis] = samples
        dtype = numpy_dtype(port.dtype)
        if dtype.kind == "f":
            return np.asarray(random.random(shape), dtype)
        return random.integers(2 if dtype.kind == "b" else min(rows, np.iinfo(dtype).max), size=shape, dtype=dtype)

    def bags(port: Port, rows: int = fewest_rows) -> JaggedTensor:
        weights = random.random(samples) if port.is_weighted else None
        return JaggedTensor(numbers(port, rows), weights, np.ones(samples, np.int64))

    def value(port: Port) -> object:
        if port.kind == "KeyedJaggedTensor":
            return KeyedJaggedTensor.from_jt_dict(
                {key: bags(port, rows_of_key.get(key, fewest_rows)) for key in port.keys}
            )
        if port.kind == "KeyedTensor":
            return KeyedTensor(port.keys, port.widths, numbers(port), port.key_dim)
        return bags(port) if port.kind == "JaggedTensor" else numbers(port)

    return [PortReader(port).read(value(port)) for port in ports]
