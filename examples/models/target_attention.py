# mypy: disable-error-code="import-not-found", allow-subclassing-any

import torch
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor


class TargetAttention(nn.Module):
    """Weighs a history by how each item bears on the target. target_attention.hpp is the same model in jagrec."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = EmbeddingCollection([EmbeddingConfig(40, 8, "item", feature_names=["target", "history"])])
        self.attention = nn.Sequential(nn.Linear(32, 12), nn.Sigmoid(), nn.Linear(12, 1))
        self.head = nn.Sequential(nn.Linear(16, 12), nn.PReLU(), nn.Linear(12, 1))

    def forward(self, ids: KeyedJaggedTensor) -> torch.Tensor:
        rows = self.tables(ids)
        target = rows["target"].values()
        history = rows["history"].to_padded_dense()
        is_item = torch.arange(history.size(1)) < rows["history"].lengths().unsqueeze(1)
        query = target.unsqueeze(1).expand(history.shape)
        scores = self.attention(torch.cat([query, history, query - history, query * history], -1)).squeeze(-1)
        weights = scores.masked_fill(~is_item, -1e9).softmax(-1)
        return self.head(torch.cat([(weights.unsqueeze(1) @ history).squeeze(1), target], 1))
