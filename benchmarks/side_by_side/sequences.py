"""SASRec and HSTU, in serving and in training, against their padded twins.

The histories are MovieLens's, from the folder that MOVIELENS names.
"""

# mypy: disable-error-code="import-not-found", allow-subclassing-any

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import native
import torch
from native_contest import Peer, cpu_of
from sequence_models import SequenceModel

import jagrec
from contest import THREADS, Row, Setting, compare, expect_agreement
from movielens import read_histories
from sequence_peers import Histories, by_history, next_item_loss, padded, padded_attention, servers

ARCHITECTURES = ("sasrec", "hstu")
SERVED_USERS, TRAINED_USERS = 64, 32
LEARNING_RATE = 1e-3


def _batch(users: int, cap: int, is_equal: bool = False) -> tuple[Histories, int]:
    """The last `cap` ratings of users who are evenly spaced by their number of ratings, and the number of films."""
    histories, films = read_histories()
    histories = sorted((own for own in histories if not is_equal or len(own) >= cap), key=len)
    chosen = [histories[(2 * i + 1) * len(histories) // (2 * users)][-cap:] for i in range(users)]
    chosen = [chosen[i] for i in torch.randperm(users, generator=torch.Generator().manual_seed(0))]
    ratings = torch.cat(chosen)
    return Histories(ratings[:, 0].clone(), ratings[:, 1].clone(), torch.tensor([len(own) for own in chosen])), films


def _twins(architecture: str, batch: Histories, films: int, cap: int, dropout: float) -> tuple[Any, SequenceModel]:
    lists = [values.tolist() for values in (batch.items, batch.times, batch.lengths)]
    workload = native.SequenceWorkload(architecture, films, cap, dropout, *lists)
    model = SequenceModel(architecture, films, max_length=cap, dropout=dropout)
    model.load_state_dict({name: torch.tensor(array) for name, array in native.sequence_weights(workload).items()})
    return workload, model


class _Masked(torch.nn.Module):
    """A padded model whose states beyond each history are zeros, as a user would export it."""

    def __init__(self, model: SequenceModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, items: torch.Tensor, times: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        return self.model(items, times) * (torch.arange(items.size(1)) < lengths.unsqueeze(1)).unsqueeze(2)


def _exported(model: SequenceModel, batch: Histories, threads: int) -> Callable[[], Any]:
    arguments = batch.padded_items, batch.padded_times, batch.lengths
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.safetensors"
        jagrec.export(_Masked(model).eval(), tuple(each[:5] for each in arguments), file)
        program = jagrec.load(file, threads)
    return lambda: torch.from_numpy(program(*arguments))


def _server(run: Callable[[], Any], batch: Histories) -> Peer:
    def states(result: torch.Tensor) -> list[torch.Tensor]:
        return [result if result.dim() == 2 else result.flatten(0, 1)[batch.places]]

    return Peer(lambda _: run(), unread=states)


def measure_serving() -> Iterator[Row]:
    cases = {"up to 200": (200, False), "up to 1,000": (1000, False), "all 200": (200, True)}
    for architecture, (case, (cap, is_equal)), threads in product(ARCHITECTURES, cases.items(), THREADS):
        batch, films = _batch(SERVED_USERS, cap, is_equal)
        workload, model = _twins(architecture, batch, films, cap, dropout=0)
        ours = native.sequence_serve(workload, cpu_of(threads))
        model.eval()
        with torch.no_grad():
            peers = {name: [_server(run, batch) for run in settings] for name, settings in servers(model, batch)}
            peers["jagrec, exported"] = [_server(_exported(model, batch, threads), batch)]
            expect_agreement(ours, [peer for settings in peers.values() for peer in settings])
            rows = compare(Setting("encode", f"{architecture}, {case}", "fp32", None, threads), ours, peers, rounds=7)
        yield from (replace(row, details={"our_ms": round(row.our_seconds * 1e3, 1)}) for row in rows)


def _trainer(model: SequenceModel, states: Callable[..., Any], batch: Histories, *labels: torch.Tensor) -> Peer:
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)

    def step(_turn: int) -> torch.Tensor:
        optimizer.zero_grad()
        loss = next_item_loss(model, states(model, batch), *labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        return loss

    return Peer(step, unread=lambda loss: [loss])


def _training_contest(
    architecture: str, negatives: int, dropout: float, threads: int
) -> tuple[Any, dict[str, list[Peer]]]:
    batch, films = _batch(TRAINED_USERS, 200)
    labels = batch.items.roll(-1), torch.randint(films, (negatives,))
    workload, _ = _twins(architecture, batch, films, 200, dropout)
    ours = native.sequence_train(workload, *(own.tolist() for own in labels), LEARNING_RATE, cpu_of(threads))
    ways = {"PyTorch, padded": [padded, padded_attention], "PyTorch, by history": [by_history]}
    return ours, {
        name: [_trainer(_twins(architecture, batch, films, 200, dropout)[1], way, batch, *labels) for way in own]
        for name, own in ways.items()
    }


def measure_training() -> Iterator[Row]:
    for architecture, (loss, negatives), threads in product(
        ARCHITECTURES, {"sampled": 512, "full": 0}.items(), THREADS
    ):
        ours, peers = _training_contest(architecture, negatives, 0, threads)
        for _ in range(2):  # Without dropout, the first steps' losses are the same.
            expect_agreement(ours, [peer for settings in peers.values() for peer in settings], tolerance=1e-4)
        ours, peers = _training_contest(architecture, negatives, 0.2, threads)
        rows = compare(
            Setting("next_item", f"{architecture}, {loss} softmax", "fp32", None, threads), ours, peers, rounds=7
        )
        yield from (replace(row, details={"our_ms": round(row.our_seconds * 1e3, 1)}) for row in rows)
