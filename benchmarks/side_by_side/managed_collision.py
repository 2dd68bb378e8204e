"""TorchRec's two ways to map raw ids, each filled with the ids of our maps."""

# mypy: disable-error-code="import-not-found"

import logging
from collections.abc import Callable
from typing import Any

import native
import torch
from torchrec import EmbeddingBagConfig, JaggedTensor
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

from torchrec_peers import CPU

# Or there is a warning for each table, about resharding.
logging.getLogger("torchrec.modules.mc_modules").setLevel(logging.ERROR)


def _collection(workload: str, make_module: Callable[[torch.Tensor], Any]) -> torch.nn.Module:
    modules = {str(i): make_module(torch.from_numpy(ids)) for i, ids in enumerate(native.known_ids(workload))}
    tables = [EmbeddingBagConfig(own.output_size(), 1, name, feature_names=[name]) for name, own in modules.items()]
    return ManagedCollisionCollection(modules, tables)


def mch(workload: str, eviction_interval: int = 1) -> torch.nn.Module:
    """Searches sorted ids. Like ours, it gives id i row i, and unknown ids the row after them."""

    def make_module(ids: torch.Tensor) -> torch.nn.Module:
        module = MCHManagedCollisionModule(len(ids) + 1, CPU, LFU_EvictionPolicy(), eviction_interval)
        state = module.state_dict()
        state["_mch_sorted_raw_ids"][:-1] = ids
        module.load_state_dict(state)  # It sorts them.
        return module

    return _collection(workload, make_module)


def _hash_zch_module(ids: torch.Tensor) -> torch.nn.Module:
    module = HashZchManagedCollisionModule(2 * len(ids), CPU, total_num_buckets=1).eval()
    id_of_row = module.state_dict()[module.IDENTITY_BUFFER][:, 0].numpy()

    def rows_of_ids() -> Any:
        return module({"ids": JaggedTensor(ids, lengths=torch.tensor([len(ids)]))})["ids"].values().numpy()

    # Its CPU kernel cannot insert, so this does, by linear probing. An absent id maps to where its probes start.
    waiting, rows = ids.numpy(), rows_of_ids()
    while len(waiting) > 0:
        is_free = id_of_row[rows] == -1
        id_of_row[rows[is_free]] = waiting[is_free]
        is_left = id_of_row[rows] != waiting
        waiting, rows = waiting[is_left], (rows[is_left] + 1) % len(id_of_row)
    if (id_of_row[rows_of_ids()] != ids.numpy()).any():
        raise RuntimeError("HashZchManagedCollisionModule does not find the ids that it was given")
    return module


def hash_zch(workload: str) -> torch.nn.Module:
    """A hash table whose slots are the rows, for serving only. It has twice our rows, since it loses ids when full."""
    return _collection(workload, _hash_zch_module).eval()


def keys_of(collection: torch.nn.Module) -> list[str]:
    return [table.name for table in collection.embedding_configs()]
