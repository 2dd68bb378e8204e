"""usage: MOVIELENS=FOLDER PYTHONPATH=examples/models next_item_twin.py hstu|sasrec SEED

What examples/next_item does by default, in PyTorch: the same model, split and training.
"""

# mypy: disable-error-code="import-not-found"

import math
import sys

import torch
from sequence_models import SequenceModel

from movielens import read_histories
from sequence_peers import Histories, by_history, next_item_loss

EPOCHS, BATCH_SIZE, LEARNING_RATE, NEGATIVES, MAX_LENGTH = 60, 32, 0.003, 512, 200
TABLE_LEARNING_RATE = 4 * LEARNING_RATE


def _as_batch(histories: list[torch.Tensor]) -> Histories:
    items, times = torch.cat(histories).unbind(1)
    return Histories(items, times, torch.tensor([len(own) for own in histories]))


def _train(model: SequenceModel, users: list[torch.Tensor]) -> None:
    pieces = [
        user[max(end - MAX_LENGTH - 1, 0) : end] for user in users for end in range(len(user) - 1, 1, -MAX_LENGTH)
    ]
    steps = EPOCHS * math.ceil(len(pieces) / BATCH_SIZE)
    warm_up = steps // 20

    def factor(step: int) -> float:
        if step < warm_up:
            return (step + 1) / warm_up
        return (1 + math.cos(math.pi * (step - warm_up) / (steps + 1 - warm_up))) / 2

    others = [parameter for parameter in model.parameters() if parameter is not model.table]
    groups = [{"params": others}, {"params": [model.table], "lr": TABLE_LEARNING_RATE}]
    optimizer = torch.optim.Adam(groups, LEARNING_RATE, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for _ in range(EPOCHS):
        for chosen in torch.randperm(len(pieces)).split(BATCH_SIZE):
            own = [pieces[i] for i in chosen]
            states = by_history(model, _as_batch([piece[:-1] for piece in own]))
            targets = torch.cat([piece[1:, 0] for piece in own])
            optimizer.zero_grad()
            next_item_loss(model, states, targets, torch.randint(len(model.table), (NEGATIVES,))).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()


def main() -> None:
    torch.manual_seed(int(sys.argv[2]))
    users, films = read_histories()
    model = SequenceModel(sys.argv[1], films, max_length=MAX_LENGTH)
    _train(model, users)
    batch = _as_batch([user[:-1][-MAX_LENGTH:] for user in users])
    with torch.no_grad():
        scores = by_history(model.eval(), batch)[batch.offsets[1:] - 1] @ model.table.T
    for own, user in zip(scores, users, strict=True):
        own[user[:-1, 0]] = -math.inf
    found = scores.topk(10).indices == torch.stack([user[-1, :1] for user in users])
    gains = found / torch.arange(2, 12).log2()
    print(f"{sys.argv[1]}: hr@10={found.sum() / len(users):.4f} ndcg@10={gains.sum() / len(users):.4f}")


if __name__ == "__main__":
    main()
