"""Compares a model file with the model, on the example and on other batches cut from it."""

# mypy: disable-error-code="import-not-found"

import contextlib
import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .._compare import compare
from .._error import Error
from .._program import Program
from .._values import kind_of
from .example import Example
from .rewrites import FOR_CHECKING, Rewriting
from .state import changes_undone
from .trees import map_tensors, tree_of

_REFERENCE_SAMPLES = 2
#: A cut that repeats samples is no larger than this.
_MOST_SAMPLES = 256


class Case(NamedTuple):
    samples: int
    arguments: tuple[Any, ...]
    expected: Any
    note: str = ""


class Check:
    """What the model gives for each of those batches."""

    def __init__(self, model: torch.nn.Module, example: Example) -> None:
        self.model = model
        try:
            self.cases = [self._case_of(example)]
        except Exception as error:
            raise Error(f"export: the model itself fails on the example: {type(error).__name__}: {error}") from error
        count = example.samples
        repeated = [row % count for row in range(min(2 * count + 1, _MOST_SAMPLES), 0, -1)]
        by_size = {len(rows): rows for rows in (repeated, [], [0], range(min(count, _REFERENCE_SAMPLES)))}
        cuts = [example.cut(by_size[size]) for size in sorted(by_size) if size != count]
        #: Batches that may not fit the model, as a cut of offsets may not fit the ids, with their notes. Some kernels
        #: then crash, so the file tries these first.
        self.doubtful = [(cut, "") for cut in cuts if example.has_flat_inputs()]
        for cut in [] if self.doubtful else cuts:
            self._add_case(cut)
        if any(part.is_jagged for part in example.parts):
            self._add_case(example.without_ids(), " with empty bags")
        if held := _held_ids(model):
            self.doubtful.append((example.with_ids(held), " with ids that its maps hold"))

    def _case_of(self, batch: Example, note: str = "") -> Case:
        return Case(batch.samples, _arguments_of(batch), result_of(self.model, batch), note)

    def _add_case(self, batch: Example, note: str = "") -> None:
        """Unless the model refuses it, as many do an empty batch."""
        with contextlib.suppress(Exception):
            self.cases.append(self._case_of(batch, note))

    def reference(self) -> tuple[tuple[Any, ...], Any]:
        """The smallest request with several samples, if there is one, and its result."""
        case = min(self.cases, key=lambda case: (case.samples < _REFERENCE_SAMPLES, case.samples))
        return case.arguments, case.expected

    def run(self, program: Program, tolerance: float) -> tuple[tuple[int, ...], float]:
        """Returns the batch sizes and the largest difference. Raises Error if that is beyond the tolerance."""
        for cut, note in self.doubtful:
            with contextlib.suppress(Error):
                program(*_arguments_of(cut))
                self._add_case(cut, note)
        largest = 0.0
        sizes = set()
        for case in self.cases:
            batch = f"a batch of {case.samples}{case.note}"
            try:
                actual = program(*case.arguments)
            except Error as error:
                if case.samples == 0:  # PyTorch takes x[:1] to have a row.
                    warnings.warn(f"the file refuses an empty batch: {error}", stacklevel=5)
                    continue
                raise Error(f"export: on {batch} the model runs, and the file fails: {error}") from None
            for path, ours, theirs in _pairs(actual, case.expected, case.samples):
                if not (difference := compare(ours, theirs)) <= tolerance:
                    raise Error(
                        f"export: on {batch}, {path} differs from the model's {_how(ours, theirs, tolerance)}. "
                        + _likely_cause(theirs)
                    )
                largest = max(largest, difference)
            sizes.add(case.samples)
        return tuple(sorted(sizes)), largest


def result_of(model: torch.nn.Module, batch: Example) -> Any:
    """It runs on copies, since a model may write to its arguments, and TorchRec fills in their caches."""
    with changes_undone(model), Rewriting(FOR_CHECKING):
        result = batch.call(model, map_tensors(batch.arguments, torch.clone))
        return map_tensors(result, lambda tensor: tensor.detach().cpu().clone())


def _held_ids(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    if "torchrec" not in sys.modules:
        return {}
    from .managed_collision import held_ids

    return held_ids(model)


def _arguments_of(batch: Example) -> Any:
    return map_tensors(tuple(batch.arguments.values()), torch.Tensor.cpu)


def _is_result(value: Any) -> bool:
    return isinstance(value, np.ndarray) or kind_of(value) is not None


def _pairs(actual: Any, expected: Any, samples: int) -> Iterator[tuple[str, Any, Any]]:
    """The path of each leaf that is to be compared, and both its values."""
    ours, theirs = (tree_of(each, "result", is_leaf=_is_result).leaves() for each in (actual, expected))
    if [leaf.path for leaf in ours] != [leaf.path for leaf in theirs]:
        yield "result", [leaf.path for leaf in ours], [leaf.path for leaf in theirs]
        return
    for mine, other in zip(ours, theirs, strict=True):
        a, b = mine.value, other.value
        if isinstance(a, np.ndarray) and torch.is_tensor(b):
            if samples == 0 and a.size == b.numel() == 0:  # x.split(len(x)) gives one piece of an empty batch.
                continue
            if samples == 1 and a.ndim != b.ndim:  # A bare squeeze() drops a batch axis of 1, which a graph keeps.
                a, b = a.squeeze(), b.squeeze()
        yield mine.path, a, b


def _likely_cause(theirs: Any) -> str:
    if torch.is_tensor(theirs) and theirs.isnan().any():
        return "The model gives NaN, as attention does if every key is masked. Give an example with finite results"
    return "The model may be random, branch on a size or on its state, or sort equal values"


def _how(ours: Any, theirs: Any, tolerance: float) -> str:
    if math.isfinite(difference := compare(ours, theirs)):
        return f"by {difference:.2g}, where the tolerance is {tolerance:g}"
    if not isinstance(ours, np.ndarray) or not torch.is_tensor(theirs):
        return "in its structure or its integers"
    if ours.shape != theirs.shape:
        return f"in shape: {list(ours.shape)} for {list(theirs.shape)}"
    return "in a NaN or an infinity" if theirs.is_floating_point() else "in its integers"
