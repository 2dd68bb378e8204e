"""The methods of TorchRec's jagged and keyed types, under a trace.

TorchRec's own read each key's size back into Python. Here each is one of jagrec's ops on a whole batch, which is
quicker to trace and to run, and which jagrec's passes understand.
"""

# mypy: disable-error-code="import-not-found"

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torchrec.sparse.jagged_tensor import ComputeKJTToJTDict, JaggedTensor, KeyedJaggedTensor, KeyedTensor

from .opaque import FromData, Result, call_op
from .patching import Patches
from .trees import tree_of
from .views import Views


def replace_methods(patches: Patches, views: Views) -> None:
    patches.replace(KeyedJaggedTensor, "__getitem__", partial(_feature, views))
    patches.replace(KeyedJaggedTensor, "to_dict", _to_dict)
    patches.replace(KeyedJaggedTensor, "permute", _permute)
    patches.replace(KeyedJaggedTensor, "split", partial(_split, views))
    patches.replace(KeyedJaggedTensor, "concat", _concat)
    patches.replace(KeyedJaggedTensor, "from_jt_dict", _from_jt_dict)
    patches.replace(KeyedJaggedTensor, "sync", lambda batch: batch)
    patches.replace(ComputeKJTToJTDict, "forward", lambda _, keyed_jagged_tensor: _to_dict(keyed_jagged_tensor))
    patches.replace(KeyedTensor, "regroup", _regroup)
    patches.replace(JaggedTensor, "to_dense", lambda jagged: Bags(jagged))
    patches.replace(JaggedTensor, "to_dense_weights", lambda jagged: Bags(_weights_of(jagged)))


class Bags:
    """In place of the list that `to_dense` gives, whose length is the batch size. Only `pad_sequence` takes it."""

    def __init__(self, jagged: JaggedTensor) -> None:
        self.jagged = jagged

    def __iter__(self) -> Any:
        raise TypeError("to_dense() gives a tensor for each sample, which fixes the batch size; use to_padded_dense()")

    def __getitem__(self, _index: Any) -> Any:
        return iter(self)


def pad_sequence(sequences: Any, batch_first: bool = False, padding_value: float = 0.0, **options: Any) -> Any:
    if not isinstance(sequences, Bags) or options.get("padding_side", "right") != "right":
        return NotImplemented
    padded = sequences.jagged.to_padded_dense(padding_value=padding_value)
    return padded if batch_first else padded.transpose(0, 1)


def _weights_of(jagged: JaggedTensor) -> JaggedTensor:
    return JaggedTensor(jagged.weights(), lengths=jagged.lengths_or_none(), offsets=jagged.offsets_or_none())


def lengths_from(offsets: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return call_op("offsets_to_lengths", None, [offsets], [(dtype, [offsets.size(0) - 1])])[0]


def lengths_dtype(batch: Any) -> Any:
    lengths = batch.lengths_or_none()
    return (batch.offsets() if lengths is None else lengths).dtype


def bag_count(batch: Any) -> Any:
    lengths = batch.lengths_or_none()
    return batch.offsets().size(0) - 1 if lengths is None else lengths.numel()


def offset_count(batch: KeyedJaggedTensor, number: int) -> Any:
    """Of one key. In a variable batch that is the unknown size with this number."""
    return FromData(number) if batch.variable_stride_per_key() else batch.stride() + 1


def operands_of(batch: Any) -> list[Any]:
    """The five of a keyed batch: values, weights, offsets, strides and inverse indices."""
    values, weights, _, _, *variable = (leaf.value for leaf in tree_of(batch).leaves())
    wide = [None if each is None else each.long() for each in (batch.offsets(), *(variable or (None, None)))]
    return [values, None if weights is None else weights.float(), *wide]


def _take_keys(batches: Sequence[Any], indices: Sequence[int], keys: Sequence[str]) -> KeyedJaggedTensor:
    """Of the keys of all the batches, one after another."""
    first = batches[0]
    values, weights, _, strides, inverse = operands_of(first)
    counts = [len(batch.keys()) if isinstance(batch, KeyedJaggedTensor) else 1 for batch in batches]
    stride = bag_count(first) if isinstance(first, JaggedTensor) else None if strides is not None else first.stride()
    slots: list[Result | None] = [
        (values.dtype, [FromData(), *values.shape[1:]]),
        None if weights is None else (weights.dtype, [FromData(), *weights.shape[1:]]),
        (torch.int64, [FromData(1) if stride is None else len(indices) * stride + 1]),
        *(None if each is None else (torch.int64, [len(indices), each.size(1)]) for each in (strides, inverse)),
    ]
    operands = [operand for batch in batches for operand in operands_of(batch)]
    attributes = {"key_counts": counts, "indices": list(indices)}
    outputs = iter(call_op("permute", attributes, operands, list(filter(None, slots))))
    values, weights, offsets, strides, inverse = (next(outputs) if slot else None for slot in slots)
    return KeyedJaggedTensor(
        keys=list(keys),
        values=values,
        weights=weights,
        lengths=lengths_from(offsets, lengths_dtype(first)),
        offsets=offsets,
        stride=stride,
        stride_per_key_per_rank=strides,
        inverse_indices=None if inverse is None else (list(keys), inverse),
    )


def _view(views: Views, batch: KeyedJaggedTensor, keys: range) -> KeyedJaggedTensor:
    """Some keys that lie side by side, which share their memory with the batch."""
    if len(keys) == len(batch.keys()):
        return batch
    part = _permute(batch, keys)

    def first_bag() -> torch.Tensor:
        _, _, offsets, strides, _ = operands_of(batch)
        return offsets.new_ones(1) * (keys.start * batch.stride() if strides is None else strides[: keys.start].sum())

    def first_value() -> torch.Tensor:
        return batch.offsets().index_select(0, first_bag())

    views.add(batch.values(), part.values(), keys, first_value)
    if batch.weights_or_none() is not None:
        views.add(batch.weights(), part.weights(), keys, first_value)
    if batch.lengths_or_none() is not None and batch.lengths().dim() == 1:
        views.add(batch.lengths(), part.lengths(), keys, first_bag)
    return part


def _feature(views: Views, batch: KeyedJaggedTensor, key: str) -> JaggedTensor:
    # Kept with the batch, so that PyTorch knows two reads of one key to have one size.
    features = vars(batch).setdefault("jagrec_features", {})
    if key not in features:
        if key not in batch.keys():
            raise KeyError(key)
        index = batch.keys().index(key)
        one = _view(views, batch, range(index, index + 1))
        features[key] = JaggedTensor(one.values(), one.weights_or_none(), one.lengths(), one.offsets())
    return features[key]


def _to_dict(batch: KeyedJaggedTensor, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
    return {key: batch[key] for key in batch.keys()}


def _permute(batch: KeyedJaggedTensor, indices: Sequence[int], *_args: Any, **_options: Any) -> KeyedJaggedTensor:
    return _take_keys([batch], indices, [batch.keys()[index] for index in indices])


def _split(views: Views, batch: KeyedJaggedTensor, segments: Sequence[int]) -> list[KeyedJaggedTensor]:
    starts = [sum(segments[:number]) for number in range(len(segments))]
    return [_view(views, batch, range(start, start + count)) for start, count in zip(starts, segments, strict=True)]


def _concat(kjt_list: Sequence[KeyedJaggedTensor]) -> KeyedJaggedTensor:
    keys = [key for batch in kjt_list for key in batch.keys()]
    return _take_keys(kjt_list, range(len(keys)), keys)


def _from_jt_dict(jt_dict: Mapping[str, JaggedTensor], force_variable_stride: bool = False) -> Any:
    if force_variable_stride:
        return NotImplemented
    return _take_keys(list(jt_dict.values()), range(len(jt_dict)), list(jt_dict))


def group_results(keyed: Sequence[KeyedTensor], groups: Sequence[Sequence[str]], dtype: torch.dtype) -> list[Result]:
    widths = {key: width for each in keyed for key, width in zip(each.keys(), each.length_per_key(), strict=True)}
    return [(dtype, [keyed[0].values().size(0), sum(widths[key] for key in group)]) for group in groups]


def _regroup(keyed_tensors: Sequence[KeyedTensor], groups: Sequence[Sequence[str]]) -> list[torch.Tensor]:
    keys = [key for each in keyed_tensors for key in each.keys()]
    if len(set(keys)) < len(keys) or keyed_tensors[0].key_dim() != 1:
        columns = {key: each[key] for each in keyed_tensors for key in each.keys()}
        return [torch.cat([columns[key] for key in group], keyed_tensors[0].key_dim()) for group in groups]
    attributes = {
        "inputs": [{"keys": each.keys(), "widths": each.length_per_key(), "key_dim": 1} for each in keyed_tensors],
        "groups": [{"name": "", "keys": list(group)} for group in groups],
    }
    operands = [each.values() for each in keyed_tensors]
    return call_op("regroup", attributes, operands, group_results(keyed_tensors, groups, operands[0].dtype))
