"""TorchRec's three sparse types, over NumPy arrays. They hold data, and a program checks it when it is called."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ._arrays import INT64, Array, as_sizes, offsets_of, to_numpy
from ._error import Error


class _Bags:
    """What the two jagged types share."""

    def __init__(self, values: Any, weights: Any = None, lengths: Any = None, offsets: Any = None) -> None:
        if lengths is None and offsets is None:
            raise Error(f"{type(self).__name__}: expected lengths or offsets, got neither")
        self._values = to_numpy(values)
        if self._values.ndim == 0:
            raise Error(f"{type(self).__name__}: expected an array of values, got one number")
        self._weights = None if weights is None else to_numpy(weights)
        self._lengths = None if lengths is None else as_sizes(lengths)
        self._offsets = None if offsets is None else as_sizes(offsets)
        if self._offsets is not None and self._offsets.size == 0:
            self._offsets = np.zeros(1, INT64)  # TorchRec's empty batch has none.

    def values(self) -> Array:
        """The values of all the bags, one bag after another."""
        return self._values

    def weights(self) -> Array:
        """A weight for each value. Raises if there are none."""
        if self._weights is None:
            raise Error(f"{type(self).__name__}: expected weights, got none")
        return self._weights

    def weights_or_none(self) -> Array | None:
        return self._weights

    def lengths(self) -> Array:
        """The number of values in each bag."""
        return np.diff(self.offsets()) if self._lengths is None else self._lengths

    def lengths_or_none(self) -> Array | None:
        return self._lengths

    def offsets(self) -> Array:
        """Where each bag starts, and then where the last ends."""
        return offsets_of(self.lengths()) if self._offsets is None else self._offsets

    def offsets_or_none(self) -> Array | None:
        return self._offsets

    def _describe(self) -> str:
        weights = "" if self._weights is None else f", weights={self._weights!r}"
        return f"values={self._values!r}{weights}, lengths={self.lengths()!r}"


class JaggedTensor(_Bags):
    """Bags of any length: `JaggedTensor(values=[7, 8, 9], lengths=[2, 0, 1])` is [7, 8], [], [9]."""

    __module__ = "jagrec"

    @staticmethod
    def from_dense(values: Iterable[Any], weights: Iterable[Any] | None = None) -> "JaggedTensor":
        """From a list of bags, each a list or an array."""
        joined, lengths = _join_bags(values)
        if weights is None:
            return JaggedTensor(joined, lengths=lengths)
        joined_weights, weight_counts = _join_bags(weights)
        if not np.array_equal(lengths, weight_counts):
            raise Error(f"JaggedTensor: expected a weight for each value, got {weight_counts} for bags of {lengths}")
        return JaggedTensor(joined, joined_weights, lengths)

    def to_dense(self) -> list[Array]:
        """A view of each bag."""
        offsets = self.offsets()
        return [self._values[begin:end] for begin, end in zip(offsets[:-1], offsets[1:], strict=True)]

    def to_padded_dense(self, desired_length: int | None = None, padding_value: float = 0.0) -> Array:
        """A row for each bag, cut or padded to one length: by default the longest bag's."""
        length = int(self.lengths().max(initial=0)) if desired_length is None else desired_length
        bags = self.to_dense()
        padded = np.full((len(bags), length, *self._values.shape[1:]), padding_value, self._values.dtype)
        for row, bag in zip(padded, bags, strict=True):
            row[: len(bag)] = bag[:length]
        return padded

    def __repr__(self) -> str:
        return f"JaggedTensor({self._describe()})"


class KeyedJaggedTensor(_Bags):
    """Bags for each key and each sample: all of the first key's, and then the next key's.

    `KeyedJaggedTensor(keys=["user", "item"], values=[3, 4, 7, 8, 9], lengths=[1, 1, 2, 1])` has two samples, whose
    items are [7, 8] and [9]. In a variable batch `stride_per_key_per_rank` says how many bags each key has, and
    `inverse_indices` is `(keys, matrix)`, which says for each key which bag each sample has.
    """

    __module__ = "jagrec"

    def __init__(
        self,
        keys: Sequence[str],
        values: Any,
        weights: Any = None,
        lengths: Any = None,
        offsets: Any = None,
        stride: int | None = None,
        stride_per_key_per_rank: Any = None,
        inverse_indices: tuple[Sequence[str], Any] | None = None,
    ) -> None:
        super().__init__(values, weights, lengths, offsets)
        self._keys = list(keys)
        self._strides = None if stride_per_key_per_rank is None else as_sizes(stride_per_key_per_rank)
        self._inverse = None if inverse_indices is None else (list(inverse_indices[0]), as_sizes(inverse_indices[1]))
        if stride is not None and self._keys and stride != self.stride():
            raise Error(f"KeyedJaggedTensor: expected the bags of {stride} samples, got those of {self.stride()}")

    @staticmethod
    def from_lengths_sync(
        keys: Sequence[str], values: Any, lengths: Any, weights: Any = None, **more: Any
    ) -> "KeyedJaggedTensor":
        return KeyedJaggedTensor(keys, values, weights, lengths=lengths, **more)

    @staticmethod
    def from_offsets_sync(
        keys: Sequence[str], values: Any, offsets: Any, weights: Any = None, **more: Any
    ) -> "KeyedJaggedTensor":
        return KeyedJaggedTensor(keys, values, weights, offsets=offsets, **more)

    @staticmethod
    def from_jt_dict(jt_dict: Mapping[str, JaggedTensor]) -> "KeyedJaggedTensor":
        """From each key's bags. Raises unless they all have as many, and either all or none have weights."""
        lengths = [bags.lengths() for bags in jt_dict.values()]
        weights = [bags.weights() for bags in jt_dict.values() if bags.weights_or_none() is not None]
        if len({len(each) for each in lengths}) > 1:
            counts = {key: len(each) for key, each in zip(jt_dict, lengths, strict=True)}
            raise Error(f"KeyedJaggedTensor: expected as many bags for each key, got {counts}")
        if 0 < len(weights) < len(jt_dict):
            raise Error("KeyedJaggedTensor: expected weights for every key or for none, got them for some")
        for key, bags in jt_dict.items():
            if bags.offsets()[0] != 0 or bags.offsets()[-1] != len(bags.values()):
                raise Error(f'KeyedJaggedTensor: expected the bags of "{key}" to hold its {len(bags.values())} values')
            if bags.weights_or_none() is not None and len(bags.weights()) != len(bags.values()):
                raise Error(f'KeyedJaggedTensor: expected a weight for each of the values of "{key}"')
        values = _concatenate([bags.values() for bags in jt_dict.values()])
        return KeyedJaggedTensor(
            list(jt_dict), values, _concatenate(weights) if weights else None, _concatenate(lengths)
        )

    def keys(self) -> list[str]:
        return self._keys

    def stride(self) -> int:
        """The number of samples."""
        return max(self.stride_per_key(), default=0) if self._inverse is None else int(self._inverse[1].shape[-1])

    def stride_per_key(self) -> list[int]:
        """The number of bags that each key has."""
        if self._strides is not None:
            return [int(stride) for stride in self._strides.sum(axis=1)]
        return [self.lengths().size // len(self._keys) for _ in self._keys]

    def stride_per_key_per_rank(self) -> list[list[int]]:
        """Empty unless the batch is variable."""
        return [] if self._strides is None else list(self._strides.tolist())

    def variable_stride_per_key(self) -> bool:
        return self._strides is not None

    def inverse_indices_or_none(self) -> tuple[list[str], Array] | None:
        return self._inverse

    def length_per_key(self) -> list[int]:
        """The number of values that each key has."""
        return [len(bags.values()) for bags in self._split()]

    def to_dict(self) -> dict[str, JaggedTensor]:
        return dict(zip(self._keys, self._split(), strict=True))

    def __getitem__(self, key: str) -> JaggedTensor:
        return self.to_dict()[key]

    def _split(self) -> list[JaggedTensor]:
        offsets = self.offsets()
        parts = []
        first = 0
        for stride in self.stride_per_key():
            own = offsets[first : first + stride + 1]
            weights = None if self._weights is None else self._weights[own[0] : own[-1]]
            parts.append(JaggedTensor(self._values[own[0] : own[-1]], weights, offsets=own - own[0]))
            first += stride
        return parts

    def __repr__(self) -> str:
        return f"KeyedJaggedTensor(keys={self._keys}, {self._describe()})"


class KeyedTensor:
    """A matrix whose columns, or with `key_dim=0` rows, are divided among keys."""

    __module__ = "jagrec"

    def __init__(self, keys: Sequence[str], length_per_key: Sequence[int], values: Any, key_dim: int = 1) -> None:
        self._keys = list(keys)
        self._length_per_key = list(length_per_key)
        self._values = to_numpy(values)
        self._key_dim = key_dim

    @staticmethod
    def from_tensor_list(keys: Sequence[str], tensors: Iterable[Any], key_dim: int = 1) -> "KeyedTensor":
        """From a matrix for each key."""
        arrays = [to_numpy(tensor) for tensor in tensors]
        try:
            values = np.concatenate(arrays, axis=key_dim)
        except ValueError as error:
            shapes = [array.shape for array in arrays]
            raise Error(f"KeyedTensor: expected matrices that join along axis {key_dim}, got {shapes}") from error
        return KeyedTensor(keys, [array.shape[key_dim] for array in arrays], values, key_dim)

    def keys(self) -> list[str]:
        return self._keys

    def values(self) -> Array:
        return self._values

    def key_dim(self) -> int:
        return self._key_dim

    def length_per_key(self) -> list[int]:
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        return [int(offset) for offset in offsets_of(np.array(self._length_per_key, INT64))]

    def to_dict(self) -> dict[str, Array]:
        """A view for each key."""
        return dict(zip(self._keys, np.split(self._values, self.offset_per_key()[1:], self._key_dim), strict=False))

    def __getitem__(self, key: str) -> Array:
        return self.to_dict()[key]

    def __repr__(self) -> str:
        return f"KeyedTensor(keys={self._keys}, length_per_key={self._length_per_key}, values={self._values!r})"


def _join_bags(bags: Any) -> tuple[Array, Array]:
    """The values and lengths of a list of bags. A number stands for a bag of one, and None for an empty bag."""
    if isinstance(bags, np.ndarray) and bags.dtype.kind == "O":
        bags = list(bags)
    if not isinstance(bags, list | tuple):
        rows = to_numpy(bags)
        if rows.ndim == 0:
            raise Error(f"expected a list of bags, got {type(bags).__name__}")
        length = 1 if rows.ndim == 1 else rows.shape[1]
        return rows.reshape(len(rows) * length, *rows.shape[2:]), np.full(len(rows), length, INT64)
    bags = [[] if bag is None else [bag] if type(bag) is int else bag for bag in bags]
    if all(type(bag) is list for bag in bags):
        return to_numpy([value for bag in bags for value in bag]), np.array([len(bag) for bag in bags], INT64)
    arrays = [np.atleast_1d(to_numpy(bag)) for bag in bags]
    return _concatenate(arrays), np.array([len(array) for array in arrays], INT64)


def _concatenate(arrays: list[Array]) -> Array:
    """An empty list is float64 to NumPy, which must not make floats of the others' ids."""
    filled = [array for array in arrays if len(array) > 0]
    if not filled:
        return arrays[0] if arrays else np.zeros(0, INT64)
    if len({array.shape[1:] for array in filled}) > 1:
        raise Error(f"expected values of one shape, got {sorted({array.shape[1:] for array in filled})}")
    return np.concatenate(filled)
