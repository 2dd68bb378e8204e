"""jagrec's SASRec and HSTU in PyTorch, on histories that are padded on the right. Their weights have the same names."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

import math

import torch
from torch import nn
from torch.nn import functional


class SASRecLayer(nn.TransformerEncoderLayer):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, width, dropout, batch_first=True, norm_first=True)

    def forward(self, x: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
        """No item sees the padding after it, so the causal mask is enough, and PyTorch takes its fastest kernel."""
        attention = self.self_attn
        projected = functional.linear(self.norm1(x), attention.in_proj_weight, attention.in_proj_bias)
        q, k, v = (part.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for part in projected.chunk(3, 2))
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.feed_forward(x, heads.transpose(1, 2).flatten(2))

    def feed_forward(self, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        x = x + self.dropout1(self.self_attn.out_proj(attended))
        return x + self.dropout2(self.linear2(self.dropout(self.linear1(self.norm2(x)).relu())))


class HSTULayer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, max_length: int, time_buckets: int = 128) -> None:
        super().__init__()
        self.uvqk = nn.Linear(width, 4 * width, bias=False)
        self.o = nn.Linear(width, width)
        self.position_bias = nn.Parameter(torch.zeros(2 * max_length - 1))
        self.time_bias = nn.Parameter(torch.zeros(time_buckets + 1))
        self.dropout = nn.Dropout(dropout)
        self.heads, self.max_length = heads, max_length

    def forward(self, x: torch.Tensor, buckets: torch.Tensor) -> torch.Tensor:
        u, v, q, k = self.project(x)
        return self.finish(x, u, self.attend(q, k, v, buckets))

    def project(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(functional.silu(self.uvqk(functional.layer_norm(x, x.shape[-1:], eps=1e-6))).chunk(4, -1))

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, buckets: torch.Tensor) -> torch.Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (q, k, v))
        steps, reach = torch.arange(q.size(2)), self.max_length - 1
        distances = steps - steps.unsqueeze(1)
        by_time = self.time_bias.index_select(0, buckets.flatten()).view(buckets.shape)
        bias = self.position_bias[distances.clamp(-reach, reach) + reach] + by_time
        weights = functional.silu(q @ k.mT + bias.unsqueeze(1)) * ((distances <= 0) / self.max_length)
        return (weights @ v).transpose(1, 2).flatten(2)

    def finish(self, x: torch.Tensor, u: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        return x + self.o(self.dropout(u * functional.layer_norm(attended, attended.shape[-1:], eps=1e-6)))


def time_buckets(times: torch.Tensor, count: int = 128) -> torch.Tensor:
    """For each pair of a history's items, as HSTU's published models compute it."""
    gaps = (times.unsqueeze(2) - times.unsqueeze(1)).abs().clamp(min=1)
    return (gaps.float().log() / 0.301).long().clamp(max=count)


class SequenceModel(nn.Module):
    def __init__(
        self,
        architecture: str,
        items: int,
        width: int = 64,
        layers: int = 2,
        heads: int = 2,
        max_length: int = 200,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        self.is_hstu = architecture == "hstu"
        self.items = nn.ModuleDict({"embeddings": nn.ModuleDict({"item": nn.Embedding(items, width)})})
        self.positions = nn.Parameter(torch.empty(max_length, width))
        for weight in (self.table, self.positions):
            nn.init.uniform_(weight, -0.035, 0.035)
        self.layers = nn.ModuleList(
            HSTULayer(width, heads, dropout, max_length) if self.is_hstu else SASRecLayer(width, heads, dropout)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    @property
    def table(self) -> torch.Tensor:
        return self.items["embeddings"]["item"].weight

    def embed(self, items: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        rows = functional.embedding(items, self.table) * math.sqrt(self.table.size(1))
        return self.dropout(rows + functional.embedding(positions.clamp(max=len(self.positions) - 1), self.positions))

    def forward(self, items: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
        """From two tensors of [B, L] to a state for each position."""
        x = self.embed(items, torch.arange(items.size(1)))
        context = time_buckets(times) if self.is_hstu else times
        for layer in self.layers:
            x = layer(x, context)
        return self.norm(x)
