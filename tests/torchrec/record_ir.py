"""Records TorchRec's JsonSerializer and its deserializer as lines of JSON, for ir_test.cc. Run it through ./record.

No wheel contains torchrec.ir, so it comes from a checkout of TorchRec's source, beside the installed package.
"""

import contextlib
import copy
import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy
import torch
import torchrec
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedTensor, PoolingType
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

from cases import Case, Draw, encode
from record_formats import ODD_NAME, dtype_of

Texts = dict[str, str]  # Each module's ir_metadata, by path.

KEYS = ["a", "unused", ODD_NAME, "b"]


def table(name: str = "t", features: tuple[str, ...] = ("a",), **options: object) -> EmbeddingBagConfig:
    return EmbeddingBagConfig(10, 4, name, feature_names=list(features), **options)


def bags(*tables: EmbeddingBagConfig, **options: object) -> EmbeddingBagCollection:
    return EmbeddingBagCollection(list(tables), **options)


def processed(processors: object, features: tuple[str, ...] = ("b", "a")) -> nn.Module:
    weighted = bags(table(features=features, need_pos=True), is_weighted=True)
    return FeatureProcessedEmbeddingBagCollection(weighted, processors)


def modules() -> dict[str, nn.Module]:
    """Those that jagrec has."""
    mixed = (table(name, data_type=DataType(name)) for name in ("INT4", "FP32", "BF16"))
    return {
        "bags": bags(table()),
        "bags without feature names": bags(table("a", ())),
        "weighted bags": bags(table(features=("b", "a")), is_weighted=True),
        "bags with a mean": bags(table(pooling=PoolingType.MEAN), EmbeddingBagConfig(7, 3, "b")),
        "bags that share a feature": bags(table(features=("a", "b")), table("u")),
        "bags with a feature twice": bags(table(features=("a", "b", "a"))),
        "bags that need positions": bags(table(need_pos=True), table("u", ("b",)), is_weighted=True),
        "bags with float bounds": bags(table(weight_init_min=-0.25, weight_init_max=0.1)),
        "bags with integer bounds": bags(table(weight_init_min=-1, weight_init_max=1)),
        "bags with a long bound": bags(table(weight_init_max=0.1**0.5)),
        "bags with odd names": bags(table(ODD_NAME, ("a", ODD_NAME))),
        "bags on meta": bags(table(), device=torch.device("meta")),
        "bags without tables": bags(),
        "pruned bags": bags(table(num_embeddings_post_pruning=5)),
        **{f"bags of {name}": bags(table(data_type=DataType(name))) for name in ("FP16", "BF16", "INT8", "INT4")},
        "bags of mixed types": bags(*mixed),
        "positions": PositionWeightedModule(6),
        "positions by key": PositionWeightedModuleCollection({"b": 4, ODD_NAME: 5}),
        "positions by no key": PositionWeightedModuleCollection({}),
        "processed by a collection": processed(PositionWeightedModuleCollection({"b": 4})),
        "processed by a dict": processed({"b": PositionWeightedModule(4), "a": PositionWeightedModule(5)}),
        "regroup": KTRegroupAsDict([["b", "a"], ["a", ODD_NAME]], ["y", ODD_NAME]),
        **{f"regroup to {name}": KTRegroupAsDict([["a"]], ["x"], DataType(name)) for name in ("FP32", "FP16", "BF16")},
    }


def modules_that_jagrec_lacks() -> dict[str, nn.Module]:
    others = ("INT64", "INT32", "UINT8", "INT2", "NFP8")
    return {
        "bags without rows": bags(EmbeddingBagConfig(0, 4, "t", weight_init_min=0.0, weight_init_max=0.0)),
        **{f"bags of {name}": bags(table(data_type=DataType(name))) for name in others},
        **{f"regroup to {name}": KTRegroupAsDict([["a"]], ["x"], DataType(name)) for name in (*others, "INT8", "INT4")},
    }


def serialize(module: nn.Module) -> Texts:
    from torchrec.ir.serializer import JsonSerializer
    from torchrec.ir.utils import encapsulate_ir_modules

    module, paths = encapsulate_ir_modules(copy.deepcopy(module), JsonSerializer)
    return {path: module.get_submodule(path).ir_metadata.numpy().tobytes().decode() for path in paths}


def deserialize(texts: Texts) -> nn.Module:
    """From modules that hold nothing but their metadata, as those of an unflattened program do."""
    from torchrec.ir.serializer import JsonSerializer
    from torchrec.ir.utils import decapsulate_ir_modules

    root = nn.Module()
    for path, text in texts.items():
        owner = root
        for name in path.split(".") if path else []:
            owner = owner._modules.setdefault(name, nn.Module())
        owner.register_buffer("ir_metadata", torch.tensor(list(text.encode()), dtype=torch.uint8))
    return decapsulate_ir_modules(root, JsonSerializer, torch.device("cpu"))


def as_jagrec_writes(text: str) -> str:
    """ir_test.cc holds jagrec to these bytes, so that what the deserializer is given here is jagrec's own text."""
    metadata = json.loads(text)
    tables = metadata["metadata_dict"].get("tables", [])
    for each in tables:
        for bound in ("weight_init_min", "weight_init_max"):
            each[bound] = None if each[bound] is None else float(str(numpy.float32(each[bound])))
    if any(each["data_type"] not in ("FP32", "FP16") for each in tables):
        metadata["stored_as"] = ["FP32" if each["data_type"] == "FP32" else "FP16" for each in tables]
    return compact(metadata)


def compact(metadata: Case) -> str:
    return json.dumps(metadata, sort_keys=True, separators=(",", ":"), ensure_ascii=False)


def argument_for(module: nn.Module, draw: Draw) -> object:
    if isinstance(module, KTRegroupAsDict):
        return [KeyedTensor(KEYS, [2, 1, 1, 3], draw.floats(3, 7))]
    batch = draw.batch(KEYS, 4, weighted=True)
    return batch["a"] if isinstance(module, PositionWeightedModule) else batch


def run(module: nn.Module, argument: object) -> Case | None:
    """The keys and the floats of the result. None for a collection without tables, which TorchRec cannot run."""
    if isinstance(module, EmbeddingBagCollection) and not module.embedding_bags:
        return None
    match result := module(argument):
        case KeyedTensor():
            keys, values = result.keys(), result.values()
        case dict():
            keys, values = list(result), torch.cat([matrix.flatten() for matrix in result.values()])
        case _:
            keys, values = [], result.weights()
    return {"keys": keys, "values": encode(values)["data"]}


def module_case(name: str, module: nn.Module) -> Case:
    draw, texts = Draw(name, 0), serialize(module)
    # Up to four of these add up exactly in FP16, as TorchRec pools such a table. BF16 would round most of them.
    state = {
        path: ((draw.floats(*tensor.shape) * 512).round() / 512).to(tensor.dtype)
        for path, tensor in module.state_dict().items()
    }
    argument = argument_for(module, draw)
    module.to_empty(device="cpu").load_state_dict(state)
    result = run(module, argument)

    written = {path: as_jagrec_writes(text) for path, text in texts.items()}
    read_back = deserialize(written)
    read_back.load_state_dict(state)
    assert run(read_back, argument) == result, name
    return {
        "ir_metadata": texts,
        "read_back": written,
        "state_dict": {path: {"dtype": dtype_of(tensor), **encode(tensor)} for path, tensor in state.items()},
        "argument": argument,
        "result": result,
    }


def added_fields() -> Case:
    """Texts with each field that only jagrec has, of which the deserializer takes no notice."""
    module = processed(PositionWeightedModuleCollection({"b": 4}))
    module._embedding_bag_collection.embedding_bag_configs()[0].data_type = DataType.INT8
    texts = serialize(module)
    parts = {path: json.loads(text) for path, text in texts.items()}
    parts["_embedding_bag_collection"]["stored_as"] = ["INT8_FP32_SCALE"]
    parts["_embedding_bag_collection"]["metadata_dict"]["bad_ids"] = ["skip"]
    parts[""]["children"] = {path: part for path, part in parts.items() if path}
    written = {path: compact(part) for path, part in parts.items()}
    assert serialize(deserialize(written)) == texts
    return {"read_back": written}


def is_read(texts: Texts) -> bool:
    with contextlib.suppress(KeyError, TypeError, AttributeError, AssertionError, RuntimeError):
        deserialize(texts)
        return True
    return False


def names_case(make: Callable[[str], nn.Module], holder: nn.Module) -> Case:
    """Which names the deserializer fails on. It takes a few of the holder's attributes, and overwrites them."""
    texts = serialize(make("NAME"))
    names = [*dir(nn.ParameterDict()), "", "user.id", "item", "_user", "__own__", "0", "items keys", "weight", "Type"]
    refused = [
        name
        for name in names
        if not is_read({path.replace("NAME", name): text.replace("NAME", name) for path, text in texts.items()})
    ]
    harmless = [name for name in names if name not in refused and not hasattr(holder, name)]
    return {"refused": refused, "harmless": harmless}


def bounds_case() -> Case:
    """Whether the deserializer can draw a BF16 table's rows from each range."""
    metadata, ranges = json.loads(serialize(bags(table(data_type=DataType.BF16)))[""]), []
    for low, high in ((0, 65504), (-32752, 32752), (-40000, 40000), (65000, 66000), (-1e6, -9.9e5)):
        metadata["metadata_dict"]["tables"][0] |= {"weight_init_min": low, "weight_init_max": high}
        ranges.append([low, high, is_read({"": json.dumps(metadata)})])
    return {"ranges": ranges}


def recording() -> str:
    cases = {name: module_case(name, module) for name, module in modules().items()}
    cases |= {name: {"ir_metadata": serialize(module)} for name, module in modules_that_jagrec_lacks().items()}
    cases |= {
        "added fields": added_fields(),
        "names of tables": names_case(lambda name: bags(table(name)), nn.ModuleDict()),
        "names in a dict": names_case(
            lambda name: processed({name: PositionWeightedModule(2)}, (name,)), nn.ModuleDict()
        ),
        "names in a collection": names_case(
            lambda name: PositionWeightedModuleCollection({name: 2}), nn.ParameterDict()
        ),
        "bounds": bounds_case(),
    }
    lines = (json.dumps({"name": name, **case}, separators=(",", ":"), default=encode) for name, case in cases.items())
    return "".join(line + "\n" for line in lines)


if __name__ == "__main__":
    output, source = map(Path, sys.argv[1:])
    torchrec.__path__.append(str(source / "torchrec"))
    output.write_text(recording())
