"""TorchRec's sparse modules, under a trace. Each call is one node, which becomes a leaf module of jagrec's.

Their `forward` is replaced on the class, so the model keeps its own modules, with their attributes and hooks. One that
has been changed in a way that its metadata cannot say is left to TorchRec's `forward`, and is traced op by op.
"""

# mypy: disable-error-code="import-not-found"

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_configs import data_type_to_dtype
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

from .opaque import FromData, Result, call_module
from .patching import Patches
from .sparse_types import group_results, lengths_dtype, lengths_from, offset_count
from jagrec_torch.metadata import Json, class_of, describe, describe_tables, unsaid_changes

_FORMATS = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}


def replace_forwards(patches: Patches) -> None:
    patches.replace(EmbeddingBagCollection, "forward", _pooled)
    patches.replace(EmbeddingCollection, "forward", _unpooled)
    patches.replace(FeatureProcessedEmbeddingBagCollection, "forward", _position_weighted)
    patches.replace(PositionWeightedModuleCollection, "forward", _weigh_positions)
    patches.replace(FusedEmbeddingBagCollection, "forward", _fused_pooled)
    patches.replace(KTRegroupAsDict, "forward", _regroup)


def tables_by_kernel(module: Any) -> list[Any]:
    """Those of a fused or quantized collection, in the order of its results."""
    return [table for tables in module._key_to_tables.values() for table in tables]


def _names_of(tables: Sequence[Any]) -> list[str]:
    return [name for names in get_embedding_names_by_table(tables) for name in names]


def _widths_of(tables: Sequence[Any]) -> list[int]:
    return [table.embedding_dim for table in tables for _ in table.feature_names]


def look_up_pooled(
    metadata: Json, tables: Sequence[Any], weights: Sequence[torch.Tensor], features: KeyedJaggedTensor
) -> KeyedTensor:
    inverse = features.inverse_indices_or_none()
    samples = features.stride() if inverse is None else inverse[1].size(1)
    (values,) = call_module(metadata, features, weights, [(torch.float32, [samples, sum(_widths_of(tables))])])
    return KeyedTensor(_names_of(tables), _widths_of(tables), values)


def look_up_rows(
    tables: Sequence[Any],
    formats: Sequence[str],
    weights: Sequence[torch.Tensor],
    features: KeyedJaggedTensor,
    need_indices: bool,
) -> dict[str, JaggedTensor]:
    keys = [key for table in tables for key in table.feature_names]
    results: list[Result] = []
    for key, width in zip(keys, _widths_of(tables), strict=True):
        ids, offsets = FromData(2 * keys.index(key)), offset_count(features, 2 * keys.index(key) + 1)
        results += [(torch.float32, [ids, width]), (torch.int64, [offsets])]
    outputs = call_module(describe_tables(tables, formats, is_weighted=None), features, weights, results)
    return {
        name: JaggedTensor(
            values=rows,
            weights=features[key].values() if need_indices else None,
            lengths=lengths_from(offsets, lengths_dtype(features)),
            offsets=offsets,
        )
        for name, key, rows, offsets in zip(_names_of(tables), keys, outputs[::2], outputs[1::2], strict=True)
    }


def _formats_of(weights: Sequence[torch.Tensor]) -> list[str]:
    return [_FORMATS[weight.dtype] for weight in weights]


def _plain_weights(modules: nn.ModuleDict, tables: Sequence[Any]) -> list[torch.Tensor] | None:
    """Nothing unless each is the torch.nn table that TorchRec made."""
    for table in tables:
        module = modules[table.name]
        if class_of(module) not in (nn.Embedding, nn.EmbeddingBag) or unsaid_changes(module):
            return None
        if module.weight.dtype not in _FORMATS or module.weight.shape != (table.num_embeddings, table.embedding_dim):
            return None
    return [modules[table.name].weight for table in tables] or None


def _describe_bags(module: EmbeddingBagCollection, weights: Sequence[torch.Tensor]) -> Json:
    return describe_tables(module.embedding_bag_configs(), _formats_of(weights), is_weighted=module.is_weighted())


def _pooled(module: EmbeddingBagCollection, features: KeyedJaggedTensor) -> Any:
    tables = module.embedding_bag_configs()
    weights = _plain_weights(module.embedding_bags, tables)
    if weights is None:
        return NotImplemented
    return look_up_pooled(_describe_bags(module, weights), tables, weights, features)


def _unpooled(module: EmbeddingCollection, features: KeyedJaggedTensor) -> Any:
    tables = module.embedding_configs()
    weights = _plain_weights(module.embeddings, tables)
    if weights is None:
        return NotImplemented
    return look_up_rows(tables, _formats_of(weights), weights, features, module.need_indices())


def _fused_pooled(module: FusedEmbeddingBagCollection, features: KeyedJaggedTensor) -> KeyedTensor:
    tables = tables_by_kernel(module)
    weights = [module.embedding_bags[table.name].weight for table in tables]
    metadata = describe_tables(tables, _formats_of(weights), is_weighted=module.is_weighted())
    # TorchRec names the columns in the order of its configs, even where its kernels have given another.
    named = module.embedding_bag_configs()
    return KeyedTensor(
        _names_of(named), _widths_of(named), look_up_pooled(metadata, tables, weights, features).values()
    )


def _position_weights(processors: nn.Module) -> list[torch.Tensor] | None:
    """Nothing unless they are TorchRec's position weighting, and no more."""
    modules = list(processors.values()) if isinstance(processors, nn.ModuleDict) else [processors]
    if any(getattr(module, "_pre_processed", False) for module in modules):
        return None
    if class_of(processors) is PositionWeightedModuleCollection:
        weights = [processors.position_weights[feature] for feature in processors.max_feature_lengths]
    elif all(class_of(module) is PositionWeightedModule for module in modules):
        weights = [module.position_weight for module in modules]
    else:
        return None
    return weights if all(weight.dtype == torch.float32 for weight in weights) else None


def _position_weighted(module: FeatureProcessedEmbeddingBagCollection, features: KeyedJaggedTensor) -> Any:
    bags, processors = map(module.get_submodule, ("_embedding_bag_collection", "_feature_processors"))
    positions = _position_weights(processors)
    if (
        class_of(bags) is not EmbeddingBagCollection
        or positions is None
        or any(map(unsaid_changes, (bags, processors)))
    ):
        return NotImplemented
    weights = _plain_weights(bags.embedding_bags, bags.embedding_bag_configs())
    if weights is None:
        return NotImplemented
    metadata = describe(module, FeatureProcessedEmbeddingBagCollection)
    metadata["children"]["_embedding_bag_collection"] = _describe_bags(bags, weights)
    return look_up_pooled(metadata, bags.embedding_bag_configs(), [*weights, *positions], features)


def _weigh_positions(module: PositionWeightedModuleCollection, features: KeyedJaggedTensor) -> Any:
    positions = _position_weights(module)
    if positions is None:
        return NotImplemented
    # The module passes on every slot but the weights, which follow the values.
    count = features.values().size(0)
    results: list[Result] = [(features.values().dtype, [count]), (torch.float32, [count])]
    _, weights = call_module(describe(module), features, positions, results)
    return KeyedJaggedTensor(
        keys=features.keys(),
        values=features.values(),
        weights=weights,
        lengths=features.lengths_or_none(),
        offsets=features.offsets_or_none(),
        stride_per_key_per_rank=features._stride_per_key_per_rank,
    )


def _regroup(module: KTRegroupAsDict, keyed_tensors: Sequence[KeyedTensor]) -> dict[str, torch.Tensor]:
    metadata = describe(module, KTRegroupAsDict)
    fields = metadata["metadata_dict"]
    dtype = data_type_to_dtype(module._emb_dtype) if module._emb_dtype else keyed_tensors[0].values().dtype
    keys = [key for each in keyed_tensors for key in each.keys()]
    if len(set(keys)) < len(keys) or any(each.key_dim() != 1 or each.values().dtype != dtype for each in keyed_tensors):
        groups = [group.to(dtype) for group in KeyedTensor.regroup(list(keyed_tensors), fields["groups"])]
    else:
        floats = [KeyedTensor(each.keys(), each.length_per_key(), each.values().float()) for each in keyed_tensors]
        outputs = call_module(metadata, floats, [], group_results(floats, fields["groups"], dtype))
        groups = [group.to(dtype) for group in outputs]
    return dict(zip(fields["keys"], groups, strict=True))
