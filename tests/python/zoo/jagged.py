"""Models that work on jagged values directly."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from . import batches
from .batches import HISTORY, ROWS
from .parts import DIM, as_if_trained, bag_collection, sequence_collection


class RelativeBias(nn.Module):
    """A bias by relative position, and by the logarithm of the time between two events."""

    def __init__(self, buckets=12):
        super().__init__()
        self.position_bias = nn.Parameter(torch.zeros(2 * HISTORY - 1))
        self.time_bias = nn.Parameter(torch.zeros(buckets + 1))
        self.buckets = buckets

    def forward(self, timestamps):
        B, N = timestamps.shape
        steps = torch.arange(N, device=timestamps.device)
        by_position = self.position_bias[steps[None, :] - steps[:, None] + HISTORY - 1]
        following = torch.cat([timestamps[:, 1:], timestamps[:, N - 1 : N]], dim=1)
        elapsed = following.unsqueeze(2) - timestamps.unsqueeze(1)
        buckets = (torch.log(torch.abs(elapsed).clamp(min=1)) / 0.602).long().clamp(min=0, max=self.buckets).detach()
        return by_position + torch.index_select(self.time_bias, dim=0, index=buckets.view(-1)).view(B, N, N)


class HSTULayer(nn.Module):
    def __init__(self, heads=2, head_dim=4):
        super().__init__()
        self.uvqk = nn.Parameter(torch.randn(DIM, 4 * heads * head_dim))
        self.relative_bias = RelativeBias()
        self.o = nn.Linear(heads * head_dim, DIM)
        self.heads, self.head_dim = heads, head_dim

    def forward(self, x, offsets, timestamps, mask):
        B, n = offsets.size(0) - 1, mask.size(-1)
        width = self.heads * self.head_dim
        projected = F.silu(torch.mm(F.layer_norm(x, normalized_shape=[DIM], eps=1e-6), 2 * self.uvqk))
        u, v, q, k = torch.split(projected, [width] * 4, dim=1)
        q, k, v = (
            torch.ops.fbgemm.jagged_to_padded_dense(part, [offsets], [n], 0.0).view(B, n, self.heads, self.head_dim)
            for part in (q, k, v)
        )
        attention = torch.einsum("bnhd,bmhd->bhnm", q, k) + self.relative_bias(timestamps).unsqueeze(1)
        attention = F.silu(attention) / HISTORY * mask.unsqueeze(0).unsqueeze(0)
        attended = torch.einsum("bhnm,bmhd->bnhd", attention, v).reshape(B, n, width)
        attended = torch.ops.fbgemm.dense_to_jagged(attended, [offsets])[0]
        return self.o(F.dropout(u * F.layer_norm(attended, [width], eps=1e-6), 0.2, self.training)) + x


class HSTU(nn.Module):
    def __init__(self):
        super().__init__()
        self.ec = sequence_collection(t_item=["item"])
        self.layers = nn.ModuleList(HSTULayer() for _ in range(2))
        self.register_buffer("future", torch.triu(torch.ones(HISTORY, HISTORY, dtype=torch.bool), diagonal=1))

    def forward(self, features):
        lengths = features["item"].lengths()
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
        n = lengths.max().item()
        timestamps = torch.ops.fbgemm.jagged_1d_to_dense(features["timestamp"].values(), offsets, n, 0)
        x = self.ec(features)["item"].values()
        mask = 1.0 - self.future[:n, :n].to(x.dtype)
        for layer in self.layers:
            x = layer(x, offsets, timestamps, mask)
        user = x[offsets[1:].long() - 1]
        user = user / torch.clamp(torch.linalg.norm(user, ord=None, dim=-1, keepdim=True), min=1e-6)
        return user, user @ self.ec.embeddings["t_item"].weight.t()


def hstu():
    def make_args(samples):
        sizes = batches.lengths(samples, shortest=1)
        events = int(sizes.sum())
        seconds = 1_700_000_000 + (3 ** torch.randint(7, (events,))).cumsum(0)  # Too large for a float32.
        values = torch.cat([batches.ids(events), seconds])
        return (KeyedJaggedTensor(["item", "timestamp"], values, lengths=sizes.repeat(2)),)

    return as_if_trained(HSTU()), make_args


@dataclass
class Request:
    ids: KeyedJaggedTensor
    scored: KeyedJaggedTensor
    recent: JaggedTensor


@dataclass
class Response:
    logits: torch.Tensor
    counts: torch.Tensor
    user: torch.Tensor


class Rearranger(nn.Module):
    """Takes its features apart and puts them together, through the methods of the jagged and keyed types."""

    def __init__(self):
        super().__init__()
        self.user_bags = bag_collection(["user", "country"])
        self.item_bags = bag_collection(["item", "tags", "recent", "hashed"], dim=4)
        self.scored_bags = bag_collection(["topics"], is_weighted=True)
        self.head = nn.Linear(4 * 4 + 2 * DIM + 5, 2)

    def forward(self, request):
        ids, scored = request.ids, request.scored
        B = ids.stride()
        order = [ids.keys().index(key) for key in ("user", "country", "item", "tags")]
        user_ids, item_ids = ids.permute(order).split([2, 2])

        tags = ids.to_dict()["tags"]
        hashed = KeyedJaggedTensor.from_lengths_sync(["hashed"], (tags.values() * 31 + 7) % ROWS, tags.lengths())
        recent = KeyedJaggedTensor.from_jt_dict({"recent": request.recent})
        item = self.item_bags(KeyedJaggedTensor.concat([item_ids, hashed, recent]))

        topics = scored["topics"]
        damped = JaggedTensor(values=topics.values(), weights=topics.weights().sqrt(), offsets=topics.offsets())
        topic = self.scored_bags(
            KeyedJaggedTensor.from_offsets_sync(["topics"], damped.values(), damped.offsets(), damped.weights())
        )

        user = self.user_bags(user_ids).to_dict()
        crossed = KeyedTensor.from_tensor_list(["match", "place"], [user["user"] * topic["topics"], user["country"]])
        counts = ids.lengths().view(-1, B).t()
        query_offsets = scored["queries"].offsets()
        statistics = [
            scored["queries"].to_padded_dense_weights(2, padding_value=-1.0),
            damped.to_padded_dense_weights(3).amax(1, keepdim=True),
            (query_offsets[1:] - query_offsets[:-1]).unsqueeze(1).float(),
            request.recent.to_padded_dense(1, padding_value=-1) / ROWS,
        ]
        x = torch.cat([item[key] for key in sorted(item.keys())] + [crossed.values()] + statistics, dim=1)
        return Response(self.head(x), counts, user["user"])


def jagged_methods():
    def make_args(samples):
        recent = batches.lengths(samples, longest=3).int()
        request = Request(
            ids=batches.bags(["tags", "user", "unused", "item", "country"], samples),
            scored=batches.bags(["queries", "topics"], samples, weighted=True),
            recent=JaggedTensor(values=batches.ids(int(recent.sum())), lengths=recent),
        )
        return (request,)

    return as_if_trained(Rearranger()), make_args


BUILDERS = [hstu, jagged_methods]
