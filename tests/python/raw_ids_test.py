"""Managed collision against TorchRec's own, and folders of versions against whole exports."""

import contextlib
import copy
import fcntl
import io
import os
import unittest

import safetensors.numpy
import torch
from torch import nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    quant,
)
from torchrec.modules import mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.quant import embedding_modules as quant_modules

import jagrec
from jagrec._command import main
from support import ExportTestCase, Function

CPU = torch.device("cpu")
KEYS = ["a", "b", "c"]
#: A table that training fills many times over, and one that it never fills.
TABLES = {"small": (20, ["a", "b"]), "large": (500, ["c"])}
EXTREMES = torch.tensor([0, -1, 2**63 - 1, 2**63 - 2, -(2**63)])
IDS = torch.cat([EXTREMES[:2], torch.randint(-(2**63), 2**63 - 1, (98,), generator=torch.Generator().manual_seed(0))])


def configs(kind=EmbeddingBagConfig, **options):
    return [kind(rows, 8, name, feature_names=keys, **options) for name, (rows, keys) in TABLES.items()]


def mch(rows, policy=mc_modules.LFU_EvictionPolicy, kind=mc_modules.MCHManagedCollisionModule, **options):
    return kind(rows, CPU, policy(), 1, **options)


def maps_for(tables, make=mch, **options):
    modules = {table.name: make(table.num_embeddings, **options) for table in tables}
    return mc_modules.ManagedCollisionCollection(modules, tables)


def batch(samples, keys=KEYS, ids=IDS, is_weighted=False):
    lengths = torch.randint(1, 4, (len(keys) * samples,))
    values = ids[torch.randint(len(ids), (int(lengths.sum()),))]
    return KeyedJaggedTensor(keys, values, torch.rand(len(values)) if is_weighted else None, lengths)


def every_id(keys=KEYS):
    """Under each key: those of training, their neighbours and the extremes."""
    values = torch.cat([IDS, IDS + 1, EXTREMES]).repeat(len(keys))
    return KeyedJaggedTensor(keys, values, lengths=torch.ones_like(values))


def trained(model, **options):
    """On a window that slides over the ids, so that some are evicted."""
    for first in range(0, 80, 10):
        model(batch(8, ids=IDS[first : first + 30], **options))
    return model.eval()


def pooled(is_weighted=False, **options):
    bags = EmbeddingBagCollection(configs(), is_weighted)
    return ManagedCollisionEmbeddingBagCollection(bags, maps_for(bags.embedding_bag_configs()), **options)


def ranker():
    return Function(lambda self, ids: self.head(self.bags(ids)[0].values()), bags=pooled(), head=nn.Linear(24, 1))


def output_of(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = main(list(map(str, arguments)))
    assert status == 0
    return out.getvalue()


class ManagedCollisionTest(ExportTestCase):
    def assert_maps(self, model, nodes, keys=KEYS):
        program = self.exported(model, batch(3, keys))
        self.assert_serves(program, model, every_id(keys))
        graph = output_of("inspect", self.path, "--graph")
        self.assertEqual(graph.count("map_ids"), nodes, graph)
        self.assertNotIn("_mch_", graph)
        return program

    def test_every_id_has_torchrecs_row_after_evictions(self):
        for policy in (mc_modules.LFU_EvictionPolicy, mc_modules.LRU_EvictionPolicy):
            maps = maps_for(configs(), policy=policy)
            maps(batch(8, ids=IDS[:30]))
            small = maps._managed_collision_modules["small"]
            first = set(small._mch_sorted_raw_ids.tolist())
            self.assert_maps(trained(maps), nodes=1)
            self.assertTrue(first - set(small._mch_sorted_raw_ids.tolist()))

    def test_unknown_ids_are_counted_and_maps_are_listed(self):
        maps = trained(maps_for(configs()))
        program = self.exported(maps, batch(3))
        rows = program(every_id())
        unknown = {
            f"_managed_collision_modules.{name}": sum(int((rows[key].values() == size - 1).sum()) for key in keys)
            for name, (size, keys) in TABLES.items()
        }
        self.assertEqual(program.unknown_id_counts(), unknown)
        self.assertRegex(output_of("inspect", self.path), r"modules.small +19 +20 +shared_row +512 B +a, b\n")

    def test_weighted_bags_among_other_keys(self):
        keys = ["c", "other", "b", "a"]
        model = trained(pooled(is_weighted=True, return_remapped_features=True), keys=keys, is_weighted=True)
        request = batch(9, keys, is_weighted=True)
        program = self.exported(model, batch(3, keys, is_weighted=True))
        self.assert_same(program(request.permute([3, 2, 0])), model(request))
        with self.assertRaisesRegex(jagrec.Error, "where its first batch had them"):
            self.exported(model, batch(3, is_weighted=True))

    def test_variable_batches(self):
        def variable():
            bags, strides = batch(2), [[1], [2], [3]]
            inverse = (KEYS, torch.stack([torch.randint(count, (5,)) for (count,) in strides]))
            parts = (KEYS, bags.values(), None, bags.lengths())
            return KeyedJaggedTensor(*parts, stride_per_key_per_rank=strides, inverse_indices=inverse)

        model = trained(ranker())
        for example in (variable(), batch(3)):
            self.assert_serves(self.exported(model, example), model, variable())

    def test_sequences_and_narrow_ids(self):
        rows = EmbeddingCollection(configs(EmbeddingConfig))
        model = trained(ManagedCollisionEmbeddingCollection(rows, maps_for(rows.embedding_configs())))
        program = self.assert_maps(model, nodes=1)
        wide = batch(4, ids=torch.tensor([0, -1, 5]))
        self.assert_same(program(KeyedJaggedTensor(KEYS, wide.values().int(), lengths=wide.lengths())), model(wide))

    def test_quantized_collections(self):
        def with_rows(kind, tables, **options):
            model = kind(tables, device=CPU, managed_collision_collection=trained(maps_for(tables)), **options)
            for kernel in model._emb_modules:
                kernel.fill_random_weights()
            return model

        bags, rows = (configs(kind, data_type=DataType.INT8) for kind in (EmbeddingBagConfig, EmbeddingConfig))
        self.assert_maps(
            with_rows(quant_modules.QuantManagedCollisionEmbeddingBagCollection, bags, is_weighted=False), 1
        )
        self.assert_maps(with_rows(quant_modules.QuantManagedCollisionEmbeddingCollection, rows), 1)

    def test_maps_that_do_more_than_look_up_are_a_node_each(self):
        class Halving(mc_modules.MCHManagedCollisionModule):
            def preprocess(self, features):
                return {key: type(bags)(bags.values() // 2, lengths=bags.lengths()) for key, bags in features.items()}

        def hooked(module, _args, result):
            return {key: type(bags)(bags.values() + 1, lengths=bags.lengths()) for key, bags in result.items()}

        changed = {
            "hashed": mch(20, input_hash_func=lambda ids, size: ids % size, input_hash_size=1009),
            "subclass": mch(20, kind=Halving),
            "hooked": mch(20),
            "shifted": mch(20, output_global_offset=40),
        }
        changed["hooked"].register_forward_hook(hooked)
        tables = [EmbeddingBagConfig(20, 8, name, feature_names=KEYS[i % 2 :]) for i, name in enumerate(changed)]
        self.assert_maps(trained(mc_modules.ManagedCollisionCollection(changed, tables)), nodes=4)

    def test_a_module_that_the_model_has_twice_changes_nothing(self):
        twice = nn.ReLU()
        self.assert_maps(nn.Sequential(trained(ranker()), twice, twice), nodes=1)
        self.assertEqual(output_of("inspect", self.path, "--graph").count("embedding_bag_collection"), 1)

    def test_the_check_tries_ids_that_the_example_lacks(self):
        def forward(self, ids):
            rows = self.maps(ids)["c"].values()
            return rows.clamp(min=499) if torch.compiler.is_exporting() else rows

        with self.assertRaisesRegex(jagrec.Error, "with ids that its maps hold, result differs"):
            self.exported(Function(forward, maps=trained(maps_for(configs()))), batch(3, ids=IDS[2:] + 1))

    def test_hash_zch_is_refused(self):
        with self.assertLogs(level="WARNING"):
            maps = maps_for(configs(), lambda rows: HashZchManagedCollisionModule(rows, CPU, 2))
        with self.assertRaisesRegex(jagrec.Error, "zero_collision_hash.default: jagrec has no lowering"):
            self.exported(maps, batch(3))


def train(model, ids):
    model(ids).square().mean().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad
    model.zero_grad()


class DeltaTest(ExportTestCase):
    def setUp(self):
        super().setUp()
        self.versions = self.folder / "versions"

    def files(self):
        return sorted(path.name.partition("-")[0] for path in self.versions.glob("*.safetensors"))

    def assert_newest_is_the_file(self, request):
        self.assertEqual(jagrec.load(self.versions)(request).tobytes(), jagrec.load(self.path)(request).tobytes())

    def test_a_base_and_its_deltas_score_as_a_whole_export(self):
        model, numbers = ranker(), []
        untouched = copy.deepcopy(model)
        with (
            jagrec.DeltaWriter(self.versions) as plain,
            jagrec.DeltaWriter(self.folder / "int8", tables="int8") as int8,
        ):
            for step in range(3):
                for _ in range(3):
                    ids = batch(8, ids=IDS[30 * step : 30 * step + 30])
                    train(model, ids)
                    train(untouched, ids)
                numbers.append(plain.write(model, batch(3 + step)))
                if step != 1:
                    int8.write(model, batch(3))
        self.assertEqual(numbers, [0, 1, 2])
        self.assertEqual(self.files(), ["base", "delta", "delta"])
        self.assertTrue(all(module.training for module in model.modules()))
        self.assert_same(model.state_dict(), untouched.state_dict(), tolerance=0)
        self.assert_same(*(each.bags._managed_collision_collection.evict() for each in (model, untouched)))

        self.assert_serves(self.exported(model, batch(3)), model.eval(), every_id())
        self.assert_newest_is_the_file(every_id())
        self.assertIn("version 2, from a base and 2 deltas", output_of("inspect", self.versions))
        self.assertIn("version 2 is now a base", output_of("compact", self.versions))
        self.assertEqual(self.files(), ["base"])
        self.assert_newest_is_the_file(every_id())
        jagrec.quantize(self.path, self.path, tables="int8")
        self.versions = self.folder / "int8"
        self.assertEqual(self.files(), ["base", "delta"])
        self.assert_newest_is_the_file(every_id())

    def test_a_quantized_model_and_a_writer_that_carries_on(self):
        bags = quant.EmbeddingBagCollection(configs(data_type=DataType.INT4), False, CPU)
        model = Function(lambda self, ids: self.bags(ids).values(), bags=bags)
        example = batch(3, ids=torch.arange(20))
        for _ in range(2):
            bags._emb_modules[0].fill_random_weights()
            with jagrec.DeltaWriter(self.versions) as writer:
                writer.write(model, example)
        self.assertEqual(self.files(), ["base", "delta"])
        self.exported(model, example)
        self.assert_newest_is_the_file(batch(50, ids=torch.arange(20)))

    def test_another_graph_is_a_new_base_if_it_passes_the_check(self):
        def forward(self, x):
            return self.layer(x) * self.scale + (self.drift if torch.compiler.is_exporting() else 0)

        model, x = Function(forward, layer=nn.Linear(3, 1), scale=2.0, drift=0.0), torch.randn(4, 3)
        with jagrec.DeltaWriter(self.versions) as writer:
            first = writer.write(model, x)
            before = sorted(os.listdir(self.versions))
            model.scale, model.drift = 3.0, 1.0
            with self.assertRaisesRegex(jagrec.Error, "differs from the model's"):
                writer.write(model, x)
            self.assertEqual(sorted(os.listdir(self.versions)), before)
            model.drift = 0.0
            self.assertEqual(writer.write(model, x), first + 1)
        self.assertEqual(self.files()[-1], "base")
        self.assert_serves(jagrec.load(self.versions), model, x)

        self.assertIn("2 weights", output_of("inspect", self.versions))
        self.assertIn("checksums", output_of("verify", self.versions))
        self.assertIn("samples/s", output_of("bench", self.versions, "--seconds", 0))
        output_of("quantize", self.versions, self.path)
        self.assertIn("layer.weight", safetensors.numpy.load_file(self.path))

    def test_misuse_is_refused(self):
        with jagrec.DeltaWriter(self.versions) as writer:
            other = os.open(self.versions, os.O_RDONLY)
            self.addCleanup(os.close, other)
            self.assertRaises(BlockingIOError, fcntl.flock, other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)  # As another process's writer would.
        for words, call in {
            "in use": lambda: jagrec.DeltaWriter(self.versions),
            "closed": lambda: writer.write(nn.ReLU(), torch.ones(2)),
            "a table format": lambda: jagrec.DeltaWriter(self.versions, tables="int3"),
            "a path": lambda: jagrec.compact(None),
            "versions": lambda: jagrec.load(self.versions),
        }.items():
            with self.assertRaisesRegex(jagrec.Error, words):
                call()


if __name__ == "__main__":
    unittest.main()
