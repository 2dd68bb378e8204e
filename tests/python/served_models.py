"""Small models for the tests of the runtime and of the command. Each is exported once, when it is first needed."""

import atexit
import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torchrec

import jagrec

RELEASE_1 = Path(__file__).parents[1] / "compatibility/release1/files"
DLRM = RELEASE_1 / "dlrm/model.safetensors"
EVERY_OP = RELEASE_1 / "model.safetensors"

_folder = tempfile.TemporaryDirectory()
atexit.register(_folder.cleanup)


class Scores(NamedTuple):
    click: torch.Tensor
    embedding: torch.Tensor


class Ranker(torch.nn.Module):
    """It has TorchRec's tables, one of torch.nn, and one of those that a matmul also reads."""

    def __init__(self):
        super().__init__()
        self.bags = torchrec.EmbeddingBagCollection(
            [
                torchrec.EmbeddingBagConfig(name="users", num_embeddings=300, embedding_dim=16, feature_names=["user"]),
                torchrec.EmbeddingBagConfig(name="goods", num_embeddings=200, embedding_dim=16, feature_names=["item"]),
            ]
        )
        self.countries = torch.nn.Embedding(50, 16)
        self.tied = torch.nn.Embedding(50, 16)
        self.top = torch.nn.Linear(3 + 32 + 16 + 50, 1)

    def forward(self, dense, ids, country):
        place = self.countries(country) + self.tied(country)
        features = torch.cat([dense, self.bags(ids).values(), place, place @ self.tied.weight.T], dim=1)
        return Scores(torch.sigmoid(self.top(features) / 8), place)


def ranker_request(samples, seed=0):
    """The Ranker's arguments."""
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(0, 4, (2 * samples,), generator=random)
    values = torch.randint(0, 200, (int(lengths.sum()),), generator=random)
    ids = torchrec.KeyedJaggedTensor(["user", "item"], values, lengths=lengths)
    return torch.rand(samples, 3, generator=random), ids, torch.randint(0, 50, (samples,), generator=random)


@dataclasses.dataclass
class Batch:
    counts: torch.Tensor
    labels: torch.Tensor


class Nested(torch.nn.Module):
    """It takes and gives each kind of container, and never reads the labels."""

    def forward(self, batch, extras, mask, scale, absent=None):
        total = batch.counts * scale + extras["pair"][0] - extras["pair"][1].float()
        return {"total": torch.where(mask, total, 0.0), "parts": [batch.counts, (total.to(torch.bfloat16), None)]}


def nested_request(samples):
    counts = torch.arange(2.0 * samples).reshape(samples, 2)
    extras = {"pair": [counts + 1, (counts / 4).to(torch.bfloat16)]}
    return Batch(counts, torch.ones(samples)), extras, counts != 1, 3, None


@functools.cache
def exported(model_class):
    """The model, and the path of its file, which has a reference request."""
    torch.manual_seed(0)
    model = model_class().eval()
    path = Path(_folder.name) / f"{model_class.__name__}.safetensors"
    jagrec.export(model, ranker_request(4) if model_class is Ranker else nested_request(4), path)
    return model, path
