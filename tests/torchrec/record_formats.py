"""Writes trees' specs and an EmbeddingCollection's metadata as lines of JSON, for formats_test.cc.

Run it through ./record. The specs are torch's own. TorchRec has no schema for that module, so jagrec_torch.describe
reads it off a real one. The other modules are in record_ir.py.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torchrec import DataType, EmbeddingCollection, EmbeddingConfig, JaggedTensor, KeyedJaggedTensor, KeyedTensor

from cases import Case, encode
from jagrec_torch import describe

# JSON escapes a quote and a backslash, and Python's escapes the rest too: the last as a surrogate pair.
ODD_NAME = 'é "商品" \\ 🙂'


def unpooled() -> EmbeddingCollection:
    first = EmbeddingConfig(10, 4, "t", feature_names=["b", "a"], weight_init_min=-0.25)
    return EmbeddingCollection([first, EmbeddingConfig(7, 4, ODD_NAME, DataType.FP16, ["a"])])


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
    cases = [{"name": "unpooled", **module_case(unpooled())}]
    cases += [{"name": name, **tree_case(tree)} for name, tree in trees().items()]
    return "".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(recording())
