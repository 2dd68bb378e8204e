"""Exports a TorchRec model with jagrec's modules as leaves, and compares the two at other batch sizes."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

import jagrec_torch

KEYS = ["user", "item", "genres", "history"]
ROWS = 100
WIDTH = 8
LONGEST_BAG = 4
DENSE_FEATURES = 3


def table(name: str, *features: str, pooling: PoolingType = PoolingType.SUM) -> EmbeddingBagConfig:
    return EmbeddingBagConfig(ROWS, WIDTH, name, feature_names=list(features), pooling=pooling)


class Ranker(nn.Module):
    """Plain TorchRec: it knows nothing of jagrec."""

    def __init__(self) -> None:
        super().__init__()
        self.bags = EmbeddingBagCollection([table("user"), table("item"), table("genres", pooling=PoolingType.MEAN)])
        self.history = FeatureProcessedEmbeddingBagCollection(
            EmbeddingBagCollection([table("history")], is_weighted=True),
            PositionWeightedModuleCollection({"history": LONGEST_BAG}),
        )
        self.towers = KTRegroupAsDict([["user", "history"], ["item", "genres"]], ["query", "candidate"])
        self.head = nn.Linear(2 * WIDTH + DENSE_FEATURES, 1)

    def forward(self, dense: torch.Tensor, ids: KeyedJaggedTensor) -> torch.Tensor:
        towers = self.towers([self.bags(ids), self.history(ids)])
        return self.head(torch.cat([dense, towers["query"] * towers["candidate"]], dim=1)).squeeze(1)


def random_batch(samples: int) -> tuple[torch.Tensor, KeyedJaggedTensor]:
    lengths = torch.randint(LONGEST_BAG + 1, (len(KEYS) * samples,), dtype=torch.int32)
    values = torch.randint(ROWS, (int(lengths.sum()),))
    return torch.rand(samples, DENSE_FEATURES), KeyedJaggedTensor(KEYS, values, lengths=lengths)


def main() -> None:
    torch.manual_seed(0)
    model = Ranker()
    program = jagrec_torch.export(model, *random_batch(4))
    for path, node in jagrec_torch.leaf_nodes(program):
        print(f"{path}: {node.target} -> {[tuple(output.shape) for output in node.meta['val']]}")
    exported = program.module()
    for samples in (1, 7, 256):
        batch = random_batch(samples)
        difference = (exported(*batch) - model(*batch)).abs().max()
        print(f"batch of {samples}: at most {difference:.1e} from TorchRec")


if __name__ == "__main__":
    main()
