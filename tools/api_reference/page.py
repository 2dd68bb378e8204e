"""What the readers of C++ and of Python both give, and its Markdown."""

import re
import textwrap
from dataclasses import dataclass, field


@dataclass
class Entry:
    """A class, or all the overloads of a function."""

    name: str
    sources: list[str] = field(default_factory=list)
    blocks: list[str] = field(default_factory=list)


@dataclass
class Page:
    file: str
    title: str
    introduction: str
    entries: list[Entry]

    def markdown(self) -> str:
        parts = [f"# {self.title}", GENERATED, f"{self.introduction} [All topics](README.md).".strip()]
        for entry in self.entries:
            links = ", ".join(f"[{path.removeprefix('include/')}](../../{path})" for path in entry.sources)
            parts += [f"## `{entry.name}`", *filter(None, entry.blocks), f"Source: {links}"]
        return "\n\n".join(parts) + "\n"


GENERATED = "<!-- Generated from the comments and docstrings: python3 -B -m tools.api_reference -->"


def fenced(code: str, language: str) -> str:
    return f"```{language}\n{code.strip()}\n```"


def escaped(found: re.Match[str]) -> str:
    return found[0] if found[0].startswith("`") else "\\" + found[0]


def as_markdown(comment: str) -> str:
    """A comment's prose with HTML's brackets escaped, and its indented examples fenced."""
    paragraphs = []
    for paragraph in re.split(r"\n\n+", comment.strip("\n")):
        if paragraph.startswith("    "):
            paragraphs.append(f"```text\n{textwrap.dedent(paragraph)}\n```")
        elif ">>> " in paragraph or "\n    " in paragraph:
            paragraphs.append(f"```text\n{paragraph}\n```")
        else:
            paragraphs.append(re.sub(r"`+[^`]*`+|[<*]", escaped, paragraph))
    return "\n\n".join(paragraphs).replace("```\n\n```text\n", "\n")
