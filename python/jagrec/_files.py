"""Opens and writes model files."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from . import _native
from ._arrays import Array
from ._error import Error
from ._ports import IdMap, Layer, Port, Table
from ._trees import Tree
from ._values import Parts

Path: TypeAlias = str | os.PathLike[str]
#: What yields the bytes of a weight, given its path.
Chunks: TypeAlias = Callable[[str], Iterable[Array]]


class Interface:
    """What a model takes and gives."""

    def __init__(self, model: _native.Model) -> None:
        self.inputs = tuple(Port(*fields) for fields in model.inputs())
        self.outputs = tuple(Port(*fields) for fields in model.outputs())
        self.arguments = Tree(model.input_spec(), "args", iter(self.inputs))
        self.result = Tree(model.output_spec(), "result", iter(self.outputs))


def tables_of(model: _native.Model) -> list[Table]:
    return [Table(*fields) for fields in model.tables()]


def layers_of(model: _native.Model) -> list[Layer]:
    return [Layer(*fields) for fields in model.layers()]


def id_maps_of(model: _native.Model) -> list[IdMap]:
    """Each once, with the keys of all its uses."""
    by_path: dict[str, IdMap] = {}
    for use in (IdMap(*fields) for fields in model.id_maps()):
        keys = by_path.setdefault(use.path, use).keys
        keys += [key for key in use.keys if key not in keys]
    return list(by_path.values())


def expect_path(operation: str, path: object) -> None:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise Error(f"{operation}: expected a path, got {path!r:.80}")


def is_archive(path: Path) -> bool:
    """Whether the file is a zip. A safetensors file that began so would have a header of 64 MiB, which is too large."""
    if not os.path.isfile(path):
        return False  # Opening it as a model file says what it is.
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"PK\3\4"
    except OSError as error:
        raise Error(f"load: {path}: {error.strerror}", "bad_file") from None


def is_model_file(path: Path) -> bool:
    """For a path that `open_model` takes: whether it is neither an archive nor a folder of versions."""
    return not os.path.isdir(path) and not is_archive(path)


def bytes_of(path: Path) -> int:
    """The size of a file, or of those that make up a folder's newest version."""
    return sum(map(os.path.getsize, _native.newest_version(path)[1])) if os.path.isdir(path) else os.path.getsize(path)


def open_model(path: Path, *, copy_weights: bool = False, verify_weights: bool = True) -> _native.Model:
    """A model file or a `.pt2` archive, whatever its name, or the newest version in a folder."""
    expect_path("load", path)
    if is_archive(path):
        return _native.open_archive(path, copy_weights)
    return _native.open_file(path, copy_weights, verify_weights)


def read_reference(path: Path, interface: Interface) -> tuple[list[Parts | None], list[Parts | None]] | None:
    """The Parts of each input and each output of the file's reference request, if it has one."""
    stored = _native.read_reference(path) if is_model_file(path) else None
    if stored is None:
        return None
    inputs, outputs = stored
    return [inputs.get(port.name) for port in interface.inputs], [outputs.get(port.name) for port in interface.outputs]


def save(
    model: _native.Model,
    path: Path,
    *,
    reference: tuple[Sequence[Any], Any] | None = None,
    chunks: Chunks | None = None,
) -> None:
    """Writes a model file, whole or not at all.

    `reference` is the model's own arguments and result. If `chunks` is given, each weight's bytes come from the arrays
    that `chunks(name)` yields, one at a time, and the model's weights may be deferred.
    """
    if reference is None:
        model.save(path, None, chunks)
        return
    interface = Interface(model)
    outputs: list[Parts | None] = []
    interface.result.flatten(reference[1], outputs)
    model.save(path, (interface.arguments.flatten_call(reference[0], {}), outputs), chunks)
