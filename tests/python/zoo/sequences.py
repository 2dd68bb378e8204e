"""Transformers over a padded history."""

import numpy as np
import torch
from torch import nn

from . import batches
from .batches import HISTORY, ROWS
from .parts import DIM, as_if_trained, sequence_collection


class SASRec(nn.Module):
    def __init__(self):
        super().__init__()
        self.item_emb = nn.Embedding(ROWS, DIM, padding_idx=0)
        self.pos_emb = nn.Embedding(HISTORY, DIM)
        self.dropout = nn.Dropout(0.2)
        self.attention_norm = nn.LayerNorm(DIM, eps=1e-8)
        self.attention = nn.MultiheadAttention(DIM, 2, dropout=0.2)
        self.forward_norm = nn.LayerNorm(DIM, eps=1e-8)
        self.pointwise = nn.Sequential(nn.Conv1d(DIM, DIM, 1), nn.Dropout(0.2), nn.ReLU(), nn.Conv1d(DIM, DIM, 1))
        self.last_norm = nn.LayerNorm(DIM, eps=1e-8)

    def forward(self, log_seqs, candidates):
        seqs = self.item_emb(log_seqs)
        seqs *= self.item_emb.embedding_dim**0.5
        positions = torch.LongTensor(np.arange(log_seqs.shape[1])).repeat(log_seqs.shape[0], 1)
        seqs += self.pos_emb(positions.to(seqs.device))
        seqs = self.dropout(seqs)
        padding = log_seqs == 0
        seqs *= ~padding.unsqueeze(-1)

        steps = seqs.shape[1]
        future = ~torch.tril(torch.ones((steps, steps), dtype=torch.bool, device=seqs.device))
        seqs = torch.transpose(seqs, 0, 1)
        queries = self.attention_norm(seqs)
        attended, _ = self.attention(queries, seqs, seqs, attn_mask=future)
        seqs = self.forward_norm(torch.transpose(queries + attended, 0, 1))
        outputs = self.pointwise(seqs.transpose(-1, -2)).transpose(-1, -2)
        outputs += seqs
        outputs *= ~padding.unsqueeze(-1)

        final = self.last_norm(outputs)[:, -1, :]
        return self.item_emb(candidates).matmul(final.unsqueeze(-1)).squeeze(-1)


def sasrec():
    def make_args(samples):
        return batches.padded(batches.lengths(samples), left=True), batches.ids(samples, 4, low=1)

    return as_if_trained(SASRec()), make_args


class BERT4Rec(nn.Module):
    def __init__(self):
        super().__init__()
        self.ec = sequence_collection(item_embedding=["item"])
        self.positional = nn.Parameter(torch.randn(HISTORY, DIM))
        self.layernorm = nn.LayerNorm([HISTORY, DIM])
        layer = nn.TransformerEncoderLayer(DIM, 2, dim_feedforward=16, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.out = nn.Linear(DIM, ROWS)

    def forward(self, id_list_features):
        embedded = self.ec(id_list_features)
        padded = [
            torch.ops.fbgemm.jagged_2d_to_dense(
                values=embedded[key].values(), offsets=embedded[key].offsets(), max_sequence_length=HISTORY
            ).view(-1, HISTORY, DIM)
            for key in id_list_features.keys()
        ]
        x = torch.cat(padded, dim=1)
        x = self.layernorm(x + self.positional.unsqueeze(0).repeat(x.size(0), 1, 1))

        items = id_list_features["item"].to_padded_dense(desired_length=HISTORY, padding_value=0)
        x = self.encoder(x, src_key_padding_mask=items == 0)
        last = id_list_features["item"].lengths().long().clamp(max=HISTORY) - 1
        return self.out(x[torch.arange(len(x)), last]).log_softmax(dim=-1)


def bert4rec():
    def make_args(samples):
        # Some histories are too long, and are cut.
        return (batches.keyed({"item": batches.lengths(samples, shortest=1, longest=HISTORY + 2)}, low=1),)

    return as_if_trained(BERT4Rec()), make_args


class BehaviourTransformer(nn.Module):
    """BST: the candidate joins a history that is padded to the batch's longest. The attention is written out."""

    def __init__(self, heads=2):
        super().__init__()
        self.ec = sequence_collection(t_item=["history", "target"])
        self.norm = nn.RMSNorm(DIM)
        self.qkv = nn.Linear(DIM, 3 * DIM)
        self.feed_forward = nn.Sequential(nn.Linear(DIM, 16), nn.GLU(), nn.Linear(8, DIM))
        self.head = nn.Linear(2 * DIM, 1)
        self.heads = heads

    def forward(self, features):
        embedded = self.ec(features)
        lengths = embedded["history"].lengths()
        history = embedded["history"].to_padded_dense(int(lengths.max()))
        x = torch.cat([embedded["target"].values()[:, None], history], dim=1)
        B, T, C = x.shape

        angles = torch.arange(T).float().unsqueeze(1) * torch.exp(torch.arange(0, C, 2) * (-np.log(10000.0) / C))
        encoding = torch.zeros(T, C)
        encoding[:, 0::2] = torch.sin(angles)
        encoding[:, 1::2] = torch.cos(angles)
        x = x + encoding

        q, k, v = self.qkv(self.norm(x)).reshape(B, T, 3, self.heads, C // self.heads).permute(2, 0, 3, 1, 4)
        valid = torch.arange(T).expand(B, T) <= lengths.unsqueeze(1)
        scores = (q @ k.transpose(-2, -1)) / np.sqrt(q.size(-1))
        scores = scores.masked_fill(valid[:, None, None, :] == 0, float("-inf"))
        x = x + (scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(B, T, -1)
        x = x + self.feed_forward(x)
        pooled = (x * valid.unsqueeze(-1).type_as(x)).sum(1) / valid.sum(1, keepdim=True)
        return self.head(torch.cat([x[:, 0], pooled], dim=-1)).flatten()


def bst():
    def make_args(samples):
        return (batches.keyed({"history": batches.lengths(samples), "target": batches.ones(samples)}),)

    return as_if_trained(BehaviourTransformer()), make_args


BUILDERS = [sasrec, bert4rec, bst]
