"""Keeps what takes long to compile, outside the checkout and beside what third_party/install puts there."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

_HERE = Path(__file__).parent
_PINS = _HERE.parents[2] / "third_party"
# Everything that is cached depends on the models, their requests, the packages' versions and the processor.
_INPUTS = [_HERE / "networks.py", _HERE / "twins.py", _HERE / "traffic.py", _HERE / "workloads.py"]
_INPUTS += [_PINS / "peers.pip.txt", _PINS / "torchrec.pip.txt", _PINS / "torchrec.conda.txt"]


def _folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jagrec"
    return Path(os.environ.get("JAGREC_CACHE") or default) / "compiled-peers"


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    return "\n".join(line for line in lines if line.startswith(("model name", "flags", "Features")))


def cached(name: str, source: str | Path, write: Callable[[Path], object]) -> Path:
    """The file `name`, which `write` makes the first time. `source` is the file that says how it is made.

    Other files that `write` puts in the same folder are kept too.
    """
    contents = [path.read_text() for path in [*_INPUTS, Path(source)]]
    digest = hashlib.sha256("\0".join([name, _processor(), *contents]).encode()).hexdigest()[:16]
    name = re.sub(r"[^\w.]+", "-", name)
    entry = _folder() / f"{name}-{digest}"
    if not entry.exists():
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as work:
            unfinished = Path(work) / "entry"
            unfinished.mkdir()
            write(unfinished / name)
            unfinished.rename(entry)
    return entry / name
