"""The four TorchRec models, with random weights."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM, DLRM_DCN

from .traffic import Feature

MOST_ROWS = 40_000

# MLPerf's DLRM-DCNv2.
DENSE_WIDTH = 13
BOTTOM = [512, 256, 128]
TOP = [1024, 1024, 512, 256, 1]
ROWS = [40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10]
ROWS += [2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36]
BAG_SIZES = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]

WIDTH = 64
HISTORY = 200

DLRM_FEATURES = [Feature(f"cat{i}", f"cat{i}", min(rows, MOST_ROWS)) for i, rows in enumerate(ROWS)]
DCN_FEATURES = [
    Feature(each.name, each.table, each.rows, size) for each, size in zip(DLRM_FEATURES, BAG_SIZES, strict=True)
]
RANK_FEATURES = [
    *(Feature(f"user{i}", f"user{i}", MOST_ROWS, is_users=True) for i in range(56)),
    *(Feature(f"history{i}", f"history{i}", MOST_ROWS, 100, is_users=True) for i in range(4)),
    *(Feature(f"item{i}", f"item{i}", MOST_ROWS) for i in range(20)),
]
DIN_FEATURES = [Feature("history", "item", MOST_ROWS, HISTORY, is_users=True), Feature("target", "item", MOST_ROWS)]


def _mlp(sizes: Sequence[int], activation: Callable[[], nn.Module]) -> nn.Sequential:
    layers = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def _bags(features: Sequence[Feature], width: int) -> EmbeddingBagCollection:
    tables = [EmbeddingBagConfig(each.rows, width, each.table, feature_names=[each.name]) for each in features]
    return EmbeddingBagCollection(tables)


class Rank(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = _bags(RANK_FEATURES, WIDTH)
        self.head = _mlp([len(RANK_FEATURES) * WIDTH, 1024, 512, 256, 1], nn.ReLU)

    def forward(self, ids: KeyedJaggedTensor) -> torch.Tensor:
        return self.head(self.tables(ids).values())


class Din(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = EmbeddingCollection(
            [EmbeddingConfig(MOST_ROWS, WIDTH, "item", feature_names=["history", "target"])]
        )
        self.attention = _mlp([4 * WIDTH, 80, 40, 1], nn.Sigmoid)
        self.head = _mlp([2 * WIDTH, 1024, 512, 256, 1], nn.ReLU)

    def forward(self, ids: KeyedJaggedTensor) -> torch.Tensor:
        rows = self.tables(ids)
        target = rows["target"].values()
        history = rows["history"].to_padded_dense(HISTORY)
        is_item = torch.arange(HISTORY) < rows["history"].lengths().unsqueeze(1)
        query = target.unsqueeze(1).expand(history.shape)
        scores = self.attention(torch.cat([query, history, query - history, query * history], -1)).squeeze(-1)
        weights = scores.masked_fill(~is_item, -1e9).softmax(-1)
        return self.head(torch.cat([(weights.unsqueeze(1) @ history).squeeze(1), target], 1))


def tables_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """By name."""
    lookups = nn.EmbeddingBag | nn.Embedding
    return {path.split(".")[-1]: each.weight for path, each in model.named_modules() if isinstance(each, lookups)}


def _initialized(model: nn.Module, features: Sequence[Feature], scale: float) -> nn.Module:
    """With PyTorch's defaults the biases drown the inputs, and a contender could ignore its ids and still agree."""
    tables = tables_of(model)
    for feature in features:
        nn.init.normal_(tables[feature.table], std=scale / feature.bag_size**0.5)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    return model.eval().requires_grad_(False)


def dlrm() -> nn.Module:
    return _initialized(DLRM(_bags(DLRM_FEATURES, 128), DENSE_WIDTH, BOTTOM, TOP), DLRM_FEATURES, 0.3)


def dcn() -> nn.Module:
    model = DLRM_DCN(_bags(DCN_FEATURES, 128), DENSE_WIDTH, BOTTOM, TOP, dcn_num_layers=3, dcn_low_rank_dim=512)
    for bias in model.inter_arch.crossnet.bias:
        nn.init.normal_(bias, std=0.1)
    return _initialized(model, DCN_FEATURES, 0.3)


def rank() -> nn.Module:
    return _initialized(Rank(), RANK_FEATURES, 0.3)


def din() -> nn.Module:
    model = _initialized(Din(), DIN_FEATURES, 1)
    # Sigmoids flatten the attention, and a mean of 200 rows is small. Unscaled, the history would hardly move a score.
    model.attention[-1].weight.mul_(10)
    model.head[0].weight[:, :WIDTH].mul_(4)
    return model
