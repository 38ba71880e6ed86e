"""This module counts the FLOPs and bytes of an ATen operator, and of one of Inductor's loops."""

import math
import re
from typing import Any

import torch
from torch.utils import flop_counter

from kernelext.backends.torch import hooks
from kernelext.backends.torch.sharding import collectives

_FREE = re.compile(
    ".*(copy|clone|convert_element|view|slice|select|index|gather|embedding|cat|pad|full|empty|zero"
    "|ones|fill|where|sort|topk|flip|repeat|getitem|device_put|assert|offsets_to_indices).*"
    "|rev|eq|ne|[lg][te]|isnan|isinf|scatter|stack|split.*|tri[lu]|logical.*|rand.*|.*random"
)
_FOLDS = re.compile(
    r"sum|mean|prod|a?(max|min)|arg(max|min)|var.*|cum.*|.*_pool.*|logsumexp|prepare_softmax.*"
)
_RECURRENT = re.compile(r"_?((cudnn|miopen)_rnn|lstm_mps|mkldnn_rnn_layer)(_backward)?")
_ADDS = re.compile(r"index_(add|reduce)|scatter_(add|reduce)")
# These change a part of their first argument.
_UPDATES = re.compile(
    r"(_unsafe)?_?index_(put|copy|add|reduce|fill)(_impl)?_?|scatter(_add|_reduce)?_?"
    r"|(slice|select|diagonal|as_strided)_scatter"
)
_READS_WHAT_IT_GIVES = {"embedding", "index", "_unsafe_index", "gather", "index_select", "take"}
_OVERWRITES = re.compile(
    r"(_foreach_)?(copy|zero)_|(fill|uniform|normal|bernoulli)_|.*_like|new_.*"
)
# Eager runs these whole. Each figure is the arithmetic in its decomposition, for one element.
_PER_ELEMENT = {
    **{"_softmax": 5, "_safe_softmax": 5, "_log_softmax": 5, "native_dropout": 2},
    **{"_softmax_backward_data": 4, "_log_softmax_backward_data": 4, "native_dropout_backward": 2},
    **{"native_layer_norm": 5, "native_group_norm": 5, "_fused_rms_norm": 4},
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"), 5),
    **{"native_layer_norm_backward": 13, "_fused_rms_norm_backward": 9},
    **dict.fromkeys(("native_batch_norm_backward", "cudnn_batch_norm_backward"), 9),
    **{"nll_loss_forward": 2, "nll_loss_backward": 1, "mse_loss": 3, "mse_loss_backward": 3},
    **{"linalg_vector_norm": 2, "_foreach_norm": 2, "embedding_dense_backward": 1},
    **{"_fused_adam": 13, "_fused_adamw": 14, "_fused_sgd": 4},
    **{"_amp_foreach_non_finite_check_and_unscale": 1, "_amp_update_scale": 1},
}


def tensors(values: Any) -> list[Any]:
    return [value for value in hooks.tree_leaves(values) if isinstance(value, torch.Tensor)]


class _Unknown(Exception):
    """A size depends on data."""


def _present(value: Any) -> Any:
    """Return a fake value at the sizes of this trace, even if some of them are symbolic."""
    if isinstance(value, torch.fx.Node):
        return hooks.tree_map(_present, value.meta.get("val"))
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        if value.node.hint is None:
            raise _Unknown
        return value.node.hint
    if not isinstance(value, torch.Tensor) or value.is_nested or isinstance(value.numel(), int):
        return value
    with hooks._disable_current_modes():
        return torch.empty([*map(_present, value.shape)], dtype=value.dtype, device="meta")


def at_present_sizes(node: Any) -> Any:
    """Return a node's arguments, keywords and result, or None if a size depends on data."""
    try:
        return hooks.tree_map(_present, (node.args, node.kwargs, node))
    except _Unknown:
        return None


def _name(op: Any) -> str:
    if collectives.is_distributed(op):  # whose `scatter_` and `gather_` aren't ATen's
        return "collective"
    return str(getattr(getattr(op, "overloadpacket", op), "__name__", ""))


def flops(node: Any) -> int | None:
    if "val" not in node.meta:
        return None if "example_value" in node.meta else 0
    if call := at_present_sizes(node):
        return of_call(node.target, *call)
    return None if tensors(node.meta["val"]) else 0


def of_call(op: Any, args: Any, kwargs: Any, result: Any) -> int | None:
    """Return the FLOPs of one call of an operator, or None if there is no rule for it."""
    taken, made, name = tensors((args, kwargs)), tensors(result), _name(op)
    if name.startswith("sym_") or collectives.is_distributed(op):  # the former reads a size
        return 0
    if any(tensor.is_nested for tensor in (*taken, *made)):
        return None
    if not (floating := [t for t in taken if t.is_floating_point() or t.is_complex()]):
        return 0
    # torch has formulas for only some of these. Like them, this counts masked scores too.
    if name.startswith(("_scaled_dot_product", "flex_attention")):
        q, k, v = (t.shape for t in args[name.startswith("_") and "backward" in name :][:3])
        scores = 2 * q.numel() // q[-1] * k[-2]
        # The backward pass computes the scores again, and then four gradients.
        return int(scores * (3 * q[-1] + 2 * v[-1] if "backward" in name else q[-1] + v[-1]))
    if _RECURRENT.fullmatch(name):  # each step multiplies by each matrix, and backward twice
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False))
        held = tensors(
            [value for key, value in given.items() if key.startswith(("weight", "params"))]
        )
        weights = sum(weight.numel() for weight in held if weight.dim() == 2)
        steps = given["input"].numel() // given["input"].shape[-1]
        return int(2 * steps * weights * (2 if "backward" in name else 1))
    if name.endswith("grouped_mm"):  # if both are matrices, the groups share the depth
        groups = len(made[0]) if args[0].dim() == args[1].dim() == 2 else 1
        return int(2 * made[0].numel() * args[0].shape[-1] // groups)
    if name in ("linear", "linear_backward"):  # which Metal runs whole
        weight, products = (args[2], sum(args[3][:2])) if "backward" in name else (args[1], 1)
        return int(2 * products * args[0].numel() * weight.numel() // weight.shape[-1])
    if name in ("_transformer_encoder_layer_fwd", "_native_multi_head_attention"):
        x, is_layer = args[0], name.startswith("_transformer")
        matrices = [args[at] for at in ((3, 5, 14, 16) if is_layer else (5, 7))]
        per_token = sum(matrix.numel() for matrix in matrices) + 2 * x.shape[-2] * x.shape[-1]
        return int(2 * per_token * x.numel() // x.shape[-1])
    if formula := flop_counter.flop_registry.get(getattr(op, "overloadpacket", None)):
        return int(formula(*args, **kwargs, out_val=result))
    if _accumulates(name, args, kwargs):
        return _updated(name, args)
    first = sum(tensor.numel() for tensor in tensors(args[:1]))
    name = name if name.endswith("__") else name.removesuffix("_")  # as it is when not in place
    if name in _PER_ELEMENT:
        return _PER_ELEMENT[name] * (args[1].numel() if name.startswith("nll") else first)
    if getattr(op, "is_view", False) or _FREE.fullmatch(name):
        return 0
    if name.startswith("_foreach"):
        return first
    if torch.Tag.pointwise in getattr(op, "tags", ()):
        return sum(t.numel() for t in made)
    return int(floating[0].numel()) if _FOLDS.fullmatch(name) else None


def _accumulates(name: str, args: Any, kwargs: Any) -> bool:
    is_put = "index_put" in name and (kwargs.get("accumulate") or (args[3:] and args[3] is True))
    return bool(is_put or _ADDS.match(name))


def _updated(name: str, args: Any) -> int:
    """Return how many elements an update writes, if no index repeats."""
    whole = args[0]
    if "index_put" in name:
        chosen = [index for index in args[1] if index is not None]
        if any(index.dtype in (torch.bool, torch.uint8) for index in chosen):
            return int(whole.numel())
        others = (
            n for at, n in enumerate(whole.shape) if at >= len(args[1]) or args[1][at] is None
        )
        return math.prod(others) * math.prod(torch.broadcast_shapes(*(i.shape for i in chosen)))
    if name.startswith("index_"):
        return (
            int(whole.numel() // max(whole.shape[args[1]], 1) * args[2].numel())
            if whole.dim()
            else 1
        )
    return int(args[2 if name.startswith("scatter") else 1].numel())


def _of_update(name: str, args: Any, kwargs: Any) -> tuple[int, int]:
    """Return the bytes that an update reads and writes when it is made in place."""
    part = min(_updated(name, args) * args[0].element_size(), _size(args[0]))
    others = {id(tensor): tensor for tensor in tensors((args[1:], kwargs))}
    return sum(map(_stored, others.values())) + part * _accumulates(name, args, kwargs), part


def of_update(node: Any) -> tuple[int, int] | None:
    """Return a node's bytes read and written, if it changes just a part of a tensor."""
    name = _name(getattr(node, "target", None))
    if not (_UPDATES.fullmatch(name) and "val" in node.meta):  # Dynamo's nodes have no "val"
        return None
    try:
        return _of_update(name, *hooks.tree_map(_present, (node.args, node.kwargs)))
    except _Unknown:
        return None


def _is_written_back(node: Any) -> bool:
    """Say whether this is the `copy_` that stands for an update's being made in place."""
    if _name(node.target) != "copy_":
        return False
    target, value = node.args[:2]
    while _UPDATES.fullmatch(_name(getattr(value, "target", None))):
        value = value.args[0]
    return bool(value is target)


def nbytes(node: Any) -> int:
    """Return the bytes that the node would read and write if it were a kernel of its own."""
    name = _name(node.target)
    if getattr(node.target, "is_view", False) or name == "getitem" or _is_written_back(node):
        return 0
    if collectives.is_wait(node.target):
        return 0
    if counted := of_update(node):
        return sum(counted)
    try:
        taken, made = (tensors([*map(_present, each)]) for each in (node.all_input_nodes, [node]))
    except _Unknown:
        return 0
    return sum(
        map(_size, [*(made if name in _READS_WHAT_IT_GIVES else taken), *made] if made else ())
    )


def traffic(
    op: Any, args: Any, kwargs: Any, made: list[Any], changed: list[Any]
) -> tuple[int, int]:
    """Return the bytes that an eager operator reads and writes. `changed` are its arguments."""
    name, taken = _name(op), tensors((args, {k: v for k, v in kwargs.items() if k != "out"}))
    if collectives.kind(op):
        taken = collectives.operands(op, args, kwargs).sent
    if changed and _UPDATES.fullmatch(name):
        return _of_update(name, args, kwargs)
    written = {id(tensor): tensor for tensor in (*made, *changed)}
    read = {id(tensor): tensor for tensor in taken}
    if name in _READS_WHAT_IT_GIVES:
        read = {id(tensor): tensor for tensor in (*taken[1:], *made)}
    elif name in ("_embedding_bag", "_embedding_bag_forward_only"):
        table, indices = taken[:2]
        rows = min(indices.numel() * table.shape[1] * table.element_size(), _size(table))
        return rows + sum(map(_stored, taken[1:])), sum(map(_size, made))
    elif _OVERWRITES.fullmatch(name):
        is_new = name.endswith("_like") or name.startswith("new_")
        read = {key: each for key, each in read.items() if key not in written and not is_new}
    return sum(map(_stored, read.values())), sum(map(_size, written.values()))


def stored_bytes(tensors: list[Any]) -> int:
    return sum(map(_stored, {id(tensor): tensor for tensor in tensors}.values()))


def _size(tensor: Any) -> int:
    return 0 if tensor.is_nested else int(tensor.numel() * tensor.element_size())


def _stored(tensor: Any) -> int:
    """Return a tensor's bytes, where an element that is broadcast counts once."""
    if tensor.is_nested or tensor.layout != torch.strided:
        return _size(tensor)
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return int(math.prod(sizes) * tensor.element_size())
