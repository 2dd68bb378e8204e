"""TorchRec's modules and batches, with the weights and ids of ours."""

# mypy: disable-error-code="import-not-found"

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.quant import EmbeddingBagCollection as QuantizedEmbeddingBagCollection

CPU = torch.device("cpu")
EVERY_TABLE = slice(None)


def keys_of(tables: Any) -> list[str]:
    return [name for name, _, _ in tables.shapes()]


def two_groups(keys: Sequence[str]) -> list[list[str]]:
    shuffled = random.Random(0).sample(keys, len(keys))
    return [group for group in (shuffled[::2], shuffled[1::2]) if group]


def regroupers(groups: list[list[str]]) -> list[Callable[[list[KeyedTensor]], Any]]:
    """TorchRec's two ways, either of which may be many times the faster. Groups are named by number."""
    names = [str(i) for i in range(len(groups))]
    return [KTRegroupAsDict(groups, names), lambda tensors: KeyedTensor.regroup_as_dict(tensors, groups, names)]


def _configs(tables: Any, table_format: str) -> list[EmbeddingBagConfig]:
    return [
        EmbeddingBagConfig(rows, width, name, DataType[table_format.upper()], feature_names=[name])
        for name, rows, width in tables.shapes()
    ]


def plain(tables: Any) -> torch.nn.Module:
    """The module that calls torch's `embedding_bag` for each table."""
    module = EmbeddingBagCollection(_configs(tables, "fp32"), device=torch.device("meta"))
    for name in keys_of(tables):
        module.embedding_bags[name].weight = torch.nn.Parameter(torch.from_numpy(tables.weight(name)))
    return module


def quantized(tables: Any, table_format: str) -> torch.nn.Module:
    """The module for inference, over FBGEMM's table-batched kernels. It takes floats too."""
    weights = {}
    for name in keys_of(tables):
        rows = torch.from_numpy(tables.weight(name)).view(torch.uint8)
        weights[name] = (rows[:, :-4], rows[:, -4:]) if table_format.startswith("int") else (rows, None)
    return QuantizedEmbeddingBagCollection(
        _configs(tables, table_format), False, CPU, table_name_to_quantized_weights=weights, cache_features_order=True
    )


def fused(
    tables: Any, optimizer: type = torch.optim.SGD, learning_rate: float = 0, which: slice = EVERY_TABLE
) -> torch.nn.Module:
    """The module for training, whose backward pass updates the rows."""
    module = FusedEmbeddingBagCollection(_configs(tables, "fp32")[which], optimizer, {"lr": learning_rate}, device=CPU)
    for name in keys_of(tables)[which]:
        module.embedding_bags[name].weight.data.copy_(torch.from_numpy(tables.weight(name)))
    return module


def without_gradients(module: torch.nn.Module) -> Any:
    """The fused module has no kernel for inference mode, and so steps out of it."""
    return torch.inference_mode(False)(torch.no_grad()(module))


def batch_maker(keys: list[str], batches: Sequence[Any]) -> Callable[[int], KeyedJaggedTensor]:
    """Makes a turn's batch from its buffers. They are int32, which the table-batched modules would convert them to."""
    buffers = [(torch.from_numpy(ids.values()).int(), torch.from_numpy(ids.lengths()).int()) for ids in batches]

    def make(turn: int) -> KeyedJaggedTensor:
        values, lengths = buffers[turn % len(buffers)]
        return KeyedJaggedTensor(keys, values, lengths=lengths)

    return make
