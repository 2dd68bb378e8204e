"""The `jagrec` command: its options, and how it reports errors."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import _native
from .._deltas import compact
from .._error import Error
from .._files import is_archive, open_model
from .._quantize import DENSE_FORMATS, FORMATS, quantize
from .bench import bench
from .describe import inspect
from .score import score

_MODELS = "a model file, a .pt2 archive, or a folder of versions for its newest"


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    options = _make_parser().parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # A reader such as `head` has seen enough. Python would try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError, MemoryError) as error:
        print(f"jagrec: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _verify(options: argparse.Namespace) -> None:
    runner = _native.Runner(open_model(options.model), 1)
    if is_archive(options.model):
        print(f"{options.model}: the archive imports and compiles; it has no reference request to replay")
        return
    if os.path.isdir(options.model):
        print(f"{options.model}: the newest version compiles, and the checksums of its base and deltas match")
        return
    with open(options.model, "rb") as file:
        has_checksums = b'"jagrec.tensor_checksums":' in file.read(int.from_bytes(file.read(8), "little"))
    checked = "the checksums match" if has_checksums else "it has no checksums"
    if _native.read_reference(options.model) is None:
        print(f"{options.model}: the model compiles, and {checked}; it has no reference request to replay")
        return
    difference = runner.verify(options.model, options.tolerance)
    print(f"{options.model}: {checked}, and the reference request's scores differ by at most {difference:.2g}")


def _quantize(options: argparse.Namespace) -> None:
    tables, dense = _formats("--tables", options.tables), _formats("--dense", options.dense)
    print(quantize(options.source, options.target, tables, dense))


def _compact(options: argparse.Namespace) -> None:
    print(f"{options.folder}: version {compact(options.folder)} is now a base")


def _formats(option: str, given: list[str]) -> dict[str, str]:
    pairs = [(name or "*", chosen) for name, _, chosen in (each.rpartition("=") for each in given)]
    formats = dict(pairs)
    for name, chosen in pairs:
        if formats[name] != chosen:
            which = "" if name == "*" else f" for {name}"
            raise Error(f"quantize: expected one {option} format{which}, got {chosen} and {formats[name]}")
    return formats


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text}")
    return int(text)


def _amount(text: str) -> float:
    try:
        if 0 <= float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of 0 or more, got {text}")


def _make_parser() -> argparse.ArgumentParser:
    description = "Works on any model file, .pt2 archive or folder of versions."
    parser = argparse.ArgumentParser(prog="jagrec", description=description)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(name: str, summary: str, model: str = "model", kinds: str = _MODELS) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.add_argument(model, help=kinds)
        return command

    def add_run_options(command: argparse.ArgumentParser) -> None:
        command.add_argument(
            "--input",
            action="append",
            default=[],
            metavar="NAME=COLUMN,...",
            help="a key's column, or a tensor's columns, which may be like 'count_*' (default: its own name)",
        )
        command.add_argument("--threads", type=_count, default=1, help="threads that share each op (default: 1)")

    command = add_command("inspect", "print a model's inputs, outputs, tables and layers")
    command.add_argument(
        "--shared",
        action="append",
        metavar="NAME,...",
        help="show what runs once if candidates share these keys and tensors, which may be like 'user_*' "
        "(default: those that the reference request shares)",
    )
    command.add_argument("--graph", action="store_true", help="print every node too")
    command.add_argument("--picture", metavar="FILE", help="draw the graph in a .dot file, or with Graphviz a .svg")
    command.set_defaults(run=inspect)

    command = add_command("verify", "check a file's checksums, and replay its reference request")
    command.add_argument("--tolerance", type=_amount, default=1e-5, help="of |a - b| / (1 + |b|) (default: 1e-5)")
    command.set_defaults(run=_verify)

    command = add_command("quantize", "write a model file with smaller tables or layers", model="source")
    command.add_argument("target", help="the model file to write, which may be the source")
    command.add_argument(
        "--tables",
        action="append",
        default=[],
        metavar="[NAME=]FORMAT",
        help=f"{', '.join(FORMATS)}: for every table, or for the one of this name or path (default: as they are)",
    )
    command.add_argument(
        "--dense",
        action="append",
        default=[],
        metavar="[PATH=]FORMAT",
        help=f"{', '.join(DENSE_FORMATS)}: likewise, for the linear layers",
    )
    command.set_defaults(run=_quantize)

    command = add_command("compact", "write a folder's newest version as a base", "folder", "a base and its deltas")
    command.set_defaults(run=_compact)

    command = add_command("score", "score each row of a Parquet or Arrow file")
    command.add_argument("data", help="a Parquet file or folder, or an Arrow IPC file, with a row for each sample")
    command.add_argument("output", help="the .parquet or .arrow file to write")
    command.add_argument("--keep", action="append", default=[], metavar="COLUMN,...", help="columns to copy over")
    command.add_argument("--batch", type=_count, default=4096, help="rows in each call (default: 4096)")
    add_run_options(command)
    command.set_defaults(run=score)

    command = add_command("bench", "time a model, and each of its steps")
    command.add_argument("--data", metavar="FILE", help="as for score (default: the reference request, or random ids)")
    command.add_argument(
        "--batch", type=_count, help="samples in each request (default: the reference's, or the fewest)"
    )
    command.add_argument("--seconds", type=_amount, default=2.0, help="how long to run (default: 2)")
    add_run_options(command)
    command.set_defaults(run=bench)
    return parser
