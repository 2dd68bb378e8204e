"""What `jagrec inspect` says of the steps that run once for each user."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from .. import _native
from .._error import Error
from .._ports import Port
from .requests import Request
from .text import print_rows


def print_sharing(
    model: _native.Model, inputs: Sequence[Port], patterns: list[str] | None, reference: Request | None
) -> None:
    """Without `patterns`, for the keys that the reference request shares."""
    shared = _match(inputs, patterns) if patterns else _shared_keys(inputs, reference)
    if not shared:
        print("\nto see what runs once for each user, name what candidates share with --shared")
        return
    steps = _native.Runner(model, 1).describe_steps(shared)
    once = sum(runs_once for _, _, runs_once, *_ in steps)
    print(f"\nif candidates share {', '.join(shared)}, {once} of {len(steps)} steps run once for each user")
    rows = [
        ("once" if runs_once else "per candidate", op, output, f"{weight}: {read} of {width} inputs" if weight else "")
        for op, output, runs_once, weight, read, width in steps
    ]
    print_rows([("runs", "op", "first output", "layer"), *rows], "<<<<")


def _match(inputs: Sequence[Port], patterns: list[str]) -> list[str]:
    """Keys, and the full names of tensors."""
    names = {key: key for port in inputs if port.kind == "KeyedJaggedTensor" for key in port.keys}
    names |= {name: port.name for port in inputs if port.kind == "tensor" for name in (port.short_name, port.name)}
    shared: list[str] = []
    for pattern in filter(None, (each.strip() for given in patterns for each in given.split(","))):
        found = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not found:
            raise Error(f"inspect: expected keys or tensors to share, got {pattern!r}; have {', '.join(names)}")
        shared += [names[name] for name in found]
    return list(dict.fromkeys(shared))


def _shared_keys(inputs: Sequence[Port], request: Request | None) -> list[str]:
    """Those that store the fewest bags, if some store more."""
    bags: dict[str, int] = {}
    for port, parts in zip(inputs, request or [], strict=False):
        strides, inverse, keys = parts[4:7] if parts else (None, None, ())
        if strides is not None and inverse is not None:
            counts = zip(keys, strides.sum(axis=1), strict=True)
            bags |= {key: int(count) for key, count in counts if key in port.keys}
    return [key for key, count in bags.items() if count == min(bags.values()) < max(bags.values())]
