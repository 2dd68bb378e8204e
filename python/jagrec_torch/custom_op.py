"""torch.ops.jagrec.leaf: any module of the library, as one custom op.

The op has no state. A node's arguments say which module it is and bring its weights, so a saved program needs nothing
from the process that exported it.
"""

# mypy: disable-error-code="import-not-found"

from collections.abc import Sequence

import torch

from .binding import DYNAMIC, Op, TensorType

Inputs = Sequence[torch.Tensor | None]

_ops: dict[tuple[str, str, str | None], Op] = {}


def types_of(tensors: Inputs) -> list[TensorType | None]:
    """Symbolic sizes become DYNAMIC, without a guard on their values."""
    return [
        None
        if tensor is None
        else TensorType(
            str(tensor.dtype).removeprefix("torch."),
            tuple(DYNAMIC if isinstance(size, torch.SymInt) else size for size in tensor.shape),
        )
        for tensor in tensors
    ]


def op_for(metadata: str, input_spec: str, slots: Inputs) -> Op:
    """Made once for each module, structure and width of ids."""
    ids = slots[0] if slots else None
    key = (metadata, input_spec, None if ids is None else ids.dtype)
    if key not in _ops:
        _ops[key] = Op(metadata, input_spec, types_of(slots))
    return _ops[key]


def _run(metadata: str, input_spec: str, slots: Inputs, parameters: Inputs) -> list[torch.Tensor]:
    tensors = [None if tensor is None else tensor.detach().contiguous() for tensor in (*slots, *parameters)]
    outputs = op_for(metadata, input_spec, slots).run(tensors, torch.from_dlpack)
    # PyTorch forbids a custom op to return its input, as position weighting does the ids.
    addresses = {tensor.data_ptr() for tensor in tensors if tensor is not None}
    return [output.clone() if output.data_ptr() in addresses else output.contiguous() for output in outputs]


def _infer(metadata: str, input_spec: str, slots: Inputs, parameters: Inputs) -> list[torch.Tensor]:
    new_size = torch.library.get_ctx().new_dynamic_size
    return [
        torch.empty([new_size() if size == DYNAMIC else size for size in sizes], dtype=getattr(torch, dtype))
        for dtype, sizes in op_for(metadata, input_spec, slots).infer(types_of([*slots, *parameters]))
    ]


# The parameters have a list of their own. Autograd would overlook them in one that holds None, and a backward pass
# would then skip the tables in silence, instead of saying that the op has no gradient.
leaf = torch.library.custom_op(
    "jagrec::leaf",
    _run,
    mutates_args=(),
    device_types="cpu",
    schema="(str metadata, str input_spec, Tensor?[] slots, Tensor[] parameters) -> Tensor[]",
)
leaf.register_fake(_infer)
