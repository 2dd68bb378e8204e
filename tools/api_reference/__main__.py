"""Writes docs/api from the headers' comments and the Python package's docstrings.

Run it from the repository's root, as `python3 -B -m tools.api_reference`. It installs Doxygen and the formatters,
pinned, outside the checkout.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from ..markdown_links import ROOT, headings
from .declarations import cpp_pages
from .docstrings import python_pages
from .doxygen import read_headers
from .page import GENERATED, Page

INTRODUCTION = """\
Every public name, by topic. The [guides](../../README.md#manual) have the examples.

In C++, include one of [the top-level headers](../install.md#headers), and not the source file that an entry links to:
names may move between those. `B` is always a backend, `Cpu` or `Cuda`. A type shown as `unspecified` is
internal: hold it in `auto`. [What is public](../architecture.md#what-is-public) says what later releases keep."""


def installed(packages: str, program: str) -> Path:
    prefix = subprocess.check_output([ROOT / "third_party/install", packages], text=True).strip()
    return Path(prefix) / "bin" / program


def index(pages: list[Page]) -> str:
    parts = ["# API reference", GENERATED, INTRODUCTION]
    for page in pages:
        names = sorted(list(headings(page.markdown()).items())[1:], key=lambda item: item[1].lower())
        links = [f"[{name.replace('jagrec::', '')}]({page.file}#{anchor})" for anchor, name in names]
        parts += [f"## [{page.title}]({page.file})", ",\n".join(links)]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -B -m tools.api_reference", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if docs/api is out of date")
    check = parser.parse_args().check

    headers = read_headers(ROOT, installed("docs", "doxygen"))
    pages = python_pages(ROOT, installed("lint", "ruff")) + cpp_pages(headers, ROOT, installed("lint", "clang-format"))
    wanted = {"README.md": index(pages)} | {page.file: page.markdown() for page in pages}

    folder = ROOT / "docs/api"
    present = {path.name: path.read_text() for path in folder.glob("*.md")}
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if check and stale:
        sys.exit(f"out of date in docs/api: {', '.join(stale)}\nrun: {parser.prog}")
    folder.mkdir(exist_ok=True)
    for name in stale:
        if name in wanted:
            (folder / name).write_text(wanted[name])
        else:
            (folder / name).unlink()


if __name__ == "__main__":
    main()
