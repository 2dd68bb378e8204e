# mypy: disable-error-code="import-not-found", allow-subclassing-any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType


class MultiTask(nn.Module):
    """Multi-gate mixture of experts, with a logit for each of two tasks. multi_task.hpp is the same model in jagrec."""

    def __init__(self) -> None:
        super().__init__()
        user = EmbeddingBagConfig(30, 8, "user", feature_names=["user"])
        tags = EmbeddingBagConfig(20, 8, "tags", feature_names=["tags"], pooling=PoolingType.MEAN)
        self.tables = EmbeddingBagCollection([user, tags])
        self.norm = nn.BatchNorm1d(5)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(21, 16), nn.GELU(), nn.Linear(16, 12), nn.LayerNorm(12)) for _ in range(3)
        )
        self.gates = nn.ModuleList(nn.Linear(21, 3) for _ in range(2))
        self.towers = nn.ModuleList(nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 1)) for _ in range(2))

    def forward(self, dense: torch.Tensor, ids: KeyedJaggedTensor) -> torch.Tensor:
        x = torch.cat([self.norm(dense.log1p()), self.tables(ids).values()], 1)
        stacked = torch.stack([expert(x) for expert in self.experts], 1)
        logits = [
            tower((gate(x).softmax(1).unsqueeze(2) * stacked).sum(1))
            for gate, tower in zip(self.gates, self.towers, strict=True)
        ]
        return torch.cat(logits, 1)
