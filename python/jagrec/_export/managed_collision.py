"""TorchRec's managed collision, under a trace. It becomes jagrec's MapIds.

TorchRec keeps a map as sorted ids beside their rows, and jagrec as a hash table. While the model is traced, each map
has two more buffers: a stand-in of no size for that table, which is built as the file is written, and a counter.
"""

# mypy: disable-error-code="import-not-found"

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.modules.mc_modules import ManagedCollisionCollection, MCHManagedCollisionModule

from .. import _native
from .._error import Error
from .opaque import call_module
from .patching import Patches
from .weights import Sources, pieces_of
from jagrec_torch.metadata import class_of, unsaid_changes

#: TorchRec gives an unknown id the last row. The rest is for training, which an exported map does not do.
_POLICY = {"unknown_ids": "shared_row", "admit_after": 1, "eviction": "least_frequent", "time_to_live": 0, "seed": 0}
#: What TorchRec has in a slot that holds no id.
_EMPTY = torch.iinfo(torch.int64).max


class _Map(NamedTuple):
    name: str
    module: Any
    keys: Sequence[str]


def replace_maps(patches: Patches, model: nn.Module, sources: Sources) -> None:
    patches.replace(ManagedCollisionCollection, "forward", _map_collection)
    patches.replace(MCHManagedCollisionModule, "remap", _remap)
    for module in model.modules():
        if isinstance(module, MCHManagedCollisionModule):
            stand_in = torch.empty(1, dtype=torch.int64).expand(_native.id_table_shape(module._zch_size))
            patches.set_entry(module._buffers, "id_table", stand_in)
            patches.set_entry(module._buffers, "unknown_id_count", torch.zeros((), dtype=torch.int64))
            sources[stand_in.data_ptr()] = functools.partial(_build_id_table, module)


def held_ids(model: nn.Module) -> dict[str, torch.Tensor]:
    """For each key of the model's collections, the ids that its map holds, if there are any."""
    held: dict[str, torch.Tensor] = {}
    for collection in (each for each in model.modules() if isinstance(each, ManagedCollisionCollection)):
        for _, module, keys in _maps_of(collection):
            if isinstance(module, MCHManagedCollisionModule):
                count = int(torch.searchsorted(module._mch_sorted_raw_ids, _EMPTY))
                held |= dict.fromkeys(keys if count else [], module._mch_sorted_raw_ids[:count])
    return held


def _build_id_table(module: Any) -> Iterator[torch.Tensor]:
    """TorchRec's own search says the rows. So even `_EMPTY` maps as it does there, to the first empty slot's row."""
    ids = module._mch_sorted_raw_ids.unique_consecutive()
    bag = JaggedTensor(ids, lengths=ids.new_tensor([len(ids)]))
    rows = MCHManagedCollisionModule.remap(module, {"ids": bag})["ids"].values() - module._output_global_offset
    is_own = rows != module._zch_size - 1
    table = _native.make_id_table(module._zch_size, ids[is_own].cpu().numpy(), rows[is_own].cpu().numpy())
    return pieces_of(torch.from_numpy(table))


def _maps_of(collection: Any) -> list[_Map]:
    """TorchRec pairs its modules with its tables by position, whatever their names."""
    pairs = zip(collection._managed_collision_modules.items(), collection.embedding_configs(), strict=False)
    return [_Map(name, module, table.feature_names) for (name, module), table in pairs]


def _map_values(maps: Sequence[_Map], features: KeyedJaggedTensor) -> torch.Tensor:
    configs = [
        {"name": name, "num_embeddings": module._zch_size, "feature_names": list(keys), "policy": _POLICY}
        for name, module, keys in maps
    ]
    metadata = {"typename": "jagrec.MapIds", "metadata_dict": {"maps": configs}}
    tensors = [each.module.id_table for each in maps] + [each.module.unknown_id_count for each in maps]
    # The module passes on every slot but the values, which come first.
    ids = features.values()
    return call_module(metadata, features, tensors, [(ids.dtype, [ids.size(0)])])[0]


def _is_plain(module: Any) -> bool:
    """Whether a call of it only looks ids up."""
    if class_of(module) is not MCHManagedCollisionModule or unsaid_changes(module):
        return False
    return module._input_hash_func is None and module._output_global_offset == 0


def _map_collection(collection: Any, features: KeyedJaggedTensor, mutate_miss_lengths: bool = True) -> Any:
    """One node for all the maps. If they do more than look ids up, TorchRec's `forward` runs, and calls `_remap`."""
    maps = _maps_of(collection)
    keys = [key for each in maps for key in each.keys]
    _expect_first_order(collection, features.keys(), keys)
    if len(set(keys)) < len(keys) or not all(each.keys and _is_plain(each.module) for each in maps):
        return NotImplemented
    if features.keys() != keys:
        features = features.permute([features.keys().index(key) for key in keys])
    return KeyedJaggedTensor(
        keys=keys,
        values=_map_values(maps, features),
        weights=features.weights_or_none(),
        lengths=features.lengths_or_none(),
        offsets=features.offsets_or_none(),
        stride_per_key_per_rank=features._stride_per_key_per_rank,
        inverse_indices=features.inverse_indices_or_none(),
    )


def _expect_first_order(collection: Any, given: list[str], wanted: list[str]) -> None:
    """TorchRec finds the keys in a collection's first batch, and takes the same positions of every later one."""
    if not collection._created_feature_order[0]:
        return
    positions = collection._features_order or range(len(given))
    if [given[position] for position in positions if position < len(given)] != wanted:
        raise Error(
            f"export: a ManagedCollisionCollection expects its keys {wanted} where its first batch had them, got "
            f"{given}. TorchRec would map them by the wrong tables, so give an example with that batch's keys, in order"
        )


def _remap(module: Any, features: Mapping[str, JaggedTensor], *_args: Any, **_options: Any) -> dict[str, JaggedTensor]:
    remapped = {}
    for name, bags in features.items():
        batch = KeyedJaggedTensor([name], bags.values(), offsets=bags.offsets())
        rows = _map_values([_Map(name, module, [name])], batch)
        if module._output_global_offset != 0:
            rows = rows + module._output_global_offset
        remapped[name] = JaggedTensor(rows, bags.weights_or_none(), bags.lengths(), bags.offsets())
    return remapped
