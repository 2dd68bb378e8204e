"""Times a call from Python at batch 1, for each form that its arguments can have. The model is a small DLRM."""

# mypy: disable-error-code="import-not-found,import-untyped"

import functools
import timeit
from pathlib import Path

import numpy as np
import pyarrow
import torch
import torchrec

import jagrec

program = jagrec.load(Path(__file__).parents[1] / "tests/compatibility/release1/files/dlrm/model.safetensors")
keys = list(program.inputs[1].keys)
dense = np.ones((1, 13), np.float32)
ids = np.arange(len(keys))
lengths = np.ones(len(keys), np.int32)
bags = {key: [[1]] for key in keys}
forms = {
    "NumPy": (dense, jagrec.KeyedJaggedTensor(keys, ids, lengths=lengths)),
    "TorchRec": (
        torch.tensor(dense),
        torchrec.KeyedJaggedTensor(keys, torch.tensor(ids), lengths=torch.tensor(lengths)),
    ),
    "lists": (dense.tolist(), bags),
    "Arrow": (dense, pyarrow.record_batch(bags)),
}

request = program._interface.arguments.flatten_call(forms["NumPy"], {})
steps = min(sum(seconds for *_, seconds in program._runner.time_steps(request)) for _ in range(10_000))
print(f"the plan's steps alone: {steps * 1e6:.1f} us")
for name, arguments in forms.items():
    seconds = min(timeit.repeat(functools.partial(program, *arguments), number=200, repeat=100)) / 200
    print(f"{name}: {seconds * 1e6:.1f} us")
