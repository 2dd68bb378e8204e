"""jagrec's modules in place of TorchRec's, as leaves for torch.export. Importing it registers torch.ops.jagrec.leaf."""

from .binding import JagrecError
from .leaves import Leaf, with_leaves
from .metadata import describe, rebuild
from .programs import export, leaf_nodes

__all__ = ["JagrecError", "Leaf", "describe", "export", "leaf_nodes", "rebuild", "with_leaves"]
