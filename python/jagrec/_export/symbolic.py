"""Lets a model's own code pass free sizes through Python's `len`, `int`, `float`, `math.sqrt` and the like.

Python requires each of those to give a plain number, which would fix the size at the example's. So the model's modules
see other functions under those names while it is traced.
"""

# mypy: disable-error-code="import-not-found"

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .patching import Patches
from .source import LIBRARIES

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def namespaces_of(model: torch.nn.Module) -> list[dict[str, Any]]:
    """The globals of the model's own classes, and of the functions and Python modules of its own that those use."""

    def namespace_of(item: Any) -> dict[str, Any] | None:
        if inspect.isclass(item):
            item = sys.modules.get(item.__module__)
        if inspect.isfunction(item):
            return inspect.unwrap(item).__globals__ if inspect.isfunction(inspect.unwrap(item)) else None
        return vars(item) if inspect.ismodule(item) else None

    found: dict[int, dict[str, Any]] = {}

    def add(items: list[Any], is_own: Callable[[dict[str, Any]], bool]) -> None:
        for namespace in filter(None, map(namespace_of, items)):
            if _package_of(namespace) not in LIBRARIES and is_own(namespace):
                found[id(namespace)] = namespace

    for module in model.modules():
        add([*type(module).__mro__, type(module).forward, *vars(module).values()], lambda _: True)
    packages = set(map(_package_of, found.values()))
    referred = [item for namespace in found.values() for item in namespace.values()]
    add(referred, lambda each: _package_of(each) in packages or "-packages" not in str(each.get("__file__")))
    return list(found.values())


def _package_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def replace_everywhere(
    patches: Patches, namespaces: list[dict[str, Any]], owner: Any, name: str, replacement: Callable[..., Any]
) -> None:
    """Also where the model's code has imported the function by name."""
    original = getattr(owner, name)
    patches.replace(owner, name, replacement)
    for namespace in namespaces:
        for alias in [alias for alias, item in namespace.items() if item is original]:
            patches.set_entry(namespace, alias, getattr(owner, name))


def free_len(patches: Patches, namespaces: list[dict[str, Any]]) -> None:
    def length(item: Any) -> Any:
        return item.size(0) if torch.is_tensor(item) and item.dim() > 0 else NotImplemented

    _shadow(patches, namespaces, "len", patches.wrap(len, length))


def free_conversions(patches: Patches, namespaces: list[dict[str, Any]]) -> None:
    """This is a second try, since it breaks code that uses `int` or `float` as a dtype."""
    _shadow(patches, namespaces, "int", _converter(int, torch.SymInt, torch.sym_int))
    _shadow(patches, namespaces, "float", _converter(float, torch.SymFloat, torch.sym_float))
    replace_everywhere(
        patches, namespaces, math, "sqrt", lambda x: torch.sym_float(x) ** 0.5 if _is_symbolic(x) else NotImplemented
    )
    for name in ("log", "log2", "log10", "log1p"):
        replace_everywhere(patches, namespaces, math, name, functools.partial(_as_tensor_function, name))
    replace_everywhere(patches, namespaces, np, "tile", _tile)


def _tile(A: Any, reps: Any) -> Any:
    """Positions for each sample are often made so, and then turned into a tensor."""
    counts = reps if isinstance(reps, tuple | list) else [reps]
    return torch.as_tensor(np.asarray(A)).tile(counts) if any(map(_is_symbolic, counts)) else NotImplemented


def _as_tensor_function(name: str, number: Any, *base: Any) -> Any:
    """PyTorch has no formula for it, so the result is a tensor with no axes."""
    return getattr(torch, name)(torch.ones(()) * number) if _is_symbolic(number) and not base else NotImplemented


def _is_symbolic(item: Any) -> bool:
    return isinstance(item, _SYMBOLIC)


def _shadow(patches: Patches, namespaces: list[dict[str, Any]], name: str, replacement: Any) -> None:
    for namespace in namespaces:
        if name not in namespace:
            patches.set_entry(namespace, name, replacement)


def _converter(builtin: type, symbolic: type, convert: Callable[[Any], Any]) -> type:
    """A class that `isinstance` and annotations still take for the builtin one."""

    class Converter(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, builtin | symbolic)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            number = args[0].item() if len(args) == 1 and torch.is_tensor(args[0]) else next(iter(args), None)
            return convert(number) if _is_symbolic(number) else builtin(*args, **kwargs)

    return Converter(builtin.__name__, (builtin,), {})
