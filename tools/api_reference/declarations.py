"""Turns Doxygen's XML into a page for each topic, with the public names alone."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

from .doxygen import Headers, text_of
from .page import Entry, Page, as_markdown, fenced

# A folder or header of include/jagrec, its page's title, and the guide to it. Any other gets a page under its own name.
TOPICS = {
    "runtime": ("Compiling and running", "serving.md"),
    "pt2": ("Importing .pt2 archives", "pt2.md"),
    "deploy": ("Verifying and quantizing a model file", "model-file.md"),
    "io": ("Model files and state dicts", "model-file.md"),
    "core": ("Tensors, shapes and errors", "sparse.md"),
    "sparse": ("Jagged and keyed tensors", "sparse.md"),
    "nn": ("Modules", "embeddings.md"),
    "ops": ("Functions, table configs and update rules", "dense.md"),
    "models": ("DLRM", "state-dicts.md"),
    "pytree": ("Pytrees", "graphs.md"),
    "graph": ("Tracing, graphs and custom ops", "graphs.md"),
    "passes": ("Graph passes", "export.md"),
    "train": ("Training", "training.md"),
    "dist": ("Sharding", "sharding.md"),
    "cuda": ("CUDA", "cuda.md"),
    "interop": ("Arrow, DLPack, Eigen and leaf ops", "leaves.md"),
    "datasets": ("Criteo and MovieLens readers", "dlrm.md"),
    "jagrec": ("C", "c-api.md"),
}

CLASSES = ("class", "struct", "union")
# What the C++ of one declaration is set between, while clang-format lays out all of them at once.
SEPARATOR = "\n\n// ----\n\n"


@dataclass
class Declaration:
    name: str
    element: Element
    code: str


def place(element: Element) -> tuple[str, int]:
    location = element.find("location")
    assert location is not None
    return location.get("declfile") or location.attrib["file"], int(location.get("declline") or location.attrib["line"])


def is_internal(text: str) -> bool:
    return re.search(r"\bdetail\b", text) is not None


def without_internal_types(code: str) -> str:
    """With `unspecified` in place of each, and of its template arguments."""
    while found := re.search(r"(typename )?(jagrec::)?detail(::\w+)+", code):
        end, depth = found.end(), 0
        while depth or code[end : end + 1] == "<":
            depth += (code[end] == "<") - (code[end] == ">")
            end += 1
        code = f"{code[: found.start()]}unspecified{code[end:]}"
    return code


def template_head(element: Element) -> str:
    """Without the constraints that name an internal concept."""
    parameters = []
    for parameter in element.iterfind("templateparamlist/param"):
        kind = re.sub(r"^detail::\w+", "class", text_of(parameter.find("type")))
        default = text_of(parameter.find("defval"))
        parameters.append(f"{kind} {text_of(parameter.find('declname'))}" + (f" = {default}" if default else ""))
    requires = text_of(element.find("requiresclause"))
    constraint = f" requires {requires}" if requires and not is_internal(requires) else ""
    return f"template <{', '.join(parameters)}>{constraint}\n" if parameters else ""


def commented(comment: str, code: str) -> str:
    return "".join(f"/// {line}".rstrip() + "\n" for line in comment.splitlines()) + code


def member_code(headers: Headers, member: Element) -> str:
    """The declaration of anything but a class, or nothing if it is not public."""
    kind = member.attrib["kind"]
    name, result, arguments, value = (
        text_of(member.find(tag)) for tag in ("name", "type", "argsstring", "initializer")
    )
    if member.get("prot") != "public" or (kind == "friend" and not arguments):
        return ""
    if name.startswith("~") or (re.search(r"&.*= ?default$", arguments) and name != "operator=="):
        return ""  # A destructor, or a plain copy or move.
    if "<" in name.removeprefix("operator<").removeprefix("<") or (not result and "->" in arguments):
        return ""  # A specialisation, or a deduction guide.
    if kind == "enum":
        values = [
            commented(headers.comment(each), f"{text_of(each.find('name'))} {text_of(each.find('initializer'))}")
            for each in member.iterfind("enumvalue")
        ]
        keyword = "enum class" if member.get("strong") == "yes" else "enum"
        return f"{keyword} {'' if name.startswith('@') else name} {{\n" + ",\n".join(values) + "};"
    if kind == "typedef":
        if text_of(member.find("definition")).startswith("typedef"):
            return f"typedef {result} {name};"
        return f"{template_head(member)}using {name} = {result};"
    if kind == "variable" and is_internal(result):
        return ""
    if is_internal(value):
        value = ""
    specifiers = [word for word in ("static", "explicit", "constexpr") if member.get(word) == "yes"]
    specifiers += ["friend"] * (kind == "friend") + ["virtual"] * (member.get("virt", "non-virtual") != "non-virtual")
    return f"{template_head(member)}{' '.join(specifiers)} {result} {name}{arguments} {value};"


def class_members(headers: Headers, compound: Element) -> Iterator[str]:
    """In the order of the source, and then those that it inherits from an internal base."""
    inner = [headers.compounds[each.attrib["refid"]] for each in compound.iterfind("innerclass[@prot='public']")]
    for member in sorted([*compound.iterfind("sectiondef/memberdef"), *inner], key=place):
        if is_internal(text_of(member.find("argsstring"))):
            continue
        code = class_code(headers, member) if member in inner else member_code(headers, member)
        if code and (comment := headers.comment(member)):
            yield "\n" + commented(comment, code)
        elif code:
            yield code
    for base in compound.iterfind("basecompoundref[@prot='public'][@refid]"):
        if is_internal(text_of(base)):
            inherited = headers.compounds[base.attrib["refid"]]
            constructor = re.compile(rf"\b{short_name(inherited)} *\(")
            yield from (code for code in class_members(headers, inherited) if not constructor.search(code))


def short_name(compound: Element) -> str:
    return text_of(compound.find("compoundname")).rpartition("::")[2]


def class_code(headers: Headers, compound: Element) -> str:
    kind = compound.attrib["kind"]
    bases = [text_of(base) for base in compound.iterfind("basecompoundref[@prot='public']")]
    bases = [f"public {base.removeprefix('jagrec::')}" for base in bases if not is_internal(base)]
    members = "\n".join(class_members(headers, compound))
    access = "public:\n" if kind == "class" and members else ""
    head = f"{template_head(compound)}{kind} {short_name(compound)}{' : ' * bool(bases)}{', '.join(bases)}"
    return f"{head} {{\n{access}{members}\n}};"


def declarations_in(headers: Headers, scope: Element, prefix: str) -> Iterator[Declaration]:
    for member in scope.iterfind("sectiondef/memberdef"):
        name = text_of(member.find("name"))
        if name.startswith("@"):  # An enum without a name.
            name = text_of(member.find("enumvalue/name"))
        if member.get("kind") != "define" and (code := member_code(headers, member)):
            yield Declaration("operators" if re.match(r"operator\W", name) else prefix + name, member, code)
    for inner in [*scope.iterfind("innerclass"), *scope.iterfind("innerconcept")]:
        compound = headers.compounds[inner.attrib["refid"]]
        name = short_name(compound)
        if "<" in text_of(inner):  # A specialisation.
            continue
        if compound.get("kind") in CLASSES:
            yield Declaration(prefix + name, compound, class_code(headers, compound))
        else:
            condition = text_of(compound.find("initializer")).partition("=")[2]
            code = f"concept {name} = {'unspecified' if is_internal(condition) else condition};"
            yield Declaration(prefix + name, compound, template_head(compound) + code)


def public_declarations(headers: Headers) -> Iterator[Declaration]:
    for compound in headers.compounds.values():
        kind, name = compound.get("kind"), text_of(compound.find("compoundname"))
        if kind == "namespace" and name.split("::")[0] == "jagrec" and not is_internal(name):
            yield from declarations_in(headers, compound, name.replace("::no_adl", "") + "::")
        elif kind == "file" and name.endswith(".h"):
            yield from declarations_in(headers, compound, "")
        for macro in compound.iterfind("sectiondef/memberdef[@kind='define'][name='JAGREC_FIELDS']"):
            yield Declaration("JAGREC_FIELDS", macro, "#define JAGREC_FIELDS(...)")


def lay_out(declarations: list[Declaration], root: Path, clang_format: Path) -> None:
    style = "{BasedOnStyle: InheritParentConfig, ReflowComments: false, Standard: c++20}"
    source = SEPARATOR.join(without_internal_types(each.code) for each in declarations)
    command = [str(clang_format), f"--style={style}", "--assume-filename=reference.cc"]
    formatted = subprocess.check_output(command, input=source, text=True, cwd=root)
    for each, code in zip(declarations, formatted.split(SEPARATOR.strip()), strict=True):
        each.code = code.strip()


def entry_of(headers: Headers, overloads: list[Declaration]) -> Entry:
    """A comment covers its own declaration, and those after it in the same header that have none."""
    entry = Entry(overloads[0].name, list(dict.fromkeys(place(each.element)[0] for each in overloads)))
    groups: list[list[Declaration]] = []
    for each in overloads:
        if not groups or headers.comment(each.element) or place(each.element)[0] != place(groups[-1][0].element)[0]:
            groups.append([])
        groups[-1].append(each)
    for group in groups:
        code = fenced("\n".join(dict.fromkeys(each.code for each in group)), "cpp")
        comment = as_markdown(headers.comment(group[0].element))
        entry.blocks += [comment, code] if group[0].element.get("kind") in CLASSES else [code, comment]
    return entry


def cpp_pages(headers: Headers, root: Path, clang_format: Path) -> list[Page]:
    declarations = sorted(public_declarations(headers), key=lambda each: (place(each.element), each.name, each.code))
    lay_out(declarations, root, clang_format)
    topics: dict[str, dict[str, list[Declaration]]] = {topic: {} for topic in TOPICS}
    for each in declarations:
        topic = Path(place(each.element)[0]).parts[2].partition(".")[0]
        topics.setdefault(topic, {}).setdefault(each.name, []).append(each)
    pages = []
    for topic, names in topics.items():
        title, guide = TOPICS.get(topic, (topic.capitalize(), ""))
        entries = [entry_of(headers, overloads) for overloads in names.values()]
        introduction = f"For examples, see [the guide](../{guide})." if guide else ""
        if entries:
            pages.append(Page("c.md" if topic == "jagrec" else f"{topic}.md", title, introduction, entries))
    return pages
