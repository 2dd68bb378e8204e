"""Random inputs, and how TorchRec's values are written down."""

import random
from typing import Any

import torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

Case = dict[str, Any]

FORMS = ("fixed", "variable", "deduplicated")


def encode(value: object) -> object:
    """For json.dumps. A float is written with the fewest digits that give the same float32."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().flatten()
        data = [float(str(x)) for x in flat.float().numpy()] if flat.is_floating_point() else flat.tolist()
        return {"shape": list(value.shape), "data": data}
    if isinstance(value, JaggedTensor):
        return {"values": value.values(), "weights": value.weights_or_none(), "lengths": value.lengths()}
    if isinstance(value, KeyedJaggedTensor):
        inverse = value.inverse_indices_or_none()
        return {
            "keys": value.keys(),
            "values": value.values(),
            "weights": value.weights_or_none(),
            "lengths": value.lengths(),
            "strides": value.stride_per_key_per_rank() if value.variable_stride_per_key() else None,
            "inverse": inverse[1] if inverse else None,
        }
    if isinstance(value, KeyedTensor):
        return {
            "keys": value.keys(),
            "widths": value.length_per_key(),
            "values": value.values(),
            "key_dim": value.key_dim(),
        }
    raise TypeError(f"cannot record a {type(value)}")


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def gradient_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


class Draw(random.Random):
    """The inputs of one case. They follow from its kind and its number alone."""

    def __init__(self, kind: str, number: int) -> None:
        super().__init__(f"{kind} {number}")
        self.number = number

    def flag(self) -> bool:
        return self.random() < 0.5

    def floats(self, *shape: int) -> torch.Tensor:
        """Thousandths between -1 and 1: short to write, and not exact in binary."""
        count = torch.Size(shape).numel()
        return torch.tensor([self.randint(-1000, 1000) / 1000 for _ in range(count)]).reshape(shape)

    def ints(self, count: int, limit: int) -> torch.Tensor:
        return torch.tensor([self.randrange(limit) for _ in range(count)], dtype=torch.int64)

    def shuffled(self, items: list[str]) -> list[str]:
        return self.sample(items, len(items))

    def jagged(self, bags: int, row: tuple[int, ...] = (), weighted: bool = False) -> JaggedTensor:
        lengths = self.ints(bags, 5)
        total = int(lengths.sum())
        return JaggedTensor(self.floats(total, *row), self.floats(total) if weighted else None, lengths)

    def batch(
        self, keys: list[str], samples: int, form: str = "fixed", weighted: bool = False, rows: int = 5, ranks: int = 1
    ) -> KeyedJaggedTensor:
        """Ids below `rows`, in bags of up to 4."""
        strides = None if form == "fixed" else [[self.randint(1, 3) for _ in range(ranks)] for _ in keys]
        counts = [sum(row) for row in strides] if strides else [samples] * len(keys)
        lengths = self.ints(sum(counts), 5)
        total = int(lengths.sum())
        inverse = (keys, torch.stack([self.ints(samples, n) for n in counts])) if form == "deduplicated" else None
        return KeyedJaggedTensor(
            keys,
            self.ints(total, rows),
            self.floats(total) if weighted else None,
            lengths,
            stride_per_key_per_rank=strides,
            inverse_indices=inverse,
        )
