"""usage: record_distributed.py FOLDER

Trains a real DistributedModelParallel on two ranks, under the plans that TorchRec's planner picks, and saves it as
docs/state-dicts.md says. Beside the weights it writes each plan, and what the sharded model gave for one batch.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.types import ParameterConstraints

ROWS = 5
WIDTHS = {"wide": 512, "tall": 8, "whole": 4, "copied": 4}
# The planner is left free, and then is given each table's kind of sharding and chooses the rest.
KINDS = {
    "free": {},
    "mixed": {"wide": "column_wise", "tall": "row_wise", "whole": "table_wise", "copied": "data_parallel"},
}


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        tables = [EmbeddingBagConfig(ROWS, width, name, feature_names=[name]) for name, width in WIDTHS.items()]
        self.bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.head = torch.nn.Linear(sum(WIDTHS.values()), 1)

    def forward(self, ids):
        return self.head(self.bags(ids).values())


class Sharder(EmbeddingBagCollectionSharder):
    """Also offers the planner row-wise sharding, which by default it gets only on GPUs."""

    def sharding_types(self, compute_device_type):
        return [*super().sharding_types(compute_device_type), "row_wise"]


def every_row():
    """Sample i has row i of each table."""
    values = torch.arange(ROWS).repeat(len(WIDTHS))
    return KeyedJaggedTensor.from_lengths_sync(list(WIDTHS), values, torch.ones_like(values))


def record(rank, folder, scratch):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{scratch}/meeting", rank=rank, world_size=2)
    for name, kinds in KINDS.items():
        torch.manual_seed(3)
        module, sharders = Ranker(), [Sharder(fused_params={"learning_rate": 0.1})]
        constraints = {table: ParameterConstraints(sharding_types=[kind]) for table, kind in kinds.items()}
        planner = EmbeddingShardingPlanner(Topology(world_size=2, compute_device="cpu"), constraints=constraints)
        plan = planner.collective_plan(module, sharders, dist.group.WORLD)
        model = DistributedModelParallel(module, device=torch.device("cpu"), plan=plan, sharders=sharders)
        model(every_row()).sum().backward()
        with torch.no_grad():
            scores = model(every_row())

        dcp.save(model.state_dict(), checkpoint_id=f"{scratch}/{name}")
        if rank == 0:
            dcp_to_torch_save(f"{scratch}/{name}", f"{scratch}/{name}.pt")
            save_file(torch.load(f"{scratch}/{name}.pt"), folder / f"{name}.safetensors")
            save_file({"scores": scores}, folder / f"{name}_scores.safetensors")
            lines = [f"{table} {each.sharding_type} {each.ranks}\n" for table, each in plan.plan["bags"].items()]
            (folder / f"{name}_plan.txt").write_text("".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(record, (Path(sys.argv[1]), scratch), nprocs=2)
