"""The collections of torchrec.quant, under a trace.

FBGEMM holds their rows, with the scale and bias first and padding last. While the model is traced, each table's buffer
is a stand-in of no size, in the shape of jagrec's rows. The rows are converted as the file is written.
"""

# mypy: disable-error-code="import-not-found"

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.quant.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

from .._error import Error
from .patching import Patches
from .sparse_modules import look_up_pooled, look_up_rows, tables_by_kernel
from .weights import Sources, pieces_of
from jagrec_torch.metadata import describe_tables

_SCALE_AND_BIAS = 4  # Bytes, as two halves.
_BITS = {"FP32": 32, "FP16": 16, "INT8": 8, "INT4": 4}


def replace_collections(patches: Patches, model: nn.Module, sources: Sources) -> None:
    patches.replace(EmbeddingBagCollection, "forward", _pooled)
    patches.replace(EmbeddingCollection, "forward", _unpooled)
    for path, module in model.named_modules():
        if not isinstance(module, EmbeddingBagCollection | EmbeddingCollection):
            continue
        if module.output_dtype() not in (torch.float32, torch.float16, torch.bfloat16):
            raise Error(f"export: {path}: expected a collection that gives floats, got {module.output_dtype()}")
        if "tbes" in module._modules:
            patches.set_entry(module._modules, "tbes", None)
        stored = [rows for kernel in module._emb_modules for rows, _ in kernel.split_embedding_weights(False)]
        for table, rows in zip(tables_by_kernel(module), stored, strict=True):
            stand_in, read = _convert(table, rows, path)
            patches.set_entry(vars(_holders_of(module)[table.name]), "_buffers", {"weight": stand_in})
            sources[stand_in.data_ptr()] = read


def _holders_of(module: Any) -> Any:
    return module.embedding_bags if isinstance(module, EmbeddingBagCollection) else module.embeddings


def _convert(table: Any, rows: torch.Tensor, path: str) -> tuple[torch.Tensor, Any]:
    name = table.data_type.value
    if name not in _BITS or rows.size(0) != table.num_embeddings:
        raise Error(f'export: {path}, table "{table.name}": expected whole rows of {", ".join(_BITS)}, got {name}')
    size = (table.embedding_dim * _BITS[name] + 7) // 8
    if name.startswith("FP"):
        stand_in = torch.empty(1, dtype=torch.float32 if name == "FP32" else torch.float16)
        return stand_in.expand(len(rows), table.embedding_dim), functools.partial(pieces_of, rows[:, :size])

    def read() -> Iterator[torch.Tensor]:
        return (piece.roll(-_SCALE_AND_BIAS, 1) for piece in pieces_of(rows[:, : size + _SCALE_AND_BIAS]))

    return torch.empty(1, dtype=torch.uint8).expand(len(rows), size + _SCALE_AND_BIAS), read


def _stored(module: Any) -> tuple[list[Any], list[str], list[torch.Tensor]]:
    """Each table, its format and its stand-in."""
    tables = tables_by_kernel(module)
    return tables, [each.data_type.value for each in tables], [_holders_of(module)[each.name].weight for each in tables]


def _pooled(module: EmbeddingBagCollection, features: KeyedJaggedTensor) -> KeyedTensor:
    tables, formats, weights = _stored(module)
    pooled = look_up_pooled(
        describe_tables(tables, formats, is_weighted=module.is_weighted()), tables, weights, features
    )
    return KeyedTensor(pooled.keys(), pooled.length_per_key(), pooled.values().to(module.output_dtype()))


def _unpooled(module: EmbeddingCollection, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
    return {
        name: JaggedTensor(
            rows.values().to(module.output_dtype()), rows.weights_or_none(), rows.lengths(), rows.offsets()
        )
        for name, rows in look_up_rows(*_stored(module), features, module.need_indices()).items()
    }
