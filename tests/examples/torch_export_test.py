"""jagrec_torch against the real PyTorch and TorchRec. `.ci/run torch_export` runs it."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import unittest
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.models.dlrm import DLRM
from torchrec.modules.feature_processor_ import PositionWeightedModule, PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

import record_formats
import record_ir
from jagrec_torch import JagrecError, Leaf, binding, describe, export, leaf_nodes, rebuild, specs, with_leaves
from jagrec_torch.custom_op import op_for, types_of
from ranker import KEYS, LONGEST_BAG, ROWS, Ranker, random_batch, table


def randomised(model: nn.Module) -> nn.Module:
    """Position weights start at 1, which would hide a mistake in them."""
    for parameter in model.parameters():
        nn.init.uniform_(parameter, -1, 1)
    return model


def contents(tree: object) -> object:
    """The same for equal trees, whichever of lengths and offsets they hold, and of whatever width."""
    if isinstance(tree, JaggedTensor | KeyedJaggedTensor):
        return [tree.values(), tree.weights_or_none(), tree.lengths().long()]
    if isinstance(tree, KeyedTensor):
        return tree.to_dict()
    if isinstance(tree, dict):
        return {key: contents(value) for key, value in tree.items()}
    return [contents(item) for item in tree] if isinstance(tree, tuple) else tree


def assert_same(actual: object, expected: object, tolerance: float = 1e-6) -> None:
    assert_close(contents(actual), contents(expected), rtol=tolerance, atol=tolerance)


def paths_of_leaves(program: torch.export.ExportedProgram) -> list[str]:
    return [path for path, _node in leaf_nodes(program)]


def variable_batch(samples: int, strides: list[int]) -> KeyedJaggedTensor:
    lengths = torch.randint(LONGEST_BAG + 1, (sum(strides),), dtype=torch.int32)
    return KeyedJaggedTensor(
        KEYS,
        torch.randint(ROWS, (int(lengths.sum()),)),
        torch.rand(int(lengths.sum())),
        lengths,
        stride_per_key_per_rank=[[stride] for stride in strides],
        inverse_indices=(KEYS, torch.stack([torch.randint(stride, (samples,)) for stride in strides])),
    )


class Seeded(unittest.TestCase):
    def setUp(self) -> None:
        torch.manual_seed(0)


class RankerExport(Seeded):
    @classmethod
    def setUpClass(cls) -> None:
        torch.manual_seed(0)
        cls.model = randomised(Ranker())
        cls.program = export(cls.model, *random_batch(4))
        cls.exported = cls.program.module()

    def test_each_sparse_module_is_one_node(self) -> None:
        self.assertEqual(paths_of_leaves(self.program), ["bags", "history", "towers"])
        for path, node in leaf_nodes(self.program):
            self.assertEqual(json.loads(node.args[0]), describe(self.model.get_submodule(path)))
        calls = [str(node.target) for node in self.program.graph.nodes if node.op == "call_function"]
        self.assertNotRegex(" ".join(calls), "embedding|fbgemm")

    def test_other_batch_sizes_give_torchrecs_numbers(self) -> None:
        for samples in (0, 1, 2, 4, 7, 300):
            with self.subTest(samples=samples):
                batch = random_batch(samples)
                assert_same(self.exported(*batch), self.model(*batch))

    def test_a_batch_without_ids_gives_torchrecs_numbers(self) -> None:
        dense, ids = random_batch(3)
        empty = KeyedJaggedTensor(KEYS, ids.values()[:0], lengths=torch.zeros_like(ids.lengths()))
        assert_same(self.exported(dense, empty), self.model(dense, empty))

    def test_other_position_weights_give_other_numbers(self) -> None:
        control, batch = Ranker(), random_batch(7)
        control.load_state_dict(self.model.state_dict())
        assert_same(self.exported(*batch), control(*batch))
        control.history._feature_processors.reset_parameters()
        self.assertRaises(AssertionError, assert_same, self.exported(*batch), control(*batch))

    def test_the_original_is_untouched_and_shares_its_parameters(self) -> None:
        self.assertFalse(any(isinstance(module, Leaf) for module in self.model.modules()))
        self.assertEqual(list(self.program.state_dict), list(self.model.state_dict()))
        for path, parameter in self.model.named_parameters():
            self.assertEqual(self.program.state_dict[path].data_ptr(), parameter.data_ptr())

    def test_the_library_is_given_the_callers_own_memory(self) -> None:
        dense, ids = random_batch(5)
        addresses, run = [], binding.library().jagrec_op_run

        def spy(op, inputs, *rest):
            data = 4  # A DLManagedTensorVersioned's version, context, deleter and flags come first.
            addresses.append([ctypes.cast(each, ctypes.POINTER(ctypes.c_uint64))[data] for each in inputs if each])
            return run(op, inputs, *rest)

        with mock.patch.object(binding.library(), "jagrec_op_run", spy):
            self.exported(dense, ids)
        own = [ids.values(), ids.lengths(), *self.model.bags.parameters()]
        self.assertEqual(addresses[0], [tensor.data_ptr() for tensor in own])

    def test_bad_input_raises_and_the_program_runs_on(self) -> None:
        dense, ids = random_batch(5)
        with self.assertRaisesRegex(JagrecError, str(ROWS + 23)):
            self.exported(
                dense, KeyedJaggedTensor(KEYS, torch.full_like(ids.values(), ROWS + 23), lengths=ids.lengths())
            )
        with self.assertRaises(JagrecError):
            self.exported(dense, KeyedJaggedTensor(KEYS, ids.values(), lengths=ids.lengths() + 1))
        assert_same(self.exported(dense, ids), self.model(dense, ids))

    def test_a_slot_that_the_example_left_empty_is_refused_unless_it_holds_offsets(self) -> None:
        dense, ids = random_batch(3)
        with self.assertRaisesRegex(AssertionError, "ids._weights is None"):
            self.exported(dense, KeyedJaggedTensor(KEYS, ids.values(), ids.values().float(), ids.lengths()))
        variable = variable_batch(3, [3, 3, 3, 3])
        variable._weights = None
        with self.assertRaisesRegex(AssertionError, "ids._stride_per_key_per_rank is None"):
            self.exported(dense, variable)
        ids.offsets()
        assert_same(self.exported(dense, ids), self.model(dense, ids))

    def test_a_backward_pass_is_refused(self) -> None:
        pooled = with_leaves(self.model.bags)(random_batch(3)[1])
        self.assertRaisesRegex(RuntimeError, "no autograd formula", pooled.values().sum().backward)

    def test_threads_share_a_program(self) -> None:
        batches = [random_batch(samples) for samples in range(40)]
        with ThreadPoolExecutor(4) as pool:
            scores = list(pool.map(lambda batch: self.exported(*batch), batches))
        assert_same(scores, [self.model(*batch) for batch in batches])

    def test_a_saved_program_runs_in_a_fresh_process(self) -> None:
        serve = """
import os, unittest, torch, jagrec_torch
batch = torch.load("batch.pt", weights_only=False)
os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
exported = torch.export.load("ranker.pt2").module()
torch.save(exported(*batch), "scores.pt")
batch[1]._weights = batch[1].values().float()
unittest.TestCase().assertRaisesRegex(AssertionError, "_weights is None", exported, *batch)
"""
        batch = random_batch(9)
        with tempfile.TemporaryDirectory() as folder:
            torch.export.save(self.program, Path(folder, "ranker.pt2"))
            torch.save(batch, Path(folder, "batch.pt"))
            subprocess.run([sys.executable, "-c", serve], cwd=folder, check=True)
            assert_same(torch.load(Path(folder, "scores.pt")), self.model(*batch))


class EveryModule(nn.Module):
    """With a list of modules, one that is called twice, and jagged results."""

    def __init__(self) -> None:
        super().__init__()
        self.positions = PositionWeightedModuleCollection({"history": LONGEST_BAG, "item": LONGEST_BAG})
        self.weighted = EmbeddingBagCollection([table("t", "history", "user"), table("u", "user")], is_weighted=True)
        self.processed = FeatureProcessedEmbeddingBagCollection(
            EmbeddingBagCollection([table("t", "genres", "item")], is_weighted=True),
            {"item": PositionWeightedModule(LONGEST_BAG), "genres": PositionWeightedModule(LONGEST_BAG)},
        )
        self.more = nn.ModuleList(
            [
                EmbeddingCollection([EmbeddingConfig(ROWS, 3, "t", feature_names=["history", "item"])]),
                PositionWeightedModule(LONGEST_BAG),
            ]
        )

    def forward(self, ids: KeyedJaggedTensor, other_ids: KeyedJaggedTensor, bags: JaggedTensor) -> tuple:
        pooled = self.weighted(features=self.positions(ids)).values()
        processed = torch.cat([self.processed(ids).values(), self.processed(other_ids).values()])
        return pooled, processed, self.more[0](ids), self.more[1](bags)


class Deduplicated(nn.Module):
    """TorchRec's position weighting drops inverse indices, so it has no answer to compare with."""

    def __init__(self) -> None:
        super().__init__()
        self.bags = EmbeddingBagCollection([table("item"), table("genres", pooling=PoolingType.MEAN)])
        self.weighted = EmbeddingBagCollection([table("t", "history", "user")], is_weighted=True)
        self.towers = KTRegroupAsDict([["user", "history"], ["item", "genres"]], ["query", "candidate"])
        self.rows = EmbeddingCollection([EmbeddingConfig(ROWS, 3, "history")])

    def forward(self, ids: KeyedJaggedTensor) -> tuple:
        return self.towers([self.bags(ids), self.weighted(ids)]), self.rows(ids)


class OtherModels(Seeded):
    def test_every_module_exports(self) -> None:
        def arguments(samples: int) -> tuple:
            ids, other_ids, bags = (random_batch(samples + more)[1] for more in range(3))
            narrow = KeyedJaggedTensor(KEYS, other_ids.values().int(), offsets=other_ids.offsets())
            return ids, narrow, JaggedTensor(bags.values(), lengths=bags.lengths())

        model = randomised(EveryModule())
        program = export(model, *arguments(3))
        paths = ["positions", "weighted", "processed", "processed", "more.0", "more.1"]
        self.assertEqual(paths_of_leaves(program), paths)
        exported = program.module()
        for samples in (0, 1, 20):
            batch = arguments(samples)
            assert_same(exported(*batch), model(*batch))

    def test_a_model_reads_a_sequence_lookups_lengths_and_a_tables_weight(self) -> None:
        class Retriever(Deduplicated):
            def forward(self, ids: KeyedJaggedTensor) -> tuple:
                history = self.rows(ids)["history"]
                counts = history.lengths().clamp(min=1)
                query = history.to_padded_dense(LONGEST_BAG).sum(1) / counts[:, None]
                items = self.bags(ids)["item"] @ self.bags.embedding_bags["item"].weight.T
                return query @ self.rows.embeddings["history"].weight.T, items, history.lengths()

        model = randomised(Retriever())
        exported = export(model, random_batch(3)[1]).module()
        for samples in (1, 20):
            ids = random_batch(samples)[1]
            assert_close(exported(ids), model(ids), check_dtype=False)

    def test_a_variable_batch_export_runs_on_other_variable_batches(self) -> None:
        model = randomised(Deduplicated())
        program = export(model, variable_batch(5, [2, 5, 3, 2]))
        self.assertEqual(paths_of_leaves(program), ["bags", "weighted", "towers", "rows"])
        exported = program.module()
        for samples, strides in ((1, [1, 1, 1, 1]), (5, [5, 1, 2, 4]), (64, [3, 64, 17, 1])):
            ids = variable_batch(samples, strides)
            assert_same(exported(ids), model(ids))

        expected = model(ids)
        inverse_indices = ids.inverse_indices()[1]
        inverse_indices.copy_(inverse_indices.flip(1))
        self.assertRaises(AssertionError, assert_same, exported(ids), expected)

    def test_narrow_tables_and_results_are_torchrecs_to_their_precision(self) -> None:
        tables = [
            EmbeddingBagConfig(ROWS, 4, "user", DataType.FP16),
            EmbeddingBagConfig(ROWS, 4, "item", DataType.INT8),
        ]
        bags, ids = randomised(EmbeddingBagCollection(tables)), random_batch(6)[1]
        assert_same(with_leaves(bags)(ids), bags(ids), tolerance=2e-3)
        regroup, pooled = KTRegroupAsDict([["item", "user"]], ["both"], DataType.BF16), [bags(ids)]
        assert_same(with_leaves(regroup)(pooled), regroup(pooled), tolerance=0)

    def test_a_module_that_jagrec_cannot_match_is_refused(self) -> None:
        with self.assertRaisesRegex(ValueError, "need_indices"):
            with_leaves(EmbeddingCollection([EmbeddingConfig(ROWS, 3, "t")], need_indices=True))
        bags = EmbeddingBagCollection([table("user")])
        with bags.register_forward_hook(print), self.assertRaisesRegex(ValueError, "has a forward hook"):
            with_leaves(bags)
        bags.embedding_bags["user"].max_norm = 1
        self.assertRaisesRegex(ValueError, "embedding_bags.user has a max_norm", with_leaves, bags)

    def test_inverse_indices_in_another_order_than_the_keys_are_refused(self) -> None:
        bags, ids = EmbeddingBagCollection([table("user")]), variable_batch(5, [3, 3, 3, 3])
        ids._inverse_indices = (KEYS[::-1], ids.inverse_indices()[1])
        self.assertRaisesRegex(ValueError, "inverse indices", with_leaves(bags), ids)
        self.assertRaisesRegex(ValueError, "inverse indices", export, bags, ids)

    def test_a_batch_that_would_take_another_branch_is_refused(self) -> None:
        class Branching(Ranker):
            def forward(self, dense: torch.Tensor, ids: KeyedJaggedTensor) -> torch.Tensor:
                return super().forward(dense, ids) + (1 if dense.shape[0] % 2 == 0 else 0)

        exported = export(Branching(), *random_batch(4)).module()
        exported(*random_batch(6))
        self.assertRaisesRegex(AssertionError, "% 2", exported, *random_batch(5))

    def test_the_op_keeps_pytorchs_rules_for_custom_ops(self) -> None:
        module = PositionWeightedModuleCollection({"history": LONGEST_BAG})
        slots, input_spec = specs.flatten((random_batch(3)[1],))
        arguments = (json.dumps(describe(module)), input_spec, slots, [torch.rand(LONGEST_BAG)])
        torch.library.opcheck(torch.ops.jagrec.leaf, arguments, test_utils=("test_schema", "test_faketensor"))
        self.assertNotEqual(torch.ops.jagrec.leaf(*arguments)[0].data_ptr(), slots[0].data_ptr())


class Library(unittest.TestCase):
    """With NumPy's arrays, which live exactly until their deleters are called."""

    def setUp(self) -> None:
        slots, input_spec = specs.flatten((JaggedTensor(torch.tensor([7, 8, 9]), lengths=torch.tensor([2, 1])),))
        self.op = op_for(json.dumps(describe(PositionWeightedModule(2))), input_spec, slots)
        self.arrays = []

    def inputs(self, ids_type: type = numpy.int64, lengths: tuple[int, ...] = (2, 1)) -> list:
        arrays = [numpy.array([7, 8, 9], ids_type), numpy.array(lengths, numpy.int32), numpy.array([0.5, 2], "float32")]
        self.arrays = [weakref.ref(array) for array in arrays]
        return [arrays[0], None, arrays[1], None, arrays[2]]

    def alive(self) -> list[bool]:
        return [array() is not None for array in self.arrays]

    def test_it_does_not_link_libtorch(self) -> None:
        linked = subprocess.run(["ldd", "-r", os.environ["JAGREC_LIBRARY"]], capture_output=True, text=True, check=True)
        names = [line.split()[0] for line in linked.stdout.splitlines()]
        self.assertIn("libc.so.6", names)
        self.assertNotRegex(" ".join(names) + linked.stderr, "torch|c10|python|undefined")

    def test_an_input_that_is_passed_on_is_not_copied_and_lives_as_long_as_the_output(self) -> None:
        ids, weights, offsets = self.op.run(self.inputs(), torch.from_dlpack)
        self.assertEqual(self.alive(), [True, False, False])
        self.assertEqual(ids.data_ptr(), self.arrays[0]().ctypes.data)
        del ids
        self.assertEqual(self.alive(), [False] * 3)
        self.assertEqual((weights.tolist(), offsets.tolist()), ([0.5, 2, 0.5], [0, 2, 3]))

    def test_inputs_are_released_on_every_failure(self) -> None:
        def refuse(_capsule: object) -> None:
            raise LookupError

        failures = {
            "the first input's type": (JagrecError, lambda: self.op.run(self.inputs(numpy.int8), torch.from_dlpack)),
            "the number of inputs": (JagrecError, lambda: self.op.run(self.inputs()[:3], torch.from_dlpack)),
            "a bag's length": (JagrecError, lambda: self.op.run(self.inputs(lengths=(3, 0)), torch.from_dlpack)),
            "a producer": (AttributeError, lambda: self.op.run([*self.inputs(), object()], torch.from_dlpack)),
            "the consumer": (LookupError, lambda: self.op.run(self.inputs(), refuse)),
        }
        for name, (error, call) in failures.items():
            with self.subTest(name):
                self.assertRaises(error, call)
                self.assertEqual(self.alive(), [False] * 3)

        with mock.patch.object(self.op, "output_count", 1), self.assertRaisesRegex(JagrecError, "room for 3 outputs"):
            self.op.run(self.inputs(), torch.from_dlpack)
        self.assertEqual(self.alive(), [False] * 3)

    def test_bad_descriptions_give_messages(self) -> None:
        ids, lengths = binding.TensorType("int64", (3,)), binding.TensorType("int32", (2,))
        for metadata, input_spec, values, message in (
            ("{", self.op.input_spec, ids, "JSON"),
            ('{"typename": "acme.Missing"}', self.op.input_spec, ids, "acme.Missing"),
            (self.op.metadata, "[]", ids, "deserialize"),
            (self.op.metadata, self.op.input_spec, binding.TensorType("bool", (3,)), "bool"),
            (self.op.metadata, self.op.input_spec, binding.TensorType("int64", (1,) * 5), "dimensions"),
        ):
            with self.subTest(message), self.assertRaisesRegex(JagrecError, message):
                binding.Op(metadata, input_spec, [values, None, lengths, None])
        self.assertIn(b"NULL", binding.library().jagrec_op_create(None, None, None, 0, None))
        self.assertIn(b"NULL", binding.library().jagrec_op_run(None, None, 0, None, 0))


class Formats(unittest.TestCase):
    def test_the_recording_is_what_torch_gives_today(self) -> None:
        recorded = Path(record_formats.__file__).with_name("formats.jsonl").read_text()
        self.assertEqual(recorded, record_formats.recording())

    def test_describe_gives_what_torchrecs_serializer_did(self) -> None:
        lines = Path(record_ir.__file__).with_name("ir.jsonl").read_text().splitlines()
        recorded = {case["name"]: case for case in map(json.loads, lines)}
        for name, module in (record_ir.modules() | record_ir.modules_that_jagrec_lacks()).items():
            with self.subTest(name):
                metadata = describe(module)
                parts = {"": metadata, **metadata.pop("children", {})}
                texts = {path: json.dumps(part) for path, part in parts.items()}
                self.assertEqual(texts, recorded[name]["ir_metadata"])

    def test_torchrecs_modules_are_rebuilt_from_the_metadata_that_jagrec_writes(self) -> None:
        modules, keys = record_ir.modules() | {"unpooled": record_formats.unpooled()}, record_ir.KEYS
        del modules["bags with a long bound"]  # It comes back as a float32.
        ids, weights, lengths = torch.arange(len(keys)), torch.rand(len(keys)), torch.ones(len(keys), dtype=torch.int32)
        arguments = {
            PositionWeightedModule: JaggedTensor(ids, lengths=lengths),
            KTRegroupAsDict: [KeyedTensor(keys, [1] * len(keys), weights[None])],
        }
        for name, module in modules.items():
            with self.subTest(name):
                argument = arguments.get(type(module), KeyedJaggedTensor(keys, ids, weights, lengths))
                slots, input_spec = specs.flatten((argument,))
                op = binding.Op(json.dumps(describe(module)), input_spec, types_of(slots))
                rebuilt = rebuild(json.loads(op.metadata), str(getattr(module, "device", "cpu")))
                self.assertEqual(record_formats.module_case(rebuilt), record_formats.module_case(module))
                self.assertEqual(op.parameter_names, list(rebuilt.state_dict()))

    def test_torch_loads_the_specs_that_jagrec_writes(self) -> None:
        trees, lengths = record_formats.trees(), {record_formats.ODD_NAME: 2}
        modules = {
            JaggedTensor: PositionWeightedModule(2),
            KeyedJaggedTensor: PositionWeightedModuleCollection(lengths),
            list: KTRegroupAsDict([["b"], [record_formats.ODD_NAME]], ["z", record_formats.ODD_NAME]),
        }
        del trees["nest"]  # No module takes one.
        for name, tree in (trees | {"keyed": [trees["keyed"]]}).items():
            with self.subTest(name):
                module = modules[type(tree)]
                slots, input_spec = specs.flatten((tree,))
                op = op_for(json.dumps(describe(module)), input_spec, slots)
                loaded = specs.unflatten([slot for slot in slots if slot is not None], op.input_spec)
                self.assertEqual(pytree.tree_structure(loaded), pytree.tree_structure((tree,)))
                self.assertEqual(list(map(id, pytree.tree_leaves(loaded))), list(map(id, slots)))
                assert_same(Leaf(module)(tree), module(tree))


class StateDictTest(unittest.TestCase):
    def test_torchrec_loads_what_jagrec_wrote(self) -> None:
        folder = Path(__file__).parents[1] / "torchrec/checkpoints"
        tables = [EmbeddingBagConfig(3 + i % 5, 4, f"t_cat_{i}", feature_names=[f"cat_{i}"]) for i in range(26)]
        model = DLRM(EmbeddingBagCollection(tables), 13, [6, 4], [8, 6, 1])
        model.load_state_dict(load_file(folder / "saved_back.safetensors"), strict=True)
        assert_close(dict(model.state_dict()), load_file(folder / "dlrm.safetensors"), rtol=0, atol=0)


if __name__ == "__main__":
    unittest.main()
