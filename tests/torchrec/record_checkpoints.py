"""usage: record_checkpoints.py FOLDER [LOG]

Trains TorchRec's DLRM and DLRM_DCN, and writes their state dicts with their probabilities for each row. Without LOG the
models are tiny and the rows generated. With a Criteo log they have the sizes of //examples:dlrm.
"""

import os
import random
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain

KEYS = [f"cat_{i}" for i in range(26)]


def generated_log(rows):
    """With empty cells, negative counts and ids of all 32 bits."""
    draw = random.Random(1)
    lines = []
    for _ in range(rows):
        cells = [str(int(1000 ** draw.random()) - 5) for _ in range(13)] + [f"{draw.getrandbits(32):08x}" for _ in KEYS]
        lines.append("\t".join([str(draw.randrange(2))] + [cell if draw.random() < 0.9 else "" for cell in cells]))
    return "\n".join(lines) + "\n"


def inputs(lines, table_rows, shift):
    cells = [line.split("\t") for line in lines]
    counts = torch.tensor([[float(cell or 0) for cell in row[1:14]] for row in cells])
    ids = torch.tensor([int(row[14 + i] or "0", 16) % rows for i, rows in enumerate(table_rows) for row in cells])
    sparse = KeyedJaggedTensor.from_lengths_sync(KEYS, ids, torch.ones(len(ids), dtype=torch.int32))
    return (counts + shift).clamp(min=1).log(), sparse, torch.tensor([float(row[0]) for row in cells])


def write_probabilities(path, model, batch):
    with torch.no_grad():
        probabilities = model(*batch[:2]).sigmoid().flatten().tolist()
    path.write_text("".join(f"{probability:.9g}\n" for probability in probabilities))


def record(folder, name, make_model, lines, table_rows, width, shift):
    torch.manual_seed(2)
    tables = [
        EmbeddingBagConfig(name=f"t_{key}", num_embeddings=rows, embedding_dim=width, feature_names=[key])
        for key, rows in zip(KEYS, table_rows, strict=True)
    ]
    model = make_model(EmbeddingBagCollection(tables))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.02)
    for first in range(0, len(lines), 64 if len(lines) > 64 else 2):
        dense, sparse, labels = inputs(lines[first : first + 64], table_rows, shift)
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(dense, sparse).squeeze(1), labels).backward()
        optimizer.step()
    write_probabilities(folder / f"{name}.txt", model, inputs(lines, table_rows, shift))
    return model


def save_shards(rank, folder, meeting):
    """As one of two ranks, with tables cut by rows and by columns in turn."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    tensors = load_file(folder / "dlrm.safetensors")
    for i, name in enumerate(sorted(name for name in tensors if "embedding_bags" in name)):
        tensors[name] = distribute_tensor(tensors[name], mesh, [Shard(i % 2)])
    dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "sharded"), save_distributed=True))
    dist.destroy_process_group()


def main(folder, log=None):
    folder.mkdir(exist_ok=True)
    if log:
        table_rows, width, bottom, top, rank = [100_003] * 26, 16, [64], [128, 64, 1], 32
    else:
        table_rows, width, bottom, top, rank = [3 + i % 5 for i in range(26)], 4, [6], [8, 6, 1], 2
        log = folder / "rows.tsv"
        log.write_text(generated_log(32))
    lines = log.read_text().splitlines()

    def dlrm(bags):
        return DLRM(bags, 13, [*bottom, width], top)

    def dcn(bags):
        return DLRM_DCN(bags, 13, [*bottom, width], top, dcn_num_layers=2, dcn_low_rank_dim=rank)

    trained = record(folder, "dlrm", dlrm, lines, table_rows, width, 3)
    save_file(trained.state_dict(), folder / "dlrm.safetensors")
    quantized = quantize_inference_model(trained)
    save_file({name: t.clone() for name, t in quantized.state_dict().items()}, folder / "int8.safetensors")
    write_probabilities(folder / "int8.txt", quantized, inputs(lines, table_rows, 3))
    wrapped = DLRMTrain(record(folder, "dcn", dcn, lines, table_rows, width, 1))
    save_file(wrapped.state_dict(), folder / "dcn.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(save_shards, (folder, f"{scratch}/meeting"), nprocs=2)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
