"""Changes that last only while a model is traced or checked."""

# mypy: disable-error-code="import-not-found"

import contextlib
import functools
import io
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

#: A buffer up to this size is taken for a counter or a statistic, which a forward may change.
_LARGEST_STATE = 1 << 20


class Patches(contextlib.ExitStack[Any]):
    """Replaces functions for the thread that exports. Other threads go on using the originals."""

    def wrap(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
        """`replacement` may return NotImplemented, to leave a call to the original."""
        thread = threading.get_ident()

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = replacement(*args, **kwargs) if threading.get_ident() == thread else NotImplemented
            return original(*args, **kwargs) if result is NotImplemented else result

        return wrapper

    def replace(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        wrapper: Any = self.wrap(getattr(owner, name), replacement)
        is_static = isinstance(vars(owner).get(name), staticmethod)
        self.enter_context(mock.patch.object(owner, name, staticmethod(wrapper) if is_static else wrapper))

    def set_entry(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        if name in namespace:
            self.callback(namespace.__setitem__, name, namespace[name])
        else:
            self.callback(namespace.pop, name, None)
        namespace[name] = value


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """PyTorch logs and prints pages about a trace that fails, even one that is then tried another way."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards each module has its mode again, and whatever a forward cached, registered or counted is undone."""
    saved = []
    for module in model.modules():
        attributes = vars(module)
        containers = [each for each in attributes.values() if isinstance(each, dict | list | set)]
        saved += [(container, container.copy()) for container in (attributes, *containers)]
    state = [buffer for buffer in model.buffers() if type(buffer) is torch.Tensor and buffer.nbytes <= _LARGEST_STATE]
    contents = [buffer.clone() for buffer in state]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        # That path is never traced, and gives other numbers than the traced one at padded positions.
        torch.backends.mha.set_fastpath_enabled(False)
        model.eval()
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for container, entries in saved:
            _restore(container, entries)
        with torch.no_grad():
            for buffer, before in zip(state, contents, strict=True):
                if not buffer.is_meta and buffer.shape == before.shape and not torch.equal(buffer, before):
                    buffer.copy_(before)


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
