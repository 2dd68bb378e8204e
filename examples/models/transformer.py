# mypy: disable-error-code="import-not-found", allow-subclassing-any

import torch
from torch import nn


class Transformer(nn.Module):
    """A causal transformer over a history that is padded with 0. transformer.hpp is the same model in jagrec."""

    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(40, 16, padding_idx=0)
        self.positions = nn.Embedding(32, 16)
        first = nn.TransformerEncoderLayer(16, 4, 24, dropout=0, activation="gelu", batch_first=True, norm_first=True)
        self.layers = nn.ModuleList([first, nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)])
        self.norm = nn.RMSNorm(16)

    def forward(self, history: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        is_padding = history == 0
        x = self.items(history) + self.positions(torch.arange(history.size(1)))
        is_future = torch.ones(history.size(1), history.size(1), dtype=torch.bool).triu(1)
        for layer in self.layers:
            x = layer(x, is_future, is_padding)
        is_item = ~is_padding.unsqueeze(-1)
        user = (self.norm(x) * is_item).sum(1) / is_item.sum(1)
        return (user * self.items(target)).sum(1, keepdim=True) / 4
