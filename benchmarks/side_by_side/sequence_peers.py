"""The ways in which PyTorch and the other runtimes can run the padded twins of examples/models/sequence_models.py."""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._inductor
from sequence_models import SequenceModel, time_buckets
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence


@dataclass
class Histories:
    """The values of a jagged batch, and the same padded to its longest history."""

    items: torch.Tensor
    times: torch.Tensor
    lengths: torch.Tensor

    def __post_init__(self) -> None:
        self.offsets = functional.pad(self.lengths.cumsum(0), (1, 0))
        self.padded_items, self.padded_times = (
            pad_sequence(list(values.split(self.lengths.tolist())), batch_first=True)
            for values in (self.items, self.times)
        )
        self.longest = int(self.lengths.max())
        self.places = (torch.arange(self.longest) < self.lengths.unsqueeze(1)).flatten().nonzero().squeeze(1)


def padded(model: SequenceModel, batch: Histories) -> torch.Tensor:
    return model(batch.padded_items, batch.padded_times).flatten(0, 1).index_select(0, batch.places)


def _on_rows(model: SequenceModel, batch: Histories, attend: Callable[..., torch.Tensor]) -> torch.Tensor:
    """With everything but the attention on rows without padding."""
    x = model.embed(batch.items, batch.places % batch.longest)
    for layer in model.layers:
        if model.is_hstu:
            u, v, q, k = layer.project(x)
            x = layer.finish(x, u, attend(layer, q, k, v))
        else:
            own = layer.self_attn
            parts = functional.linear(layer.norm1(x), own.in_proj_weight, own.in_proj_bias).chunk(3, 1)
            x = layer.feed_forward(x, attend(layer, *parts))
    return model.norm(x)


def _causal(layer: Any, *parts: torch.Tensor) -> torch.Tensor:
    q, k, v = (part.unflatten(-1, (layer.self_attn.num_heads, -1)).transpose(1, 2) for part in parts)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def padded_attention(model: SequenceModel, batch: Histories) -> torch.Tensor:
    """As HSTU's authors run it on a CPU."""
    buckets = time_buckets(batch.padded_times) if model.is_hstu else None

    def pad(rows: torch.Tensor) -> torch.Tensor:
        zeros = rows.new_zeros(batch.padded_items.numel(), rows.size(1))
        return zeros.index_copy(0, batch.places, rows).unflatten(0, batch.padded_items.shape)

    def attend(layer: Any, *parts: torch.Tensor) -> torch.Tensor:
        result = layer.attend(*map(pad, parts), buckets) if model.is_hstu else _causal(layer, *map(pad, parts))
        return result.flatten(0, 1).index_select(0, batch.places)

    return _on_rows(model, batch, attend)


def by_history(model: SequenceModel, batch: Histories) -> torch.Tensor:
    """In place of nested tensors, which have no causal attention on a CPU: a call for each history, and no padding."""
    lengths = batch.lengths.tolist()
    buckets = [time_buckets(own.unsqueeze(0)) for own in batch.times.split(lengths)] if model.is_hstu else []

    def attend(layer: Any, *parts: torch.Tensor) -> torch.Tensor:
        each = zip(*(part.unsqueeze(0).split(lengths, 1) for part in parts), strict=True)
        results = [
            layer.attend(*own, buckets[i]) if model.is_hstu else _causal(layer, *own) for i, own in enumerate(each)
        ]
        return torch.cat(results, 1).squeeze(0)

    return _on_rows(model, batch, attend)


def next_item_loss(
    model: SequenceModel, states: torch.Tensor, targets: torch.Tensor, negatives: torch.Tensor
) -> torch.Tensor:
    """The sampled softmax, or without negatives the full one."""
    if len(negatives) == 0:
        return functional.cross_entropy(states @ model.table.T, targets)
    positive_rows, negative_rows = functional.embedding(torch.cat([targets, negatives]), model.table).split(
        [len(targets), len(negatives)]
    )
    others = (states @ negative_rows.T).masked_fill_(targets.unsqueeze(1) == negatives, -torch.inf)
    return functional.softplus(others.logsumexp(1) - (states * positive_rows).sum(1)).mean()


def _aotinductor(model: SequenceModel, batch: Histories, folder: Path) -> Callable[[], Any]:
    example = [batch.padded_items, batch.padded_times]
    options = {"freezing": True, "cpp.threads": torch.get_num_threads()}
    file = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, tuple(example)), package_path=str(folder / "model.pt2"), inductor_configs=options
    )
    run = torch._inductor.aoti_load_package(file, run_single_threaded=True).loader.run
    return lambda: run(list(example))[0]


def _onnxruntime(model: SequenceModel, batch: Histories, folder: Path, opset: int) -> Callable[[], Any]:
    import onnxruntime  # noqa: PLC0415

    file = folder / f"{opset}.onnx"
    torch.onnx.export(model, (batch.padded_items, batch.padded_times), file, opset_version=opset, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    given = {"items": batch.padded_items.numpy(), "times": batch.padded_times.numpy()}
    feed = {each.name: given[each.name] for each in session.get_inputs()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def servers(model: SequenceModel, batch: Histories) -> Iterator[tuple[str, list[Callable[[], Any]]]]:
    """Each peer's settings. One gives the states of the items, or of all positions, padding included."""
    yield (
        "PyTorch, padded",
        [partial(model.forward, batch.padded_items, batch.padded_times), partial(padded_attention, model, batch)],
    )
    yield "PyTorch, by history", [partial(by_history, model, batch)]
    with tempfile.TemporaryDirectory() as folder:
        yield "AOTInductor", [_aotinductor(model, batch, Path(folder))]
        # From 23 on, ONNX has an op for attention.
        yield (
            "ONNX Runtime",
            [_onnxruntime(model, batch, Path(folder), opset) for opset in (20, 23)[: 1 if model.is_hstu else 2]],
        )
