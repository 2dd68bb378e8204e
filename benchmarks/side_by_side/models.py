"""The tables' update, and a whole DLRM in training and serving, against TorchRec's."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

from collections.abc import Iterator
from itertools import product
from typing import Any

import native
import numpy as np
import torch
from native_contest import Peer, cpu_of
from processor import FORMATS
from torch.utils.mkldnn import to_mkldnn
from torchrec import EmbeddingBagCollection
from torchrec.models.dlrm import DLRM
from torchrec.optim import RowWiseAdagrad

import torchrec_peers
from contest import IDS, THREADS, Row, Setting, compare, expect_agreement, fastest, take_turns
from lookups import ROTATED_IDS

# The dense layers of MLPerf's DLRM.
DENSE_FEATURES = 13
BOTTOM = [512, 256, 128]
TOP = [1024, 1024, 512, 256, 1]

BATCH = 2048
LEARNING_RATE = 0.01


def _update_peer(module: torch.nn.Module, keys: list[str], batches: list[Any], gradient: torch.Tensor) -> Peer:
    make_batch = torchrec_peers.batch_maker(keys, batches)
    pooled = []
    return Peer(
        run=lambda _: pooled.pop().backward(gradient),
        unread=lambda _: [module.embedding_bags[key].weight for key in keys],
        prepare=lambda turn: pooled.append(module(make_batch(turn)).values()),
    )


def measure_update() -> Iterator[Row]:
    batches = {ids: native.batches("mlperf", ids, BATCH, ROTATED_IDS) for ids in IDS}
    tables = native.Tables("mlperf", "fp32", native.Cpu(2))
    keys = torchrec_peers.keys_of(tables)
    gradient = torch.randn(BATCH, sum(width for _, _, width in tables.shapes())) / BATCH
    floats = native.Floats(gradient.numpy())
    for name, optimizer in {"sgd": torch.optim.SGD, "rowwise_adagrad": RowWiseAdagrad}.items():
        module = torchrec_peers.fused(tables, optimizer, LEARNING_RATE)
        # Before they have taken other steps. TorchRec sums a row's gradient in float, and for the hottest Zipf row its
        # rounding can pass the tolerance.
        expect_agreement(
            native.update(tables, batches["uniform"], floats, name, LEARNING_RATE, cpu_of(2)),
            [_update_peer(module, keys, batches["uniform"], gradient)],
        )
        for ids, threads in product(IDS, reversed(THREADS)):
            ours = native.update(tables, batches[ids], floats, name, LEARNING_RATE, cpu_of(threads))
            peer = _update_peer(module, keys, batches[ids], gradient)
            yield from compare(Setting("update", name, "fp32", ids, threads), ours, {"torchrec": [peer]}, rounds=7)
        del module, peer


def _dense(size: int) -> tuple[torch.Tensor, torch.Tensor, Any]:
    features, labels = torch.rand(size, DENSE_FEATURES), torch.rand(size).round()
    return features, labels, native.Dense(BOTTOM, TOP, native.Floats(features.numpy()), native.Floats(labels.numpy()))


def _dlrm(bags: torch.nn.Module, tables: Any, dense: Any) -> torch.nn.Module:
    """With the dense weights that ours starts from."""
    model = DLRM(EmbeddingBagCollection(bags.embedding_bag_configs(), device="meta"), DENSE_FEATURES, BOTTOM, TOP)
    model.sparse_arch.embedding_bag_collection = bags
    weights = native.dlrm_weights(tables, dense)
    for name, parameter in model.named_parameters():
        if not name.startswith("sparse_arch"):
            parameter.data.copy_(torch.from_numpy(weights[name]))
    return model


class _OneDnnLinear(torch.nn.Linear):
    """Trains through oneDNN. PyTorch's default is MKL, which is not always the faster."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten.mkldnn_linear(x.to_mkldnn(), self.weight, self.bias).to_dense()


def trained_on_onednn(model: torch.nn.Module) -> torch.nn.Module:
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.__class__ = _OneDnnLinear
    return model


def _served_on_onednn(model: torch.nn.Module) -> torch.nn.Module:
    model.dense_arch, model.over_arch = to_mkldnn(model.dense_arch), to_mkldnn(model.over_arch)
    return model


def _training_peer(
    model: torch.nn.Module, make_batch: Any, features: torch.Tensor, labels: torch.Tensor, bf16: bool = False
) -> Peer:
    dense_layers = [*model.dense_arch.parameters(), *model.over_arch.parameters()]
    optimizer = torch.optim.SGD(dense_layers, LEARNING_RATE, fused=True)

    def step(turn: int) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = torch.nn.functional.binary_cross_entropy_with_logits(model(features, make_batch(turn))[:, 0], labels)
        loss.backward()
        optimizer.step()
        return loss

    return Peer(step, lambda loss: [loss])


def measure_training() -> Iterator[Row]:
    tables = native.Tables("mlperf", "fp32", native.Cpu(2))
    features, labels, dense = _dense(BATCH)
    bags = torchrec_peers.fused(tables, torch.optim.SGD, LEARNING_RATE)
    models = [_dlrm(bags, tables, dense), trained_on_onednn(_dlrm(bags, tables, dense))]
    for i, (ids, threads) in enumerate(product(IDS, reversed(THREADS))):
        batches = native.batches("mlperf", ids, BATCH, ROTATED_IDS)
        ours = native.dlrm_train(tables, batches, dense, LEARNING_RATE, cpu_of(threads))
        make_batch = torchrec_peers.batch_maker(torchrec_peers.keys_of(tables), batches)
        peers = [_training_peer(model, make_batch, features, labels) for model in models]
        contests = {"fp32": (ours, peers)}
        if "bf16" in FORMATS:
            contests["bf16"] = (
                native.dlrm_train(tables, batches, dense, LEARNING_RATE, cpu_of(threads, bf16=True)),
                [_training_peer(_dlrm(bags, tables, dense), make_batch, features, labels, bf16=True)],
            )
        if i == 0:  # The logits, and the losses of the first steps. Later they have taken other ones.
            with torch.no_grad():
                torch.testing.assert_close(*(model(features, make_batch(0)) for model in models))
            for products, (step, peer_steps) in contests.items():
                for _ in range(3):
                    expect_agreement(step, peer_steps[:1], tolerance=2**-8 if products == "bf16" else 1e-5)
        for products, (step, peer_steps) in contests.items():
            setting = Setting("dlrm_train", f"batch {BATCH}", products, ids, threads)
            yield from compare(setting, step, {"torchrec": peer_steps}, rounds=5)


def _serving_peer(model: torch.nn.Module, make_batch: Any, features: torch.Tensor) -> Peer:
    return Peer(lambda turn: model(features, make_batch(turn)), lambda logits: [logits])


def measure_serving() -> Iterator[Row]:
    tables = native.Tables("mlperf", "int8", native.Cpu(2))
    bags = torchrec_peers.quantized(tables, "int8")
    for (size, runs), ids in product({1: 200, 32: 30, 512: 10}.items(), IDS):
        features, _, dense = _dense(size)
        batches = native.batches("mlperf", ids, size, ROTATED_IDS // 4)
        make_batch = torchrec_peers.batch_maker(torchrec_peers.keys_of(tables), batches)
        models = [_dlrm(bags, tables, dense).eval(), _served_on_onednn(_dlrm(bags, tables, dense).eval())]
        peers = [_serving_peer(model, make_batch, features) for model in models]
        for threads in THREADS:
            ours = native.dlrm_serve(tables, batches, dense, cpu_of(threads))
            with torch.inference_mode():
                expect_agreement(ours, peers, tolerance=1e-4)
                mine, theirs = map(np.concatenate, take_turns([ours, fastest(peers)], rounds=10, least_runs=runs))
            for percentile in (50, 99):
                seconds = float(np.percentile(mine, percentile))
                setting = Setting("dlrm_serve", f"batch {size}, p{percentile}", "int8", ids, threads)
                yield Row(setting, "torchrec", float(np.percentile(theirs, percentile)) / seconds, seconds)
