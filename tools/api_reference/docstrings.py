"""Reads the public names of the Python package from its source, so that nothing has to be built or imported."""

import ast
import copy
import subprocess
from collections.abc import Iterator
from pathlib import Path

from .page import Entry, Page, as_markdown, fenced

Function = ast.FunctionDef | ast.AsyncFunctionDef


def definitions(module: Path, name: str) -> Iterator[tuple[Path, Function | ast.ClassDef]]:
    """Where `name` is defined, following the package's own imports. A function has one for each overload."""
    tree = ast.parse(module.read_text())
    for node in tree.body:
        if isinstance(node, Function | ast.ClassDef) and node.name == name:
            yield module, node
    for statement in ast.walk(tree):
        if isinstance(statement, ast.ImportFrom) and statement.module:
            package = module.parents[statement.level - 1] if statement.level else package_of(module).parent
            stem = package.joinpath(*statement.module.split("."))
            sources = [stem.with_suffix(".pyi"), stem.with_suffix(".py"), stem / "__init__.py"]
            source = next(filter(Path.exists, sources), None)
            for alias in statement.names:
                if source and (alias.asname or alias.name) == name:
                    yield from definitions(source, alias.name)


def package_of(module: Path) -> Path:
    return next(folder for folder in module.parents if not (folder.parent / "__init__.py").exists())


def is_private(name: str) -> bool:
    return name.startswith("_") and name not in ("__init__", "__call__", "__getitem__")


def declaration(node: Function | ast.ClassDef, ruff: Path) -> str:
    """As in a stub file: a function without its body, or a class with only its fields."""
    stub = copy.copy(node)
    stub.body = []
    if isinstance(stub, ast.ClassDef):
        stub.bases = [base for base in stub.bases if not is_private(ast.unparse(base))]
        stub.body = [
            each for each in node.body if isinstance(each, ast.AnnAssign) and not is_private(ast.unparse(each))
        ]
    stub.body = stub.body or [ast.Expr(ast.Constant(...))]
    command = [str(ruff), "format", "--isolated", "--no-cache", "--line-length=120", "--stdin-filename=stub.pyi"]
    return subprocess.check_output(command, input=ast.unparse(stub), text=True)


def methods(module: Path, node: ast.ClassDef) -> list[Function]:
    """The public ones, after those that it inherits from a private base and does not override."""
    own = [member for member in node.body if isinstance(member, Function) and not is_private(member.name)]
    inherited = [
        method
        for name in filter(is_private, map(ast.unparse, node.bases))
        for source, base in definitions(module, name)
        if isinstance(base, ast.ClassDef)
        for method in methods(source, base)
    ]
    return [method for method in inherited if all(method.name != each.name for each in own)] + own


def blocks(module: Path, node: Function | ast.ClassDef, ruff: Path) -> Iterator[str]:
    for each in [node, *methods(module, node)] if isinstance(node, ast.ClassDef) else [node]:
        yield fenced(declaration(each, ruff), "python")
        yield as_markdown(ast.get_docstring(each) or "")


def python_pages(root: Path, ruff: Path) -> list[Page]:
    """One page, of the functions and classes in the package's `__all__`."""
    package = root / "python/jagrec/__init__.py"
    if not package.exists():
        return []
    tree = ast.parse(package.read_text())
    names = next(
        ast.literal_eval(node.value)
        for node in tree.body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    entries = []
    for name in names:
        # A name that is imported lazily is also imported for type checkers, and so is found twice.
        found = {(path, node.lineno): node for path, node in definitions(package, name)}
        sources = sorted({path.relative_to(root).as_posix() for path, _ in found})
        if found:
            texts = [text for (path, _), node in found.items() for text in blocks(path, node, ruff)]
            entries.append(Entry(f"jagrec.{name}", sources, texts))
        elif not name.startswith("__"):
            raise SystemExit(f"{package}: expected a function or a class for {name} of __all__, and found none")
    return [Page("python.md", "Python", as_markdown(ast.get_docstring(tree) or ""), entries)]
