"""Leaves a model as it was, whatever its `train` and its `forward` do to it."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

_IN_PLACE = re.compile(
    r"[a-z].*_|__(setitem|iadd|isub|imul|idiv|itruediv|ifloordiv|imod|ipow|iand|ior|ixor|i[lr]shift)__"
)


@contextlib.contextmanager
def in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        # That path is never traced, and gives other numbers than the traced one at padded positions.
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad(), changes_undone(model):
            model.eval()
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


@contextlib.contextmanager
def changes_undone(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards, whatever was cached, registered, counted or merged into a weight is gone."""
    saved = []
    tensors = [*model.parameters(), *model.buffers()]
    for module in model.modules():
        attributes = vars(module)
        containers = [each for each in attributes.values() if isinstance(each, dict | list | set)]
        saved += [(container, container.copy()) for container in (attributes, *containers)]
        tensors += attributes.values()
    views = [(tensor, tensor.data) for tensor in tensors if has_elements(tensor)]
    writes = _CopyBeforeWriting({_address(tensor) for tensor, _ in views})
    try:
        with writes:
            yield
    finally:
        for container, entries in saved:
            _restore(container, entries)
        for storage, before in writes.copies.values():
            storage.copy_(before)
        for tensor, view in views:
            if _address(tensor) != _address(view):
                tensor.data = view


def has_elements(item: Any) -> bool:
    """Whether it is a plain, dense tensor in memory."""
    is_plain = type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided
    return is_plain and not item.is_meta and not item.is_quantized


def written_by(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The arguments that a call of one of PyTorch's functions may change."""
    name = getattr(function, "__name__", "").partition(".")[0]
    written = [*args[:1]] if _IN_PLACE.fullmatch(name) or kwargs.get("inplace") else [kwargs.get("out")]
    if name in ("batch_norm", "instance_norm"):
        written = [*args, *kwargs.values()]
    return list(filter(torch.is_tensor, written))


class _CopyBeforeWriting(torch.overrides.TorchFunctionMode):
    """Copies only what is about to change, since the tables may fill the memory."""

    def __init__(self, addresses: set[int]) -> None:
        super().__init__()
        self.addresses = addresses
        self.copies: dict[int, tuple[Any, Any]] = {}

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in filter(has_elements, written_by(function, args, kwargs)):
            if _address(tensor) in self.addresses and _address(tensor) not in self.copies:
                self.copies[_address(tensor)] = (tensor.untyped_storage(), tensor.untyped_storage().clone())
        return function(*args, **kwargs)


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _restore(container: Any, entries: Any) -> None:
    def identities(items: Any) -> list[int]:
        return list(map(id, [*items, *items.values()] if isinstance(items, dict) else items))

    if identities(container) == identities(entries):
        return
    if isinstance(container, list):
        container[:] = entries
    else:
        container.clear()
        container.update(entries)
