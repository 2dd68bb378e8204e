"""Writes .pt2 archives through TorchRec's own IR flow, each beside requests and the eager model's answers."""

import re
import sys
from pathlib import Path

import torch
import torchrec
from safetensors.torch import save_file
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

FOLDER = Path(sys.argv[1])
torchrec.__path__.append(str(Path(sys.argv[2], "torchrec")))

from torchrec.ir.serializer import JsonSerializer  # noqa: E402
from torchrec.ir.utils import encapsulate_ir_modules, mark_dynamic_kjt  # noqa: E402

KEYS = ["user", "item", "history", "tags"]


def bags(*names, is_weighted=False, device=None, **options):
    tables = [EmbeddingBagConfig(10, 4, f"t_{name}", feature_names=[name], **options) for name in names]
    return EmbeddingBagCollection(tables, is_weighted, device)


class Ranker(nn.Module):
    """Every module that TorchRec's serializer knows."""

    def __init__(self):
        super().__init__()
        self.means = bags("user", pooling=PoolingType.MEAN, data_type=DataType.FP16)
        self.history = FeatureProcessedEmbeddingBagCollection(
            bags("history", is_weighted=True), {"history": PositionWeightedModule(3)}
        )
        self.positions = PositionWeightedModuleCollection({"tags": 3})
        self.weighted = bags("item", "tags", is_weighted=True)
        self.towers = KTRegroupAsDict([["user", "history"], ["tags", "item"]], ["query", "candidate"])
        self.head = nn.Linear(11, 1)
        self.turned = nn.Parameter(torch.zeros(3, 3).t())

    def forward(self, dense, ids):
        towers = self.towers([self.means(ids), self.history(ids), self.weighted(self.positions(ids))])
        with torch.no_grad():
            dense = dense @ self.turned
        return self.head(torch.cat([dense, towers["query"] * towers["candidate"]], 1)).sigmoid_().squeeze(1)


@torch.library.custom_op("acme::clip", mutates_args=())
def clip(x: torch.Tensor, limit: float) -> torch.Tensor:
    return x.clamp(-limit, limit)


clip.register_fake(lambda x, limit: torch.empty_like(x))


class Odd(nn.Module):
    def forward(self, x):
        return torch.lgamma(x.abs() + 1)


class Custom(nn.Module):
    """Two ops with no lowering."""

    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(Odd())

    def forward(self, dense, ids):
        return self.tower(clip(dense, 0.5)) + clip(dense, 0.25)


def request(samples):
    lengths = torch.randint(3, (len(KEYS) * samples,), dtype=torch.int32)
    return torch.randn(samples, 3), KeyedJaggedTensor(KEYS, torch.randint(10, (int(lengths.sum()),)), lengths=lengths)


def record_answers(name, model):
    answers = {}
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(torch.randint(-32, 32, weight.shape) / 32)  # So that a sum of halves is exact.
        for samples in (1, 6):
            dense, ids = request(samples)
            tensors = {"dense": dense, "values": ids.values(), "lengths": ids.lengths().long()}
            answers |= {f"{samples}.{key}": tensor for key, tensor in (tensors | {"result": model(dense, ids)}).items()}
    save_file(answers, FOLDER / f"{name}.safetensors")


def record_archive(name, model, *, keeps_signatures, device="cpu"):
    model, paths = encapsulate_ir_modules(model, JsonSerializer)
    dense, ids = (each.to(torch.device(device)) for each in request(5))
    shapes = mark_dynamic_kjt(ids, variable_batch=True)
    shapes[dense] = {0: torch.export.Dim.AUTO}
    program = torch.export.export(
        model,
        (dense, ids),
        dynamic_shapes=shapes.dynamic_shapes(model, (dense, ids)),
        preserve_module_call_signature=tuple(paths) if keeps_signatures else (),
    )
    program.example_inputs = None
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if node.meta.get("stack_trace"):
                node.meta["stack_trace"] = re.sub(
                    r'File "[^"]*/(site-packages|tests)/', r'File "\1/', node.meta["stack_trace"]
                )
    torch.export.save(program, FOLDER / f"{name}.pt2")


def make_dlrm(device=None):
    return DLRM(bags("user", "item", device=device), 3, [4], [5, 1], dense_device=device)


FOLDER.mkdir(exist_ok=True)
torch.manual_seed(0)
for name, model in {"ranker": Ranker(), "dlrm": make_dlrm(), "custom": Custom()}.items():
    record_answers(name, model.eval())
    if name == "dlrm":
        save_file(model.state_dict() | dict(model.named_buffers()), FOLDER / "dlrm_weights.safetensors")
    record_archive(name, model, keeps_signatures=name == "ranker")
record_archive("dlrm_on_meta", make_dlrm(torch.device("meta")), keeps_signatures=True, device="meta")
