"""Writes TorchRec's answer to each seeded case as one line of JSON, for replay_test.cc. Run it through ./record."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import torch

import module_cases
import table_cases
import type_cases
from cases import Case, Draw, encode


def main(output: Path) -> None:
    torch.set_num_threads(1)
    packages = {name: version(name) for name in ("torch", "torchrec", "fbgemm-gpu-cpu")}
    lines: list[Case] = [{"kind": "versions", "seed": 0, **packages}]
    for make, count in (type_cases.COUNTS | module_cases.COUNTS | table_cases.COUNTS).items():
        for seed in range(count):
            lines.append({"kind": make.__name__, "seed": seed, **make(Draw(make.__name__, seed))})
    output.write_text("".join(json.dumps(line, default=encode, separators=(",", ":")) + "\n" for line in lines))
    print(f"{len(lines) - 1} cases, {output.stat().st_size} bytes")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
