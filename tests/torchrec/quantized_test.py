"""Passes quantized weights both ways between jagrec and the real torchrec.quant, at every width that it takes.

$CROSS_WEIGHTS is the program built from cross_weights.cc.
"""

import copy
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.quant.embedding_modules import (
    quant_prep_customize_row_alignment,
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types,
)
from torchrec.tensor_types import UInt4Tensor

ROWS = 40
# Each format's dtype, and the multiple that FBGEMM's quantizer needs a width to be.
FORMATS = {"int8": (torch.int8, 2), "int4": (torch.quint4x2, 4), "fp16": (torch.float16, 1), "fp32": (torch.float32, 1)}
IDS = KeyedJaggedTensor.from_lengths_sync(["a"], torch.arange(ROWS), torch.tensor([1, 0, 4, 3, 2] * 4))


class Model(torch.nn.Module):
    def __init__(self, widths):
        super().__init__()
        poolings = [PoolingType.SUM, PoolingType.MEAN]
        self.bags = EmbeddingBagCollection(
            [
                EmbeddingBagConfig(ROWS, width, f"t{width}", feature_names=["a"], pooling=poolings[i % 2])
                for i, width in enumerate(widths)
            ]
        )
        self.sequences = EmbeddingCollection([EmbeddingConfig(ROWS, 24, "s", feature_names=["a"])])
        self.positional = torch.nn.Module()
        self.positional.bags = FeatureProcessedEmbeddingBagCollection(
            EmbeddingBagCollection([EmbeddingBagConfig(ROWS, 12, "p", feature_names=["a"])], is_weighted=True),
            PositionWeightedModuleCollection({"a": 4}),
        )
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.normal_()

    def forward(self):
        return {
            "bags": self.bags(IDS).values(),
            "sequences": self.sequences(IDS)["a"].values(),
            "positional": self.positional.bags(IDS).values(),
        }


def quantized(model, dtype):
    return quantize_inference_model(copy.deepcopy(model), quantization_dtype=dtype, fp_weight_dtype=dtype)


def save_quantized(model, path):
    """As docs/state-dicts.md says."""
    save_file({name: getattr(t, "elem", t).contiguous() for name, t in model.state_dict().items()}, path)


def load_quantized(model, path):
    """As docs/state-dicts.md says."""
    state = model.state_dict()
    for name, tensor in load_file(path).items():
        state[name] = UInt4Tensor(tensor) if isinstance(state[name], UInt4Tensor) else tensor
    model.load_state_dict(state)


class QuantizedTest(unittest.TestCase):
    def through_jagrec(self, name, widths, prepare=lambda model: None):
        """Checks TorchRec's weights in jagrec. Returns their outputs, and the folder with jagrec's weights."""
        torch.manual_seed(0)
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        floats = Model(widths)
        save_file(floats.state_dict(), folder / "floats.safetensors")
        prepare(floats)
        theirs = quantized(floats, FORMATS[name][0])
        save_quantized(theirs, folder / "theirs.safetensors")
        given = {"values": IDS.values(), "lengths": IDS.lengths(), "widths": widths, "rows": ROWS}
        save_file({key: torch.as_tensor(value) for key, value in given.items()}, folder / "given.safetensors")
        subprocess.run([os.environ["CROSS_WEIGHTS"], folder, name], check=True)
        expected = theirs()
        assert_close(load_file(folder / "outputs.safetensors"), expected, rtol=1e-6, atol=2e-6)
        return expected, folder

    def test_every_format_crosses_both_ways_at_every_width(self):
        for name, (dtype, step) in FORMATS.items():
            with self.subTest(name):
                widths = list(range(step, 257, step))
                expected, folder = self.through_jagrec(name, widths)
                other = quantized(Model(widths), dtype)
                self.assertFalse(torch.equal(other()["bags"], expected["bags"]))
                load_quantized(other, folder / "ours.safetensors")
                assert_close(other(), expected, rtol=0, atol=0)

    def test_scales_and_biases_may_be_tensors_of_their_own(self):
        def split(model):
            quant_prep_enable_quant_state_dict_split_scale_bias_for_types(model, [EmbeddingBagCollection])

        for name in FORMATS:
            with self.subTest(name):
                self.through_jagrec(name, [4, 12, 24, 64], split)

    def test_rows_may_be_constant(self):
        for name in ("int8", "int4"):
            for value in (0, 0.5, 0.1, -0.3):

                def fill(model, value=value):
                    for parameter in model.parameters():
                        parameter.data.fill_(value)

                with self.subTest(name, value=value):
                    self.through_jagrec(name, list(range(4, 65, 4)), fill)

    def test_rows_may_have_no_padding(self):
        def unpad(model):
            quant_prep_customize_row_alignment(model, [EmbeddingBagCollection], 1)

        for name in FORMATS:
            with self.subTest(name):
                self.through_jagrec(name, [4, 12, 24, 64], unpad)


if __name__ == "__main__":
    unittest.main()
