"""usage: python3 -B -m tools.markdown_links

Checks that each relative link in the repository's Markdown names a file or folder that exists, and each anchor a
heading of that file. It prints the links that do not, and then fails.
"""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def prose(page: str) -> Iterator[tuple[int, str]]:
    """The lines outside fenced code, with their numbers."""
    in_code = False
    for number, line in enumerate(page.splitlines(), 1):
        if line.lstrip().startswith("```"):
            in_code = not in_code
        elif not in_code:
            yield number, line


def headings(page: str) -> dict[str, str]:
    """Each heading's text, under the anchor that GitHub gives it."""
    found = {}
    seen: Counter[str] = Counter()
    for _, line in prose(page):
        if heading := re.match(r"#+ (.*)", line):
            words = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading[1])
            anchor = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
            found[f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor] = words
            seen[anchor] += 1
    return found


def broken_links(page: Path) -> Iterator[str]:
    for number, line in prose(page.read_text()):
        for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", line)):
            if re.match(r"\w+:", link):
                continue
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists():
                yield f"{page.relative_to(ROOT)}:{number}: {link}: no such file"
            elif anchor and target.suffix == ".md" and anchor not in headings(target.read_text()):
                yield f"{page.relative_to(ROOT)}:{number}: {link}: no such heading"


def main() -> None:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.md"]
    pages = [ROOT / name for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")]
    if broken := [link for page in pages if page.is_file() for link in broken_links(page)]:
        sys.exit("\n".join(broken))


if __name__ == "__main__":
    main()
