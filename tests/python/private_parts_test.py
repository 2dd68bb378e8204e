"""Every private or experimental name of PyTorch's and TorchRec's that python/ uses. A new release may move one."""

import unittest

import torch
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.regroup import KTRegroupAsDict


class PrivatePartsTest(unittest.TestCase):
    def test_pytorch(self):
        from torch.fx.experimental import _config
        from torch.fx.experimental.proxy_tensor import _AttrProxy
        from torch.fx.experimental.sym_node import SymNode
        from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
        from torch.utils import _pytree
        from torch.utils._sympy.functions import FloorDiv

        self.assertIsInstance(_AttrProxy, type)
        self.assertIs(_config.backed_size_oblivious, False)
        unknown = ShapeEnv().create_unbacked_symint()
        self.assertIsInstance(unknown.node, SymNode)
        self.assertEqual([symbol.name for symbol in unknown.node.expr.free_symbols], ["u0"])
        with self.assertRaises(GuardOnDataDependentSymNode):
            (unknown == 0).node.guard_bool("", 0)
        self.assertIsInstance((unknown // 3).node.expr, FloorDiv)
        self.assertTrue(unknown.node.hint is None and callable(SymNode.guard_int))
        self.assertEqual(torch.zeros(2).add_(1)._version, 1)
        self.assertIs(nn.modules.transformer._detect_is_causal_mask(None, is_causal=None, size=None), False)
        self.assertIsInstance(torch.export.export(nn.ReLU(), (torch.zeros(2),))._guards_code, list)
        for name in ("_forward_hooks", "_forward_pre_hooks", "_modules", "_buffers"):
            self.assertIsInstance(vars(nn.Module())[name], dict)

        # Only jagrec_torch uses these.
        with self.assertRaises(RuntimeError):
            torch._check(False)
        for name in ("tree_flatten", "tree_flatten_with_path", "tree_leaves", "tree_unflatten", "GetAttrKey"):
            self.assertTrue(callable(getattr(_pytree, name)))
        spec = _pytree.tree_structure((1, [2]))
        self.assertEqual(_pytree.treespec_loads(_pytree.treespec_dumps(spec)), spec)

    def test_torchrec(self):
        from torchrec import quant
        from torchrec.modules.feature_processor_ import PositionWeightedModule
        from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

        self.assertIsNone(KeyedJaggedTensor(["a"], torch.ones(1), lengths=torch.tensor([1]))._stride_per_key_per_rank)
        regroup = KTRegroupAsDict([["a"]], ["x"])
        self.assertEqual((regroup._groups, regroup._keys, regroup._emb_dtype), ([["a"]], ["x"], None))
        self.assertIs(PositionWeightedModule(2)._pre_processed, False)
        tables = [EmbeddingBagConfig(10, 8, "t", DataType.INT8, feature_names=["a"])]
        processed = FeatureProcessedEmbeddingBagCollection(
            EmbeddingBagCollection(tables, is_weighted=True), {"a": PositionWeightedModule(2)}
        )
        self.assertEqual(set(processed._modules), {"_embedding_bag_collection", "_feature_processors"})
        quantized = quant.EmbeddingBagCollection(tables, False, torch.device("cpu"))
        self.assertEqual((list(quantized._key_to_tables.values()), len(quantized._emb_modules)), ([tables], 1))

    def test_managed_collision(self):
        from torchrec.modules import mc_modules

        ids = mc_modules.MCHManagedCollisionModule(2, torch.device("cpu"), mc_modules.LFU_EvictionPolicy(), 1)
        self.assertEqual((ids._zch_size, ids._output_global_offset, ids._input_hash_func), (2, 0, None))
        self.assertEqual(ids._mch_sorted_raw_ids.tolist(), [2**63 - 1] * 2)
        maps = mc_modules.ManagedCollisionCollection({"t": ids}, [EmbeddingBagConfig(2, 8, "t", feature_names=["a"])])
        self.assertEqual(dict(maps._managed_collision_modules), {"t": ids})
        self.assertEqual((maps._created_feature_order, maps._features_order), ([False], []))


if __name__ == "__main__":
    unittest.main()
