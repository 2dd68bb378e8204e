"""What a model says of its inputs, outputs, tables, layers and id maps."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Port:
    """One tensor, jagged tensor or keyed batch among a model's arguments or in its result."""

    __module__ = "jagrec"

    name: str
    """Its path, such as "args.dense", "args.batch.ids" or "result.click"."""
    kind: str
    """One of "tensor", "JaggedTensor", "KeyedJaggedTensor" and "KeyedTensor"."""
    dtype: str
    """Of the tensor, or of the other kinds' values."""
    shape: tuple[int | str, ...]
    """Likewise. A size that is free is a string, such as "batch" or "?"."""
    is_weighted: bool
    keys: tuple[str, ...]
    widths: tuple[int, ...]
    """Of each key of a KeyedTensor, along `key_dim`."""
    key_dim: int
    required_keys: tuple[str, ...]
    """Those of an input's keys that a request must have."""
    is_optional: bool
    """Whether a request may leave this input out."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text

    @property
    def short_name(self) -> str:
        """Without "args." or "result."."""
        return self.name.partition(".")[2] or self.name


@dataclass(frozen=True)
class Table:
    """A weight that lookups read."""

    path: str
    names: list[str]
    """In each of TorchRec's collections that has it. A table of torch.nn has none."""
    keys: list[str]
    rows: int
    width: int
    format: str
    bytes: int
    other_reader: str
    """What else reads it, and so keeps it from being quantized."""


@dataclass(frozen=True)
class Layer:
    """A weight that linear layers read."""

    path: str
    in_features: int
    out_features: int
    format: str
    other_reader: str
    """What else reads it, and so keeps it from being quantized."""


@dataclass(frozen=True)
class IdMap:
    """What gives raw ids their rows in a table."""

    path: str
    """Of the weight that holds its ids."""
    keys: list[str]
    ids: int
    rows: int
    unknown_ids: str
    """What becomes of other ids: "shared_row" or "zeros"."""
    bytes: int
