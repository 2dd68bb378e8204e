"""Runs a model on Python's own objects."""

import os
from typing import Any

import numpy as np

from . import _native
from ._error import Error
from ._files import Interface, open_model
from ._ports import Port


class Program:
    """A model that is ready to score. Call it as the model was called.

    Any number of threads may call it at once, and it releases the GIL while it computes. The result has the model's own
    structure, with NumPy arrays for tensors, and belongs to the caller.
    """

    __module__ = "jagrec"

    def __init__(self, model: _native.Model, threads: int = 1) -> None:
        """Use `jagrec.load`."""
        if not isinstance(threads, int | np.integer) or not 0 < threads < 2**31:
            raise Error(f"load: expected 1 or more threads, got {threads!r}")
        self._interface = Interface(model)
        self._runner = _native.Runner(model, int(threads))

    @property
    def inputs(self) -> tuple[Port, ...]:
        """Each tensor, jagged tensor and keyed batch among the model's arguments."""
        return self._interface.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """Likewise, in its result."""
        return self._interface.outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._interface.arguments.flatten_call(args, kwargs)
        return self._interface.result.unflatten(iter(self._runner.run(inputs)))

    def unknown_id_counts(self) -> dict[str, int]:
        """By each id map's path, how many times it has met an id that it lacks since the program was loaded."""
        return self._runner.unknown_id_counts()

    def __repr__(self) -> str:
        return "\n  ".join(["jagrec.Program", *map(str, self.inputs + self.outputs)])


def load(path: str | os.PathLike[str], threads: int = 1, *, copy_weights: bool = True) -> Program:
    """Opens a model file, or a `.pt2` archive that `torch.export.save` wrote, and compiles it.

    Given a folder of versions, such as a `DeltaWriter`'s, it takes the one that is newest now, and keeps to it.

    `threads` share each op of a call, and results do not depend on it. With `copy_weights=False` the weights are mapped
    and not read into memory; the file must then not be overwritten in place while the program lives.
    """
    return Program(open_model(path, copy_weights=bool(copy_weights)), threads)
