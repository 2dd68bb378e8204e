"""The example that a model is exported with: which of its axes count samples, and other batches cut from it."""

# mypy: disable-error-code="import-not-found"

import collections
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .._error import Error
from .trees import Node, map_tensors, tree_of

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DTYPES = (*_FLOATS, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)


class Example:
    """A call's arguments, by the names of the parameters that they are for."""

    def __init__(self, arguments: Mapping[str, Any], positional_count: int, samples: int | None = None) -> None:
        self.arguments = dict(arguments)
        self.positional_count = positional_count
        self.tree = tree_of(self.arguments)
        for leaf in self.tree.leaves():
            if torch.is_tensor(leaf.value) and leaf.value.dtype not in _DTYPES:
                raise Error(f"export: at {leaf.path}, expected floats, int32, int64 or bool, got {leaf.value.dtype}")
        self.parts = list(_parts_of(self.tree))
        self.samples = self._count_samples() if samples is None else samples

    def _count_samples(self) -> int:
        counts = collections.Counter(filter(None, map(self.size_of, self.parts)))
        if not counts:
            raise Error("export: expected an example with at least one sample, got none")
        strides = [size for part in self.parts if part.is_jagged and (size := self.size_of(part)) > 1]
        # A size of 1 beside others is what they share, as one user's features are.
        return strides[0] if strides else max(counts, key=lambda size: (size > 1, counts[size]))

    def counted_by(self, result: Any) -> "Example":
        """With the samples that the model's result has, where no jagged type gives their number."""
        shapes = [part.value.shape for part in _parts_of(tree_of(result)) if not part.is_jagged]
        if any(part.is_jagged and self.size_of(part) > 1 for part in self.parts):
            return self
        candidates = set(map(self.size_of, self.parts)) - {0, 1}
        if candidates and not any(size in shape for size in candidates for shape in shapes):  # As in [steps, batch].
            candidates = {size for part in self.parts if not part.is_jagged for size in part.value.shape[1:2]} - {0, 1}
        found = [shape[0] for shape in shapes if shape and shape[0] in candidates]
        samples = found[0] if found and self.samples not in found else self.samples
        return Example(self.arguments, self.positional_count, samples)

    @classmethod
    def of_call(cls, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Example":
        signature = inspect.signature(model.forward)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Error(f"export: the example does not fit forward{signature}: {error}") from None
        named = [each.name for each in signature.parameters.values() if each.kind < inspect.Parameter.VAR_POSITIONAL]
        names = [named[i] if i < len(named) else str(i) for i in range(len(bound.args))]
        return cls(dict(zip(names, bound.args, strict=True)) | bound.kwargs, len(bound.args))

    def call(self, model: Any, arguments: Mapping[str, Any]) -> Any:
        items = list(arguments.items())
        return model(*(value for _, value in items[: self.positional_count]), **dict(items[self.positional_count :]))

    @staticmethod
    def size_of(part: Node) -> int:
        """The first size of a tensor, or the samples of a jagged type."""
        if not part.is_jagged:
            return int(part.value.size(0)) if part.value.dim() > 0 else 0
        _, _, lengths, offsets, *variable = (leaf.value for leaf in part.leaves())
        if variable and variable[1] is not None:
            return int(variable[1].size(1))
        bags = lengths.numel() if lengths is not None else max(offsets.numel() - 1, 0)
        return int(bags // max(len(part.context or [None]), 1))

    def batch_axis(self, part: Node) -> int | None:
        """The first axis of a tensor that has the batch's size. It is not the first in [steps, batch]."""
        shape = list(part.value.shape)
        return shape.index(self.samples) if self.samples in shape[: 1 if self.samples == 1 else 2] else None

    def has_flat_inputs(self) -> bool:
        """Whether a tensor has several rows and no batch axis, as ids have beside their offsets."""
        return any(
            self.size_of(part) > 1 for part in self.parts if not part.is_jagged and self.batch_axis(part) is None
        )

    def cut(self, rows: Sequence[int]) -> "Example":
        """The arguments for those samples. What does not have the batch's size stays whole."""
        chosen = torch.tensor(list(rows), dtype=torch.int64)
        cut: dict[int, Any] = {}
        for part in self.parts:
            slots = [leaf.value for leaf in part.leaves()]
            if part.is_jagged:
                slots = _cut_jagged(part, chosen) if self.size_of(part) == self.samples else slots
            elif (axis := self.batch_axis(part)) is not None:
                slots = [part.value.index_select(axis, chosen.to(part.value.device))]
            cut.update(zip(map(id, part.leaves()), slots, strict=True))
        return self._with_leaves(cut, len(rows))

    def without_ids(self) -> "Example":
        """The same samples, with every bag empty."""
        emptied: dict[int, Any] = {}
        for part in (part for part in self.parts if part.is_jagged):
            values, weights, lengths, offsets, *_ = part.leaves()
            emptied |= {id(leaf): leaf.value[:0] for leaf in (values, weights) if leaf.value is not None}
            emptied |= {id(leaf): leaf.value * 0 for leaf in (lengths, offsets) if leaf.value is not None}
        return self._with_leaves(emptied, self.samples)

    def with_ids(self, choices: Mapping[str, torch.Tensor]) -> "Example":
        """The same bags. Those keys' ids are, in turn, one from all over their choices, and one that is unlike any."""
        changed = Example(map_tensors(self.arguments, torch.clone), self.positional_count, self.samples)
        for part in (part for part in changed.parts if part.is_jagged):
            for key in choices.keys() & set(part.context or []):
                ids = part.value[key].values()
                ids.copy_(choices[key][torch.linspace(0, len(choices[key]) - 1, len(ids), dtype=torch.float64).long()])
                ids[1::2].bitwise_not_()
        return changed

    def _with_leaves(self, changed: Mapping[int, Any], samples: int) -> "Example":
        arguments = self.tree.rebuild(changed.get(id(leaf), leaf.value) for leaf in self.tree.leaves())
        return Example(arguments, self.positional_count, samples)


def _parts_of(node: Node) -> Iterator[Node]:
    """Each tensor and each jagged type."""
    if node.is_jagged or torch.is_tensor(node.value):
        yield node
    else:
        for child in node.children:
            yield from _parts_of(child)


def _cut_jagged(part: Node, rows: torch.Tensor) -> list[Any]:
    values, weights, lengths, offsets, *variable = (leaf.value for leaf in part.leaves())
    rows = rows.to(values.device)
    if variable and variable[1] is not None:
        return [values, weights, lengths, offsets, variable[0], variable[1][:, rows]]

    keys = len(part.context or [None])
    if variable and variable[0] is not None:
        if len(set(variable[0].sum(1).tolist())) > 1:
            return [values, weights, lengths, offsets, *variable]
        variable[0] = variable[0].new_full((keys, 1), len(rows))
    all_lengths = offsets.diff() if lengths is None else lengths.flatten()
    bags = torch.arange(all_lengths.numel(), device=rows.device).view(keys, -1)[:, rows].flatten()
    kept = all_lengths[bags]
    ends = kept.cumsum(0)
    shifts = all_lengths.cumsum(0)[bags] - ends
    taken = torch.arange(int(kept.sum()), device=rows.device) + shifts.repeat_interleave(kept)
    return [
        values[taken],
        None if weights is None else weights[taken],
        None if lengths is None else kept.view(*lengths.shape[:-1], kept.numel() // max(lengths.shape[:-1].numel(), 1)),
        None if offsets is None else torch.nn.functional.pad(ends, (1, 0)).to(offsets.dtype),
        *variable,
    ]
