"""`jagrec inspect`."""

import argparse
import os
import shutil
import subprocess
from pathlib import Path

from .. import _native
from .._error import Error
from .._files import Interface, bytes_of, id_maps_of, layers_of, open_model, read_reference, tables_of
from .._ports import Port
from .._quantize import format_bytes
from .sharing import print_sharing
from .text import print_rows


def inspect(options: argparse.Namespace) -> None:
    model = open_model(options.model, verify_weights=False)
    if options.picture is not None:
        _draw(model, Path(options.picture))
    interface = Interface(model)
    tables = tables_of(model)
    reference = read_reference(options.model, interface)
    print(
        f"{options.model}: {format_bytes(bytes_of(options.model))}, {model.node_count()} nodes, "
        f"{len(model.parameters())} weights, {'a' if reference else 'no'} reference request"
    )
    if os.path.isdir(options.model):
        number, (_, *deltas) = _native.newest_version(options.model)
        print(f"version {number}, from a base and {len(deltas)} delta{'' if len(deltas) == 1 else 's'}")
    print("\ninputs", *map(_describe_input, interface.inputs), sep="\n  ")
    print("\noutputs", *interface.outputs, sep="\n  ")
    if tables:
        print(f"\ntables, {format_bytes(sum(table.bytes for table in tables))} in all")
        rows = [
            (
                each.path,
                each.rows,
                each.width,
                each.format,
                format_bytes(each.bytes),
                ", ".join(dict.fromkeys(each.keys)),
            )
            for each in tables
        ]
        print_rows([("path", "rows", "width", "format", "size", "keys"), *rows], "<>><><")
    if maps := id_maps_of(model):
        print(f"\nid maps, {format_bytes(sum(each.bytes for each in maps))} in all")
        contents = [
            (
                each.path.removesuffix(".id_table"),
                each.ids,
                each.rows,
                each.unknown_ids,
                format_bytes(each.bytes),
                ", ".join(each.keys),
            )
            for each in maps
        ]
        print_rows([("path", "ids", "rows", "unknown ids", "size", "keys"), *contents], "<>><><")
    if layers := layers_of(model):
        print("\nlinear layers")
        sizes = [(each.path, each.in_features, each.out_features, each.format) for each in layers]
        print_rows([("path", "in", "out", "format"), *sizes], "<>><")
    print_sharing(model, interface.inputs, options.shared, reference and reference[0])
    if options.graph:
        print(f"\n{model.graph_text()}")


def _describe_input(port: Port) -> str:
    unread = [key for key in port.keys if key not in port.required_keys]
    return f"{port}; it may lack {', '.join(unread)}" if unread else str(port)


def _draw(model: _native.Model, path: Path) -> None:
    picture = model.graph_dot().encode()
    if path.suffix not in (".dot", ".gv", ".svg"):
        raise Error(f"inspect: expected a picture whose name ends in .dot or .svg, got {path}")
    if path.suffix == ".svg":
        if shutil.which("dot") is None:
            raise Error("inspect: an .svg needs Graphviz's dot, which is not on PATH; install it, or write a .dot file")
        drawn = subprocess.run(["dot", "-Tsvg"], input=picture, capture_output=True, check=False)
        if drawn.returncode != 0:
            raise Error(f"inspect: Graphviz failed: {' '.join(drawn.stderr.decode(errors='replace').split())}")
        picture = drawn.stdout
    path.write_bytes(picture)
