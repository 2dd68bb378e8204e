"""Writes what PyTorch, torchmetrics and TorchRec give for the sequence models and for what trains them."""

import sys
from itertools import pairwise

import torch
from safetensors.torch import save_file
from sequence_models import SequenceModel
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.optim import lr_scheduler
from torchmetrics.retrieval import RetrievalHitRate, RetrievalNormalizedDCG
from torchrec.metrics import gauc, ne

ITEMS, WIDTH, MAX_LENGTH = 30, 8, 24
LENGTHS = [5, 0, 40, 1, 17]


def padded(values, lengths=LENGTHS):
    return pad_sequence(list(values.split(lengths)), batch_first=True)


def unpadded(rows):
    return torch.cat([own[:length] for own, length in zip(rows, LENGTHS, strict=True)])


def weights_of(module, prefix):
    return {prefix + name: weight.detach().clone() for name, weight in module.named_parameters()}


def gradients_of(module, prefix):
    return {prefix + name: weight.grad.clone() for name, weight in module.named_parameters()}


def record_model(architecture, batch):
    model = SequenceModel(architecture, ITEMS, WIDTH, max_length=MAX_LENGTH, dropout=0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.4 * (torch.rand_like(weight) - 0.5)
    stored = weights_of(model, "initial.")

    def states():
        return unpadded(model(padded(batch["items"]), padded(batch["times"])))

    def full_loss():
        return functional.cross_entropy(states() @ model.table.T / 2, batch["targets"])

    def sampled_loss():
        targets, negatives, log_q = batch["targets"], batch["negatives"], batch["log_q"]
        scores = states() @ model.table.T / 2 - log_q
        others = scores[:, negatives].masked_fill(targets[:, None] == negatives, -torch.inf)
        logits = torch.cat([scores.gather(1, targets[:, None]), others], 1)
        return functional.cross_entropy(logits, torch.zeros_like(targets))

    stored["states"] = states().detach()
    for name, loss_of in {"full": full_loss, "sampled": sampled_loss}.items():
        model.zero_grad()
        loss = loss_of()
        loss.backward()
        stored |= {f"{name}_loss": loss.detach()} | gradients_of(model, f"{name}.")

    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    warm_up = lr_scheduler.LinearLR(optimizer, 1 / 2, total_iters=1)
    schedule = lr_scheduler.SequentialLR(optimizer, [warm_up, lr_scheduler.CosineAnnealingLR(optimizer, 3, 0.05)], [2])
    for _ in range(5):
        optimizer.zero_grad()
        sampled_loss().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
        schedule.step()
    return {f"{architecture}.{name}": x for name, x in (stored | weights_of(model, "trained.")).items()}


def record_target_attention():
    first, second, score = nn.Linear(4 * WIDTH, 6), nn.Linear(6, 3), nn.Linear(3, 1)
    rows, targets = torch.randn(sum(LENGTHS), WIDTH), torch.randn(len(LENGTHS), WIDTH)
    h = padded(rows)
    t = targets.unsqueeze(1).expand_as(h)
    sees = (torch.arange(h.size(1)) < torch.tensor(LENGTHS)[:, None]).unsqueeze(2)
    scores = score(second(first(torch.cat([t, h, t - h, t * h], 2)).relu()).relu())
    stored = {"rows": rows, "targets": targets, "by_scores": (scores * h).sum(1).detach()}
    stored["by_softmax"] = (scores.masked_fill(~sees, -1e30).softmax(1) * h).sum(1).detach()
    for name, layer in {"mlp._mlp.0._linear": first, "mlp._mlp.1._linear": second, "score": score}.items():
        stored |= weights_of(layer, f"initial.{name}.")
    return {f"din.{name}": x for name, x in stored.items()}


def record_metrics():
    users, k = 40, 5
    scores = torch.rand(users, ITEMS)
    gains = (torch.rand(users, ITEMS) < 0.08) * torch.randint(1, 4, (users, ITEMS))
    indexes = torch.arange(users)[:, None].expand(-1, ITEMS)
    stored = {
        "ranked": scores.topk(k).indices,
        "relevant": gains.nonzero()[:, 1].contiguous(),
        "relevant_lengths": gains.count_nonzero(1),
        "gains": gains[gains > 0].float(),
        "hit_rate": RetrievalHitRate(top_k=k)(scores, gains > 0, indexes),
        "ndcg": RetrievalNormalizedDCG(top_k=k)(scores, (gains > 0).long(), indexes),
        "graded_ndcg": RetrievalNormalizedDCG(top_k=k)(scores, gains, indexes),
    }
    sizes = torch.tensor([b - a for a, b in pairwise([0, 1, 5, 9, 30, 32, 60, 100])])
    probabilities = torch.rand(1, 100)
    labels = (torch.rand(1, 100) < probabilities).float()
    probabilities[0, 5:9], labels[0, 5:7] = 0.5, torch.tensor([0.0, 1])
    probabilities[0, 10], labels[0, 10] = 0, 1
    ones = torch.ones_like(labels)
    of_groups = gauc.get_auc_states(labels, probabilities, ones, sizes)
    entropy = ne.compute_ne(*ne.get_ne_states(labels, probabilities, ones, 1e-12).values(), 1e-12)
    stored |= {
        "probabilities": probabilities[0],
        "labels": labels[0],
        "groups": torch.arange(len(sizes)).repeat_interleave(sizes),
        "grouped_auc": (of_groups["auc_sum"] / of_groups["num_samples"]).float(),
        "normalized_entropy": entropy.float(),
    }
    return {f"metrics.{name}": x for name, x in stored.items()}


torch.manual_seed(0)
count = sum(LENGTHS)
batch = {
    "lengths": torch.tensor(LENGTHS),
    "items": torch.randint(ITEMS, (count,)),
    "times": 1_700_000_000 + (3 ** torch.randint(10, (count,)) - 1).cumsum(0),
    "targets": torch.randint(ITEMS, (count,)),
    "negatives": torch.randint(ITEMS, (7,)),
    "log_q": torch.rand(ITEMS).softmax(0).log(),
}
recorded = record_model("sasrec", batch) | record_model("hstu", batch) | record_target_attention() | record_metrics()
save_file(batch | recorded, sys.argv[1])
