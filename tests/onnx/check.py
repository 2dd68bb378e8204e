"""Checks examples/onnx against onnx's checker and ONNX Runtime, and our files against the safetensors package.

`.ci/run onnx` builds what it needs and runs it.
"""

import json
import resource
import signal
import subprocess
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException
from safetensors import safe_open
from safetensors.numpy import load_file

BUILT = (Path(__file__).parents[2] / "bazel-bin").resolve()
DLRM = BUILT / "examples/dlrm"
TO_ONNX = BUILT / "examples/onnx/to_onnx"
CUSTOM_OPS = BUILT / "examples/onnx/libjagrec_ort.so"
MIXED_MODEL = BUILT / "tests/onnx/mixed_model"
VERSION_1 = Path(__file__).parents[1] / "compatibility/release1/files"

# The two sum in different orders, and each approximates the sigmoid in its own way.
TOLERANCE = 1e-6


def run(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(CUSTOM_OPS))
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # It would log each error that it raises.
    return onnxruntime.InferenceSession(model.SerializeToString() if hasattr(model, "graph") else model, options)


def leaf_nodes(model):
    return [node for node in model.graph.node if node.domain]


def attribute(node, name):
    return next(each for each in node.attribute if each.name == name)


def leaf_paths(model):
    return [attribute(node, "path").s.decode() for node in leaf_nodes(model)]


def read_safetensors(path, entry):
    """A file's tensors but the padding, and the JSON in one entry of its metadata."""
    with safe_open(path, "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys() if not name.startswith("__padding__.")}
        return tensors, json.loads(file.metadata()[entry])


class InFolder(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))

    def assert_refused(self, message, *arguments, **options):
        """The exporter must fail with `message`, and leave the folder as it was."""
        before = {path: path.read_bytes() for path in self.folder.iterdir()}
        result = subprocess.run([TO_ONNX, *arguments], capture_output=True, text=True, cwd=self.folder, **options)
        self.assertEqual(result.returncode, 1)
        self.assertIn(message, result.stderr)
        self.assertTrue(before == {path: path.read_bytes() for path in self.folder.iterdir()})


class Dlrm(InFolder):
    ROWS = 1000

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        random = np.random.default_rng(0)
        cls.counts = random.integers(-2, 1000, (cls.ROWS, 13))
        cls.ids = random.integers(0, 2**32, (cls.ROWS, 26))
        labels = (cls.counts[:, 0] > 300) & (cls.ids[:, 0] % 101 > 30)
        log, saved, cls.path = (cls.folder / name for name in ["log.tsv", "dlrm.safetensors", "dlrm.onnx"])
        with log.open("w") as file:
            for label, counts, ids in zip(labels, cls.counts, cls.ids, strict=True):
                print(int(label), *counts, *(f"{each:08x}" for each in ids), sep="\t", file=file)
        run(DLRM, "train", "--data", log, "--out", saved, "--rows", "101", "--epochs", "3", stderr=subprocess.DEVNULL)
        cls.scores = np.array(run(DLRM, "predict", "--model", saved, "--data", log).split(), np.float32)
        run(TO_ONNX, saved, cls.path)
        cls.session = open_session(cls.path)

    def batch(self, size):
        return {
            "args.0": self.counts[:size].astype(np.float32),
            "args.1.values": self.ids[:size].T.flatten(),
            "args.1.offsets": np.arange(26 * size + 1),
        }

    def error(self, session, size):
        (scores,) = session.run(["result"], self.batch(size))
        self.assertEqual(scores.shape, (size,))
        return np.abs(scores - self.scores[:size]).max(initial=0)

    def test_passes_the_checker(self):
        onnx.checker.check_model(self.path, full_check=True)

    def test_has_one_custom_node_for_each_sparse_module(self):
        model = onnx.load(self.path)
        self.assertEqual(leaf_paths(model), ["hash", "dlrm.sparse_arch.embedding_bag_collection"])
        self.assertEqual(
            [json.loads(attribute(node, "metadata").s)["typename"] for node in leaf_nodes(model)],
            ["jagrec.HashIds", "torchrec.modules.embedding_modules.EmbeddingBagCollection"],
        )

    def test_safetensors_reads_the_weights_that_jagrec_does(self):
        tensors, graph = read_safetensors(self.folder / "dlrm.safetensors", "jagrec.graph")
        self.assertCountEqual(tensors, [each["path"] for each in graph["parameters"]])
        exported = {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(self.path).graph.initializer}
        for path, tensor in tensors.items():
            np.testing.assert_array_equal(tensor, exported[path], path, strict=True)

    def test_gives_jagrecs_scores_at_any_batch_size(self):
        self.assertGreater(self.scores.std(), 0.1)  # Scores that were all alike would prove little.
        errors = {size: self.error(self.session, size) for size in [64, 0, 1, 2, 7, 333, self.ROWS]}
        print(f"\nDLRM's scores differ by at most {max(errors.values()):.1e}, at batch sizes {sorted(errors)}")
        self.assertLessEqual(max(errors.values()), TOLERANCE, errors)

    def test_gives_other_scores_with_two_tables_swapped(self):
        model = onnx.load(self.path)
        inputs = leaf_nodes(model)[1].input
        inputs[-1], inputs[-2] = inputs[-2], inputs[-1]
        self.assertGreater(self.error(open_session(model), 64), 1000 * TOLERANCE)

    def test_serves_many_threads_at_once(self):
        session = open_session(self.path)
        with ThreadPoolExecutor(8) as pool:
            self.assertLessEqual(max(pool.map(lambda size: self.error(session, size), range(200))), TOLERANCE)

    def test_refuses_bad_offsets_and_goes_on(self):
        good = np.arange(53)
        for offsets in [good[::-1], good * 2, good[:-1], good[:0], np.where(good == 9, 2**40, good)]:
            with self.subTest(offsets=offsets), self.assertRaisesRegex(Fail, "KeyedJaggedTensor: "):
                self.session.run(None, self.batch(2) | {"args.1.offsets": offsets})
        self.assertLessEqual(self.error(self.session, 2), TOLERANCE)

    def test_refuses_a_damaged_node(self):
        def rename_module(model):
            metadata = attribute(leaf_nodes(model)[0], "metadata")
            metadata.s = metadata.s.replace(b"jagrec.HashIds", b"acme.HashIds")

        def cut_spec(model):
            attribute(leaf_nodes(model)[0], "input_spec").s = b'{"treespec'

        def drop_table(model):
            leaf_nodes(model)[1].input.pop()

        def shorten_table(model):
            table = next(each for each in model.graph.initializer if each.name == leaf_nodes(model)[1].input[-1])
            table.CopyFrom(onnx.numpy_helper.from_array(np.zeros((1, 16), np.float32), table.name))

        def narrow_output(model):
            model.graph.value_info[0].type.tensor_type.elem_type = onnx.TensorProto.INT32

        for damage, message in [
            (rename_module, 'unknown module "acme.HashIds"'),
            (cut_spec, "deserialize: "),
            (drop_table, "26 parameters"),
            (shorten_table, r"expected float32\[101, 16\], got float32\[1, 16\]"),
            (narrow_output, "declare its module's outputs"),
        ]:
            model = onnx.load(self.path)
            damage(model)
            with self.subTest(damage.__name__), self.assertRaisesRegex(RuntimeException, message):
                open_session(model)

    def test_keeps_the_weights_beside_the_model_if_asked(self):
        path = self.folder / "external.onnx"
        run(TO_ONNX, "--external-data", self.folder / "dlrm.safetensors", path)
        weights = onnx.load(path, load_external_data=False).graph.initializer
        self.assertEqual({each.data_location for each in weights}, {onnx.TensorProto.EXTERNAL})
        onnx.checker.check_model(path, full_check=True)
        self.assertLessEqual(self.error(open_session(path), 64), TOLERANCE)

    def test_writes_nothing_for_bad_arguments(self):
        self.assert_refused("usage: ", "dlrm.safetensors")
        self.assert_refused("usage: ", "dlrm.safetensors", "--force")
        self.assert_refused("missing: cannot open it", "missing", "dlrm.onnx")
        self.assert_refused("load: log.tsv: ", "log.tsv", "dlrm.onnx")
        self.assert_refused("would overwrite the model", "dlrm.safetensors", "./dlrm.safetensors")
        self.assert_refused("not a regular file", "dlrm.safetensors", ".")
        self.assert_refused("missing/out.onnx: cannot write it", "dlrm.safetensors", "missing/out.onnx")

    def test_keeps_the_old_file_if_writing_fails(self):
        def limit_file_size():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

        for flags in [[], ["--external-data"]]:
            self.assert_refused("cannot write it", *flags, "dlrm.safetensors", "dlrm.onnx", preexec_fn=limit_file_size)


def to_arrays(tensors):
    return {
        path: np.frombuffer(bytes(each["bytes"]), each["dtype"]).reshape(each["shape"])
        for path, each in tensors.items()
    }


class MixedModel(InFolder):
    """The model of mixed_model.cc: weighted and variable batches, other modules and table formats, every dense op."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        lines = run(MIXED_MODEL, cls.folder).splitlines()
        cls.cases = [[to_arrays(tensors) for tensors in json.loads(line)] for line in lines]
        cls.path = cls.folder / "mixed.onnx"
        run(TO_ONNX, cls.folder / "mixed.safetensors", cls.path)
        cls.session = open_session(cls.path)

    def test_passes_the_checker(self):
        onnx.checker.check_model(self.path, full_check=True)

    def test_has_one_custom_node_for_each_call(self):
        self.assertCountEqual(leaf_paths(onnx.load(self.path)), ["recent", "bags", "bags", "regroup", "sequences"])

    def test_names_sizes_as_the_hints_do(self):
        shapes = {each.name: each.shape for each in self.session.get_inputs()}
        self.assertEqual(shapes["args.0"], ["batch", 4])
        self.assertEqual(shapes["args.1.offsets"], ["2*batch+1"])
        self.assertEqual(shapes["args.2.weights"], ["ids"])
        self.assertEqual(shapes["args.2.inverse_indices"], [2, "batch"])
        self.assertEqual(shapes["args.2.offsets"], [None])

    def test_gives_jagrecs_results(self):
        external = self.folder / "external.onnx"
        run(TO_ONNX, "--external-data", self.folder / "mixed.safetensors", external)
        self.assertEqual([len(inputs["args.0"]) for inputs, _ in self.cases], [0, 1, 2, 29])
        for session in [self.session, open_session(external)]:
            for inputs, expected in self.cases:
                for path, result in zip(expected, session.run(list(expected), inputs), strict=True):
                    with self.subTest(path, batch=len(inputs["args.0"])):
                        np.testing.assert_allclose(result, expected[path], TOLERANCE, TOLERANCE, strict=True)

    def test_refuses_a_bad_id_or_inverse_index(self):
        inputs, _ = self.cases[-1]
        for path, message in [("args.1.values", "expected an id in .*, got 99"), ("args.2.inverse_indices", "inverse")]:
            with self.subTest(path), self.assertRaisesRegex(Fail, message):
                self.session.run(None, inputs | {path: np.full_like(inputs[path], 99)})

    def test_names_an_op_that_has_no_onnx_form(self):
        self.assert_refused('the op "permute', "permuting.safetensors", "permuting.onnx")


class Version1(unittest.TestCase):
    def test_safetensors_opens_the_model(self):
        tensors, graph = read_safetensors(VERSION_1 / "model.safetensors", "jagrec.graph")
        self.assertCountEqual(tensors, [each["path"] for each in graph["parameters"]])
        self.assertEqual(
            {each.dtype.name for each in tensors.values()}, {"float32", "float16", "bfloat16", "uint8", "int64"}
        )
        self.assertEqual(tensors["dense.scale"], np.float32(0.1))

    def test_safetensors_opens_the_checkpoint_whose_blocks_make_up_the_weights(self):
        expected = load_file(VERSION_1 / "weights_3.safetensors")
        weights = {name: np.zeros_like(weight) for name, weight in expected.items()}
        for rank in range(2):
            tensors, places = read_safetensors(VERSION_1 / f"checkpoint/blocks-1-{rank}.safetensors", "jagrec.blocks")
            self.assertCountEqual(tensors, [place["name"] for place in places])
            for place in (each for each in places if each["name"] in weights):
                block = tensors[place["name"]]
                corner = [place["first_row"], place["first_column"]][: block.ndim]
                area = tuple(slice(first, first + size) for first, size in zip(corner, block.shape, strict=True))
                weights[place["name"]][area] = block
        np.testing.assert_equal(weights, expected)


if __name__ == "__main__":
    unittest.main()
