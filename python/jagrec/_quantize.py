"""Writes a model file with smaller tables or layers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import _native
from ._compare import compare_parts
from ._error import Error
from ._files import Interface, bytes_of, expect_path, layers_of, open_model, read_reference, tables_of
from ._ports import Layer, Table
from ._values import Parts

FORMATS = ("int8", "int4", "fp16", "bf16", "fp32", "int8_fp32_scale")
DENSE_FORMATS = ("int8", "bf16", "fp32")


@dataclass(frozen=True)
class QuantizeReport:
    """What `quantize` did. Print it for a summary."""

    __module__ = "jagrec"

    converted: dict[str, str]
    """The new format of each table and layer that has one, by path."""
    left_alone: dict[str, str]
    """By path, why a weight does not have the format that was asked for."""
    source_bytes: int
    target_bytes: int
    score_change: float | None
    """The largest |new - old| / (1 + |old|) on the reference request. None if the source has none."""
    converted_layers: int
    """How many of `converted` are linear layers."""

    def __str__(self) -> str:
        counts = {"table": len(self.converted) - self.converted_layers, "layer": self.converted_layers}
        what = " and ".join(f"{count} {kind}{'' if count == 1 else 's'}" for kind, count in counts.items() if count)
        sizes = f"{format_bytes(self.source_bytes)} to {format_bytes(self.target_bytes)}"
        lines = [f"converted {what or 'nothing'}: the file went from {sizes}"]
        lines += [f"left {path} as it was: {reason}" for path, reason in self.left_alone.items()]
        if self.score_change is not None:
            lines.append(f"the reference request's scores changed by at most {self.score_change:.2g}")
        return "\n".join(lines)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def quantize(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    tables: str | Mapping[str, str] | None = None,
    dense: str | Mapping[str, str] | None = None,
) -> QuantizeReport:
    """Writes `source`, which is anything that `load` opens, as the model file `target`, which may be the same file.

    `tables` is "int8", "int4", "fp16", "bf16" or "fp32", and `dense`, for the linear layers, "int8", "bf16" or "fp32".
    Either may be a dict of those by name or path, with "*" for the rest: `dense={"*": "int8", "bottom.0": "fp32"}`. An
    argument that is left out changes nothing.

    A weight stays as it is if anything but its lookups or products reads it. So does a table that would not get
    smaller, and a layer with one output that is not named. The report says so. Any reference request is kept, with the
    new model's scores if a weight changed.
    """
    expect_path("quantize", target)
    model = open_model(source)
    source_bytes = bytes_of(source)
    old_tables, old_layers = tables_of(model), layers_of(model)
    table_formats = _choose_formats("table", old_tables, tables, FORMATS)
    layer_formats = _choose_formats("layer", old_layers, dense, DENSE_FORMATS)
    quantized = model.quantized([each.format for each in table_formats + layer_formats])

    old_weights: list[Table | Layer] = [*old_tables, *old_layers]
    new_weights: list[Table | Layer] = [*layers_of(quantized), *tables_of(quantized)]
    now = {each.path: each.format for each in new_weights}
    converted, left_alone = {}, {}
    for old, choice in zip(old_weights, table_formats + layer_formats, strict=True):
        if now[old.path] != old.format:
            converted[old.path] = now[old.path]
        elif choice.wanted != old.format:
            left_alone[old.path] = _reason_to_leave(old, choice)

    reference = read_reference(source, Interface(model))
    score_change = None if reference is None else 0.0
    if reference is not None and converted:
        inputs, old_scores = reference
        new_scores: list[Parts | None] = list(_native.Runner(quantized, 1).run(inputs))
        pairs = zip(new_scores, old_scores, strict=True)
        score_change = max((compare_parts(new, old) for new, old in pairs if new and old), default=0.0)
        reference = (inputs, new_scores)
    quantized.save(target, reference, None)
    layers = sum(each.path in converted for each in old_layers)
    return QuantizeReport(converted, left_alone, source_bytes, os.path.getsize(target), score_change, layers)


class _Choice(NamedTuple):
    wanted: str
    format: str
    """What it gets, if it can be converted."""


def _choose_formats(
    kind: str, weights: Sequence[Table | Layer], wanted: str | Mapping[str, str] | None, formats: Sequence[str]
) -> list[_Choice]:
    """One for each weight. Its path, with or without ".weight", counts before its name."""
    by_label = {} if wanted is None else wanted if isinstance(wanted, Mapping) else {"*": wanted}
    for each in by_label.values():
        if each not in formats:
            raise Error(f"quantize: expected a {kind} format among {', '.join(formats)}, got {each!r}")
    labels = [
        [each.path, each.path.removesuffix(".weight"), *(each.names if isinstance(each, Table) else [])]
        for each in weights
    ]
    unknown = by_label.keys() - {"*", *(label for own in labels for label in own)}
    if unknown:
        known = ", ".join(own[2] if len(own) > 2 else own[0] for own in labels)
        raise Error(f"quantize: expected the names or paths of {kind}s, got {sorted(unknown, key=str)}; have {known}")

    choices = []
    for weight, own in zip(weights, labels, strict=True):
        named = next((by_label[label] for label in own if label in by_label), None)
        rest = by_label.get("*", weight.format)
        is_kept = isinstance(weight, Layer) and weight.out_features == 1 and rest != "fp32"
        choices.append(_Choice(named or rest, named or (weight.format if is_kept else rest)))
    return choices


def _reason_to_leave(weight: Table | Layer, choice: _Choice) -> str:
    if weight.other_reader:
        return f"{weight.other_reader} also reads it"
    if isinstance(weight, Table):
        return f"{choice.wanted} is no smaller than {weight.format}"
    if choice.format != choice.wanted:
        return "with one output, it would get no faster"
    return f"{choice.wanted} cannot take {weight.in_features} inputs"
