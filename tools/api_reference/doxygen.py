"""Runs Doxygen on the headers, and gives its XML.

The comments are Markdown, in which Doxygen would find commands and tags (`feature@table`, `Linear<B>`). So it reads a
copy of the headers with a number in place of each comment, and only decides which declaration has which.
"""

import re
import subprocess
import tempfile
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

SETTINGS = """
INPUT = include
INCLUDE_PATH = include
STRIP_FROM_PATH = .
RECURSIVE = YES
FILE_PATTERNS = *.hpp *.cuh *.h
EXTENSION_MAPPING = cuh=C++
EXTRACT_ALL = YES
MACRO_EXPANSION = YES
PREDEFINED = JAGREC_FIELDS(...)= JAGREC_PRECOMPILED(...)= JAGREC_INLINE= JAGREC_HOST_DEVICE=
GENERATE_HTML = NO
GENERATE_LATEX = NO
GENERATE_XML = YES
XML_PROGRAMLISTING = NO
HAVE_DOT = NO
QUIET = YES
WARNINGS = NO
WARN_IF_DOC_ERROR = NO
"""


def text_of(element: Element | None) -> str:
    return "" if element is None else " ".join("".join(element.itertext()).split())


@dataclass
class Headers:
    """Each namespace, class, concept and file, by Doxygen's id."""

    compounds: dict[str, Element] = field(default_factory=dict)
    comments: list[str] = field(default_factory=list)

    def comment(self, element: Element) -> str:
        described = text_of(element.find("briefdescription")) + text_of(element.find("detaileddescription"))
        numbers = re.findall(r"COMMENT(\d+)", described)
        return "\n\n".join(dict.fromkeys(self.comments[int(number)] for number in numbers))

    def number(self, comment: str) -> str:
        self.comments.append(textwrap.dedent(comment).strip("\n").rstrip())
        return f"COMMENT{len(self.comments) - 1}"

    def numbered_cpp(self, source: str) -> str:
        def block(found: re.Match[str]) -> str:
            return f"/// {self.number(re.sub(r'(?m)^ *///', '', found[0]))}" + "\n" * found[0].count("\n")

        source = re.sub(r"///<(.*)", lambda found: f"///< {self.number(found[1])}", source)
        source = re.sub(r"(?m)^ *// clang-format o.*\n", "", source)
        return re.sub(r"(?m)(?:^ *///(?!<).*\n)+", block, source)

    def numbered_c(self, source: str) -> str:
        """C99 has plain comments. One describes the line that it ends, or else the declaration just below it."""

        def comment(found: re.Match[str]) -> str:
            code, words, following = found.groups()
            number = self.number(re.sub(r"\n *\*? ?", "\n", words.strip()))
            if code.strip():
                return f"{code} ///< {number}"
            return "" if following in ("\n", "#") else f"/// {number}"

        return re.sub(r"(?m)^([^\n/]*)/\*([\s\S]*?)\*/(?=\n([\s\S]))", comment, source)


def read_headers(root: Path, doxygen: Path) -> Headers:
    headers = Headers()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path in sorted(filter(Path.is_file, (root / "include").rglob("*"))):
            numbered = headers.numbered_c if path.suffix == ".h" else headers.numbered_cpp
            copy = folder / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(numbered(path.read_text()))
        subprocess.run([doxygen, "-"], input=SETTINGS, text=True, cwd=folder, check=True)
        for path in sorted((folder / "xml").glob("*.xml")):
            for compound in ElementTree.parse(path).iterfind("compounddef"):
                headers.compounds[compound.attrib["id"]] = compound
    return headers
