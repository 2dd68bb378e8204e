"""TorchRec's modules to and from the metadata that jagrec reads and writes.

The schema is that of TorchRec's JsonSerializer, with two additions of jagrec's: an EmbeddingCollection, and a
feature-processed collection's "children". No wheel contains that class, so it is not used here.
"""

# mypy: disable-error-code="import-not-found"

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import _AttrProxy
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

Json = dict[str, Any]

# Each module's typename.
SPARSE_MODULES = {
    EmbeddingBagCollection: "torchrec.modules.embedding_modules.EmbeddingBagCollection",
    EmbeddingCollection: "jagrec.EmbeddingCollection",
    PositionWeightedModule: "torchrec.modules.feature_processor_.PositionWeightedModule",
    PositionWeightedModuleCollection: "torchrec.modules.feature_processor_.PositionWeightedModuleCollection",
    FeatureProcessedEmbeddingBagCollection: (
        "torchrec.modules.fp_embedding_modules.FeatureProcessedEmbeddingBagCollection"
    ),
    KTRegroupAsDict: "torchrec.modules.regroup.KTRegroupAsDict",
}

# What both kinds of table store as it is.
_TABLE_FIELDS = ("name", "num_embeddings", "embedding_dim", "feature_names", "weight_init_min", "weight_init_max")
_BAGS, _PROCESSORS = "_embedding_bag_collection", "_feature_processors"


def class_of(module: nn.Module) -> type:
    """Its own. If a model has any module twice, a trace gives it a proxy for each, whose class derives from that."""
    kind = type(module)
    while issubclass(kind, _AttrProxy):
        kind = kind.__bases__[-1]
    return kind


def unsaid_changes(module: nn.Module) -> list[str]:
    """What changes the result of a module or of its parts, and is not in their metadata."""
    changes = []
    for path, part in module.named_modules(prefix=type(module).__name__):
        if part._forward_hooks or part._forward_pre_hooks:
            changes.append(f"{path} has a forward hook, which a leaf would not run")
        for option in ("max_norm", "padding_idx"):
            if getattr(part, option, None) is not None:
                changes.append(f"{path} has a {option}, which jagrec's tables lack")
    return changes


def describe_tables(tables: Sequence[Any], formats: Sequence[str], *, is_weighted: bool | None) -> Json:
    """A collection whose rows are stored in those formats, such as "INT8". It pools unless `is_weighted` is None."""
    if is_weighted is None:
        fields = [
            _unpooled_table(table) | {"data_type": name.lower()} for table, name in zip(tables, formats, strict=True)
        ]
        return {"typename": SPARSE_MODULES[EmbeddingCollection], "metadata_dict": {"tables": fields}}
    fields = [_pooled_table(table) | {"data_type": name} for table, name in zip(tables, formats, strict=True)]
    return {
        "typename": SPARSE_MODULES[EmbeddingBagCollection],
        "metadata_dict": {"tables": fields, "is_weighted": is_weighted, "device": "cpu"},
        "stored_as": list(formats),
    }


def describe(module: nn.Module, kind: type | None = None) -> Json:
    """All that it takes to rebuild a module, but its weights. Raises ValueError for one that jagrec does not have.

    An instance of a subclass is described as its base class `kind`, if that is given.
    """
    kind = kind or class_of(module)
    if kind not in SPARSE_MODULES:
        raise ValueError(f"describe: jagrec has no {type(module).__qualname__}")
    metadata: Json = {"typename": SPARSE_MODULES[kind], "metadata_dict": _fields_of(module)}
    if isinstance(module, FeatureProcessedEmbeddingBagCollection):
        processors = [f"{_PROCESSORS}.{feature}" for feature in metadata["metadata_dict"]["features"]]
        paths = [_BAGS, *(processors or [_PROCESSORS])]
        metadata["children"] = {path: describe(module.get_submodule(path)) for path in paths}
    return metadata


def _fields_of(module: nn.Module) -> Json:
    match module:
        case EmbeddingBagCollection():
            tables = [_pooled_table(table) for table in module.embedding_bag_configs()]
            return {"tables": tables, "is_weighted": module.is_weighted(), "device": str(module.device)}
        case EmbeddingCollection():
            if module.need_indices():
                raise ValueError("describe: jagrec's EmbeddingCollection has no need_indices")
            return {"tables": [_unpooled_table(table) for table in module.embedding_configs()]}
        case PositionWeightedModule():
            return {"max_feature_length": len(module.position_weight)}
        case PositionWeightedModuleCollection():
            return {"max_feature_lengths": [list(pair) for pair in module.max_feature_lengths.items()]}
        case FeatureProcessedEmbeddingBagCollection():
            processors = module.get_submodule(_PROCESSORS)
            is_dict = isinstance(processors, nn.ModuleDict)
            return {"is_fp_collection": not is_dict, "features": list(processors) if is_dict else []}
        case _:  # KTRegroupAsDict
            emb_dtype = module._emb_dtype and module._emb_dtype.value
            return {"groups": module._groups, "keys": module._keys, "emb_dtype": emb_dtype}


def _pooled_table(table: Any) -> Json:
    """In TorchRec's order, by which jagrec knows that a table of any type but FP32 is stored as FP16."""
    return {
        "num_embeddings": table.num_embeddings,
        "embedding_dim": table.embedding_dim,
        "name": table.name,
        "data_type": table.data_type.value,
        "feature_names": table.feature_names,
        "weight_init_max": table.weight_init_max,
        "weight_init_min": table.weight_init_min,
        "need_pos": table.need_pos,
        "pooling": table.pooling.value,
    }


def _unpooled_table(table: Any) -> Json:
    """This schema is jagrec's, so it has the type that is stored."""
    data_type = "fp32" if table.data_type == DataType.FP32 else "fp16"
    fields = {field: getattr(table, field) for field in _TABLE_FIELDS}
    return fields | {"data_type": data_type, "pooling": "sum", "bad_ids": "throw_error"}


def rebuild(metadata: Json, device: str = "cpu") -> nn.Module:
    """The TorchRec module that `metadata` describes, newly initialised on `device`."""
    kinds = {typename: kind for kind, typename in SPARSE_MODULES.items()}
    if metadata["typename"] not in kinds:
        raise ValueError(f"rebuild: TorchRec has no {metadata['typename']}")
    kind, fields, place = kinds[metadata["typename"]], metadata["metadata_dict"], torch.device(device)
    if kind is EmbeddingBagCollection:
        tables = [
            EmbeddingBagConfig(**_config(table), need_pos=table["need_pos"], pooling=PoolingType(table["pooling"]))
            for table in fields["tables"]
        ]
        return kind(tables, fields["is_weighted"], place)
    if kind is EmbeddingCollection:
        return kind([EmbeddingConfig(**_config(table)) for table in fields["tables"]], place)
    if kind is PositionWeightedModule:
        return kind(fields["max_feature_length"], place)
    if kind is PositionWeightedModuleCollection:
        return kind(dict(fields["max_feature_lengths"]), place)
    if kind is FeatureProcessedEmbeddingBagCollection:
        children = {path: rebuild(child, device) for path, child in metadata["children"].items()}
        by_feature = {feature: children[f"{_PROCESSORS}.{feature}"] for feature in fields["features"]}
        return kind(children[_BAGS], children[_PROCESSORS] if fields["is_fp_collection"] else by_feature)
    return kind(fields["groups"], fields["keys"], fields["emb_dtype"] and DataType(fields["emb_dtype"]))


def _config(table: Json) -> Json:
    return {field: table[field] for field in _TABLE_FIELDS} | {"data_type": DataType(table["data_type"].upper())}
