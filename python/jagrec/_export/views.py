"""Keeps a keyed batch and its parts in step, when a model writes to one of them.

In TorchRec `ids[key]` and `ids.split(...)` are views, so `ids["item"].values().remainder_(rows)` changes `ids`. Under a
trace they are copies.
"""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .state import written_by


@dataclasses.dataclass(eq=False)
class _View:
    whole: torch.Tensor
    part: torch.Tensor
    keys: range
    #: Gives the first row of `part` in `whole`, as a tensor.
    start: Callable[[], torch.Tensor]
    #: Of `whole` and `part`, when they last agreed.
    versions: tuple[int, int]

    def rows(self) -> torch.Tensor:
        return self.start() + torch.arange(self.part.size(0), device=self.part.device)


class Views(torch.overrides.TorchFunctionMode):
    """Adds nothing to the graph of a model that writes to none."""

    def __init__(self) -> None:
        super().__init__()
        self.views: list[_View] = []

    def add(self, whole: torch.Tensor, part: torch.Tensor, keys: range, start: Callable[[], torch.Tensor]) -> None:
        self.views.append(_View(whole, part, keys, start, (whole._version, part._version)))

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if written_by(function, args, kwargs or {}):
            # A part is added after its whole, so a write rises through the list backwards, and then sinks.
            for view in reversed(self.views):
                if view.part._version != view.versions[1]:
                    self._write_to_whole(view)
            for view in self.views:
                if view.whole._version != view.versions[0]:
                    view.part.copy_(view.whole.index_select(0, view.rows()))
                    view.versions = (view.whole._version, view.part._version)
        return result

    def _write_to_whole(self, view: _View) -> None:
        view.whole.index_copy_(0, view.rows(), view.part.to(view.whole.dtype))
        for other in self.views:
            if other is view or (other.whole is view.whole and set(other.keys).isdisjoint(view.keys)):
                other.versions = (other.whole._version, other.part._version)
