"""Reads the public names of the Python package from its source, so that nothing has to be built or imported."""

import ast
import copy
from collections.abc import Iterator
from pathlib import Path

from .page import Entry, Page, as_markdown, fenced

Function = ast.FunctionDef | ast.AsyncFunctionDef


def definitions(module: Path, name: str) -> Iterator[tuple[Path, ast.stmt]]:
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


def declaration(node: Function | ast.ClassDef) -> str:
    bare = copy.copy(node)
    bare.body = []
    if isinstance(bare, ast.ClassDef) and isinstance(node, ast.ClassDef):
        fields = [ast.unparse(field) for field in node.body if isinstance(field, ast.AnnAssign)]
        lines = [ast.unparse(bare), *(f"    {field}" for field in fields if not field.startswith("_"))]
        return "\n".join(lines).removesuffix(":")
    text = ast.unparse(bare).removesuffix(":")
    if isinstance(node, Function) and len(text) > 120:
        before, arguments, after = text.partition(ast.unparse(node.args))
        return f"{before}\n    {arguments}\n{after}"
    return text


def is_public(method: Function) -> bool:
    return not method.name.startswith("_") or method.name in ("__init__", "__call__", "__getitem__")


def blocks(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, Function | ast.ClassDef):
        yield fenced(declaration(node), "python")
        yield as_markdown(ast.get_docstring(node) or "")
    if isinstance(node, ast.ClassDef):
        for member in node.body:
            if isinstance(member, Function) and is_public(member):
                yield from blocks(member)


def python_pages(root: Path) -> list[Page]:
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
            entries.append(Entry(f"jagrec.{name}", sources, [text for node in found.values() for text in blocks(node)]))
        elif not name.startswith("__"):
            raise SystemExit(f"{package}: expected a function or a class for {name} of __all__, and found none")
    return [Page("python.md", "Python", as_markdown(ast.get_docstring(tree) or ""), entries)]
