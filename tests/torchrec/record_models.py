"""Writes the weights of the models in examples/models, their answers, and their weights after some steps of SGD."""

import sys
from pathlib import Path

import torch
from multi_task import MultiTask
from safetensors.torch import save_file
from target_attention import TargetAttention
from torchrec import KeyedJaggedTensor
from transformer import Transformer

SIZES = [(1, 1), (2, 7), (9, 3), (70, 20)]  # Samples, and the longest bag.
LEARNING_RATE = 0.1


def keyed(keys, rows, lengths):
    lengths = torch.cat(lengths)
    values = torch.randint(rows, (int(lengths.sum()),))
    return KeyedJaggedTensor(keys, values, lengths=lengths), {"values": values, "lengths": lengths}


def bag_lengths(samples, longest, least=0):
    lengths = torch.randint(least, longest + 1, (samples,))
    lengths[-1] = longest
    return lengths


def multi_task_batch(samples, longest):
    dense = 10 * torch.rand(samples, 5)
    ids, stored = keyed(["user", "tags"], 20, [torch.ones(samples, dtype=torch.long), bag_lengths(samples, longest)])
    return (dense, ids), stored | {"dense": dense}


def target_attention_batch(samples, longest):
    ones = torch.ones(samples, dtype=torch.long)
    ids, stored = keyed(["target", "history"], 40, [ones, bag_lengths(samples, longest)])
    return (ids,), stored


def transformer_batch(samples, longest):
    history = torch.randint(1, 40, (samples, longest))
    history[torch.arange(longest) >= bag_lengths(samples, longest, least=1).unsqueeze(1)] = 0
    target = torch.randint(1, 40, (samples,))
    return (history, target), {"history": history, "target": target}


def record(model, make_batch):
    model.eval()
    with torch.no_grad():
        # Or norms and biases would all be 0 and 1, and a mistake in one would not show.
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor += 0.2 * (torch.rand_like(tensor) - (0 if "running_var" in name else 0.5))
    stored = {f"initial.{name}": tensor.clone() for name, tensor in model.state_dict().items()}
    batches = []
    for i, sizes in enumerate(SIZES):
        arguments, parts = make_batch(*sizes)
        logits = model(*arguments).detach()
        labels = torch.randint(2, logits.shape).float()
        batches.append((arguments, labels))
        stored |= {f"batch{i}.{name}": part for name, part in (parts | {"logits": logits, "labels": labels}).items()}
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for arguments, labels in batches:
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(*arguments), labels).backward()
        optimizer.step()
    return stored | {f"trained.{name}": tensor for name, tensor in model.state_dict().items()}


torch.manual_seed(0)
folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
save_file(record(MultiTask(), multi_task_batch), folder / "multi_task.safetensors")
save_file(record(TargetAttention(), target_attention_batch), folder / "target_attention.safetensors")
save_file(record(Transformer(), transformer_batch), folder / "transformer.safetensors")
