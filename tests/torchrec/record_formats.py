"""Writes modules' metadata and trees' specs as lines of JSON, for formats_test.cc. Run it through ./record.

The specs are torch's own. The metadata is read off real modules by jagrec_torch.describe, in the schema of TorchRec's
JsonSerializer, since no published wheel contains that class.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

from cases import Case, encode
from jagrec_torch import describe

# JSON escapes a quote and a backslash, and Python's escapes the rest too: the last as a surrogate pair.
ODD_NAME = 'é "商品" \\ 🙂'


def modules() -> dict[str, nn.Module]:
    def bags(*tables: EmbeddingBagConfig, **options: object) -> EmbeddingBagCollection:
        return EmbeddingBagCollection(list(tables), **options)

    def table(name: str, **options: object) -> EmbeddingBagConfig:
        return EmbeddingBagConfig(10, 4, name, **options)

    def weighted_bags() -> EmbeddingBagCollection:
        return bags(table("t", feature_names=["b", "a"]), is_weighted=True)

    return {
        "bags": bags(table("t")),
        "bags with every setting": bags(
            EmbeddingBagConfig(7, 3, "u", DataType.FP16, ["b", "a"], weight_init_min=-0.25, weight_init_max=0.1),
            table(ODD_NAME, feature_names=["a", ODD_NAME], pooling=PoolingType.MEAN, weight_init_max=2.0),
        ),
        "weighted bags on meta": bags(table("t"), is_weighted=True, device=torch.device("meta")),
        "bags that need positions": bags(table("t", need_pos=True)),
        "bags of narrow types": bags(*(table(name, data_type=DataType(name)) for name in ("BF16", "INT8", "INT4"))),
        "bags of a type that jagrec lacks": bags(table("t", data_type=DataType.INT2)),
        "unpooled": EmbeddingCollection(
            [
                EmbeddingConfig(10, 4, "t", feature_names=["b", "a"], weight_init_min=-0.25),
                EmbeddingConfig(7, 4, ODD_NAME, DataType.FP16, ["a"]),
            ]
        ),
        "positions": PositionWeightedModule(6),
        "positions by key": PositionWeightedModuleCollection({"b": 3, ODD_NAME: 5}),
        "processed by a collection": FeatureProcessedEmbeddingBagCollection(
            weighted_bags(), PositionWeightedModuleCollection({"b": 3})
        ),
        "processed by a dict": FeatureProcessedEmbeddingBagCollection(
            weighted_bags(), {"b": PositionWeightedModule(3), "a": PositionWeightedModule(5)}
        ),
        "regroup": KTRegroupAsDict([["b", "a"], ["a", ODD_NAME]], ["y", ODD_NAME]),
        **{f"regroup to {name}": KTRegroupAsDict([["a"]], ["x"], DataType(name)) for name in ("FP32", "FP16", "BF16")},
    }


def trees() -> dict[str, object]:
    keys, ids, weights = ["b", ODD_NAME], torch.tensor([7, 8, 9]), torch.tensor([0.5, 1, 2])
    lengths, offsets = torch.tensor([2, 0, 0, 1]), torch.tensor([0, 2, 2, 2, 3])
    batch = KeyedJaggedTensor(keys, ids, offsets=offsets)
    keyed = KeyedTensor(keys, [2, 1], weights[None])
    filled = KeyedJaggedTensor(keys, ids, lengths=lengths)
    filled.offsets()
    variable = {"stride_per_key_per_rank": [[3], [1]], "inverse_indices": (keys, torch.tensor([[2, 0], [0, 0]]))}
    return {
        "jagged": JaggedTensor(ids, offsets=offsets),
        "jagged from lengths": JaggedTensor(ids, lengths=lengths),
        "weighted jagged": JaggedTensor(ids, weights, offsets=offsets),
        "batch": batch,
        "batch from lengths": KeyedJaggedTensor(keys, ids, lengths=lengths),
        "batch with offsets filled": filled,
        "weighted batch": KeyedJaggedTensor(keys, ids, weights, offsets=offsets),
        "variable batch": KeyedJaggedTensor(keys, ids, offsets=offsets, **variable),
        "variable batch from lengths": KeyedJaggedTensor(keys, ids, lengths=lengths, **variable),
        "keyed": keyed,
        "nest": ({"z": batch, ODD_NAME: batch}, [keyed, keyed], weights, None, []),
    }


def module_case(module: nn.Module) -> Case:
    state_dict = [[path, dtype_of(tensor), list(tensor.shape)] for path, tensor in module.state_dict().items()]
    return {"metadata": describe(module), "state_dict": state_dict}


def tree_case(tree: object) -> Case:
    slots, treespec = pytree.tree_flatten(tree)
    return {
        "treespec": pytree.treespec_dumps(treespec),
        "present": [slot is not None for slot in slots],
        "leaves": [{"dtype": dtype_of(slot), **encode(slot)} for slot in slots if slot is not None],
    }


def dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def recording() -> str:
    cases = [{"name": name, **module_case(module)} for name, module in modules().items()]
    cases += [{"name": name, **tree_case(tree)} for name, tree in trees().items()]
    return "".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(recording())
