"""Packed sequences, under a trace. They stay padded, and a recurrent layer keeps each sample's state past its end."""

# mypy: disable-error-code="import-not-found"

from typing import Any, NamedTuple

import torch
from torch import nn

from .patching import Patches
from .symbolic import replace_everywhere


class Padded(NamedTuple):
    """In place of a PackedSequence."""

    steps: torch.Tensor  # [steps, batch, ...]
    lengths: torch.Tensor


def keep_sequences_padded(patches: Patches, namespaces: list[dict[str, Any]]) -> None:
    replace_everywhere(patches, namespaces, nn.utils.rnn, "pack_padded_sequence", _pack)
    replace_everywhere(patches, namespaces, nn.utils.rnn, "pad_packed_sequence", _unpack)
    for kind in (nn.GRU, nn.LSTM, nn.RNN):
        patches.replace(kind, "forward", _run_layers)


def _pack(input: torch.Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Padded:
    return Padded(input.transpose(0, 1) if batch_first else input, torch.as_tensor(lengths).to(input.device).long())


def _is_within(sequence: Padded) -> torch.Tensor:
    steps = torch.arange(sequence.steps.size(0), device=sequence.steps.device)
    within = steps[:, None] < sequence.lengths
    return within[(..., *[None] * (sequence.steps.dim() - 2))]


def _unpack(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> Any:
    if not isinstance(sequence, Padded):
        return NotImplemented
    steps = sequence.steps.masked_fill(~_is_within(sequence), padding_value)
    if total_length is None:
        steps = steps.index_select(0, torch.arange(sequence.lengths.max().item(), device=steps.device))
    else:
        widths = (0, 0) * (steps.dim() - 1) + (0, total_length - steps.size(0))
        steps = nn.functional.pad(steps, widths, value=padding_value)
    return steps.transpose(0, 1) if batch_first else steps, sequence.lengths


def _run_layers(module: Any, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, Padded):
        return NotImplemented
    x, within = input.steps, _is_within(input)
    is_lstm = module.mode == "LSTM"
    cell = getattr(torch, f"{module.mode.lower()}_cell")
    directions = 2 if module.bidirectional else 1
    zeros = x.new_zeros(module.num_layers * directions, x.size(1), module.hidden_size)
    first_states = (zeros,) * (1 + is_lstm) if hx is None else hx if is_lstm else (hx,)

    last_states, sides = [], []
    for number, weights in enumerate(module.all_weights):
        state = [each[number] for each in first_states]
        outputs = {}
        for step in range(x.size(0))[:: -1 if number % directions else 1]:
            new = cell(x[step], state, *weights) if is_lstm else [cell(x[step], state[0], *weights)]
            state = [torch.where(within[step], *pair) for pair in zip(new, state, strict=True)]
            outputs[step] = state[0]
        last_states.append(state)
        sides.append(torch.stack([outputs[step] for step in sorted(outputs)]))
        if len(sides) == directions:
            x, sides = torch.cat(sides, dim=-1), []
    last = tuple(torch.stack(each) for each in zip(*last_states, strict=True))
    return Padded(x, input.lengths), last if is_lstm else last[0]
