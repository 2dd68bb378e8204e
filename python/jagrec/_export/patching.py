"""Changes that last only while a model is traced."""

import contextlib
import functools
import io
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock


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
