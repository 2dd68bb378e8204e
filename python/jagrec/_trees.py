"""Between a model's own arguments and result, which may be nested, and its flat lists of ports."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ._error import Error
from ._ports import Port
from ._values import Parts, PortReader, put_together

_LEFT_OUT: Any = object()


class Tree:
    """One node of the structure that a model was exported with."""

    def __init__(self, spec: tuple[Any, ...], path: str, ports: Iterator[Port]) -> None:
        """Takes a port from `ports` for each one that the spec has."""
        self._type, self._constant, self._names, children = spec
        self._path = path
        self._reader = PortReader(next(ports)) if self._type == "port" else None
        labels = self._names if len(self._names) == len(children) else range(len(children))
        self._children = [Tree(child, f"{path}.{label}", ports) for label, child in zip(labels, children, strict=True)]
        self._has_fields = self._type != "dict" and len(self._names) == len(children) > 0
        self._record = _record_class(tuple(self._names)) if self._has_fields else None

    def flatten_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Parts | None]:
        """For the root of the arguments: the Parts of each port, or None for one that is left out."""
        if len(args) > len(self._children):
            names = f" ({', '.join(self._names)})" if self._names else ""
            raise Error(f"run: expected at most {len(self._children)} arguments{names}, got {len(args)}")
        if kwargs or len(args) < len(self._children):
            args = self._bind(args, kwargs)
        flat: list[Parts | None] = []
        for child, value in zip(self._children, args, strict=True):
            child.flatten(value, flat)
        return flat

    def flatten(self, value: Any, flat: list[Parts | None]) -> None:
        """Appends the Parts of each port."""
        if self._reader is not None:
            if value is not _LEFT_OUT and value is not None:
                flat.append(self._reader.read(value))
            elif self._reader.port.is_optional:
                flat.append(None)
            else:
                raise self._error(f"expected a {self._reader.port.kind}, got none")
        elif self._type in ("none", "constant"):
            if value is not _LEFT_OUT and not _equals(value, self._constant):
                given = repr(value) if isinstance(value, str | int | float | None) else type(value).__name__
                raise self._error(f"expected {self._constant!r}, which was fixed at export, got {given}")
        else:
            for child, item in zip(self._children, self._items_of(value), strict=True):
                child.flatten(item, flat)

    def unflatten(self, flat: Iterator[Parts]) -> Any:
        if self._reader is not None:
            return put_together(next(flat), self._reader.port.kind)
        if self._type in ("none", "constant"):
            return self._constant
        items = [child.unflatten(flat) for child in self._children]
        if self._type == "dict":
            return dict(zip(self._names, items, strict=True))
        if self._record is not None:
            return self._record(*items)
        return items if self._type == "list" else tuple(items)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        bound = [*args, *[_LEFT_OUT] * (len(self._children) - len(args))]
        for name, value in kwargs.items():
            if name not in self._names:
                if value is None:  # An optional parameter that the example left out.
                    continue
                expected = f"the arguments {', '.join(self._names)}" if self._names else "arguments by position"
                raise Error(f"run: expected {expected}, got the keyword {name}")
            position = self._names.index(name)
            if position < len(args):
                raise Error(f"run: expected each argument once, got {name} again")
            bound[position] = value
        return bound

    def _items_of(self, value: Any) -> Sequence[Any]:
        """A value for each child."""
        count = len(self._children)
        if value is _LEFT_OUT or value is None:
            return [_LEFT_OUT] * count
        if self._type == "dict" or self._has_fields:
            if isinstance(value, Mapping):
                # A file has only strings for keys.
                entries = {str(key): item for key, item in value.items()}
                return [entries.get(name, _LEFT_OUT) for name in self._names]
            if self._has_fields and type(value) not in (tuple, list):
                if any(hasattr(value, name) for name in self._names):
                    return [getattr(value, name, _LEFT_OUT) for name in self._names]
        if self._type != "dict" and isinstance(value, tuple | list) and len(value) == count:
            return value
        expected = f"a {self._type} of {count}"
        if self._names:
            expected = f"a dict {'of' if self._type == 'dict' else 'or an object with'} {', '.join(self._names)}"
        length = f" of {len(value)}" if isinstance(value, tuple | list) else ""
        raise self._error(f"expected {expected}, got {type(value).__name__}{length}")

    def _error(self, message: str) -> Error:
        return Error(f"run: at {self._path}, {message}")


@functools.cache
def _record_class(names: tuple[str, ...]) -> Any:
    """A namedtuple that can be pickled, though no module has it under its name."""
    members = {"__slots__": (), "__reduce__": lambda self: (_make_record, (names, tuple(self)))}
    return type("Result", (collections.namedtuple("Result", names, rename=True),), members)


def _make_record(names: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return _record_class(names)(*items)


def _equals(value: Any, constant: Any) -> bool:
    """A file has tuples as lists, and floats that are not finite as strings."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple | list):
        return isinstance(constant, list) and len(value) == len(constant) and all(map(_equals, value, constant))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value) == str(constant)
    return isinstance(value, str | int | float | dict | None) and bool(value == constant)
