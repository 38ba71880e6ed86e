"""This module describes the work of an ATen call.

Its own rules are for products, convolutions, attention and recurrent layers. `sweeps` has the rest.
"""

import contextlib
import contextvars
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from kernelext.backends.torch import sweeps
from kernelext.backends.torch.sharding import collectives
from kernelext.backends.torch.sweeps import Call, size
from kernelext.model.work import (
    Attention,
    Convolution,
    Part,
    Precision,
    Product,
    Recurrence,
    Sweep,
    Work,
    precision_of,
)

_NO_BLOCK_MASK = 2**30  # FlexAttention's block size when it has no mask
_assumed: contextvars.ContextVar[tuple[str, ...] | None] = contextvars.ContextVar(
    "tf32", default=None
)


class _NoPeak(Exception):
    """A product's type is one that no card has a peak for, such as a complex one."""


def with_tf32() -> tuple[str, ...]:
    """Return which of "matmul", "conv" and "rnn" may use TF32 now."""
    if (assumed := _assumed.get()) is not None:
        return assumed
    cudnn: Any = torch.backends.cudnn
    owners = {"matmul": torch.backends.cuda.matmul, "conv": cudnn.conv, "rnn": cudnn.rnn}
    return tuple(name for name, owner in owners.items() if owner.fp32_precision == "tf32")


@contextlib.contextmanager
def assuming_tf32(names: tuple[str, ...]) -> Iterator[None]:
    """Take the notebook's answer to `with_tf32`, in the helper process."""
    token = _assumed.set(names)
    try:
        yield
    finally:
        _assumed.reset(token)


def of_call(op: Any, args: Any, kwargs: Any, made: list[Any], nbytes: int, counted: bool) -> Work:
    """Describe a call. `counted` says whether `costs` has a rule for its FLOPs."""
    if collectives.kind(op):
        return Work((collectives.exchange(op, args, kwargs, made),), "dnn")
    name, rule = _rule(op)
    call = Call(op, name, args, kwargs, made, nbytes)
    is_known = op.namespace in ("aten", "prims", "inductor", "higher_order")
    tensors = [each for each in (*args, *made[:1]) if isinstance(each, torch.Tensor)]
    if is_known and all(t.layout == torch.strided and not t.is_nested for t in tensors):
        with contextlib.suppress(_NoPeak):  # which leaves it a gap
            if work := rule(call) if rule else sweeps.of_call(call, counted):
                return work
    return Work((Sweep(nbytes),), gap=f"{op.namespace}.{name}")


@functools.cache
def _rule(op: Any) -> tuple[str, Callable[[Call], Work] | None]:
    name = getattr(op, "overloadpacket", op).__name__
    return name, next((rule for names, rule in _RULES.items() if re.fullmatch(names, name)), None)


def _precision(tensor: Any, setting: str) -> Precision:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if found := precision_of(dtype, dtype == "float32" and setting in with_tf32()):
        return found
    raise _NoPeak


def _times(like: Any, m: int, n: int, k: int, setting: str = "matmul") -> Product:
    nbytes = (m * k + k * n + m * n) * like.element_size()
    return Product(1, m, n, k, _precision(like, setting), nbytes)


def _product(call: Call) -> Work:
    adds = "add" in call.name
    a, b = call.args[adds : adds + 2]
    m, k = a.shape[-2:] if a.dim() > 1 else (1, len(a))
    n = b.shape[-1] if b.dim() > 1 else 1
    steps = [step for each in (a, b) for step in each.stride()[-2:] if step > 1]
    aligned = all(step * a.element_size() % 16 == 0 for step in (*steps, n))
    batch, precision = math.prod(a.shape[:-2]), _precision(a, "matmul")
    has_bias = adds and call.args[0].dim() == 1
    parts: list[Part] = [Product(batch, m, n, k, precision, call.nbytes, aligned, has_bias)]
    # An addend other than a bias is first copied to the result.
    if adds and call.args[0].dim() > 1 and call.kwargs.get("beta", 1) and call.name[-1] != "_":
        parts.append(Sweep(size(call.args[0]) + size(call.made[0])))
    return Work(tuple(parts), "blas")


def _grouped(call: Call) -> Work:
    """The groups' sizes are in a tensor, so they are taken to be equal."""
    a, b, out = call.args[0], call.args[1], call.made[0]
    groups = max(len(each) if each.dim() == 3 else 1 for each in (a, b, out))
    sizes = [*out.shape[-2:], a.shape[-1]]
    # The groups share the rows, the columns or, where both operands are matrices, the depth.
    if (axis := {(2, 3): 0, (3, 2): 1, (2, 2): 2}.get((a.dim(), b.dim()))) is not None:
        sizes[axis] = -(-sizes[axis] // groups)
    m, n, k = sizes
    return Work((Product(groups, m, n, k, _precision(a, "matmul"), call.nbytes),), "blas")


def _linear(call: Call) -> Work:
    """Metal runs a linear layer whole, and its backward pass too."""
    x, weight = call.args[0], call.args[2 if "backward" in call.name else 1]
    m, n, k = math.prod(x.shape[:-1]), math.prod(weight.shape[:-1]), x.shape[-1]
    shapes = [(m, k, n), (n, k, m)] if "backward" in call.name else [(m, n, k)]
    wanted = call.args[3] if "backward" in call.name else [True]
    parts = [_times(x, *shape) for shape, on in zip(shapes, wanted, strict=False) if on]
    return Work(tuple(parts) or (Sweep(call.nbytes),), "blas")


def _convolution(call: Call) -> Work:
    given, is_backward = call.given(), "backward" in call.name
    x, weight, is_transposed = given["input"], given["weight"], given["transposed"]
    y = given["grad_output"] if is_backward else call.made[0]
    wide, narrow = (y, x) if is_transposed else (x, y)
    conv = Convolution(
        "data" if is_transposed != is_backward else "result",
        len(x),
        wide.shape[1],
        narrow.shape[1],
        given["groups"],
        tuple(wide.shape[2:]),
        tuple(narrow.shape[2:]),
        tuple(weight.shape[2:]),
        _precision(x, "conv"),
        strided=max(given["stride"]) > 1,
        channels_last=any(t.dim() > 3 and t.stride(1) == 1 < t.stride(-1) for t in (x, weight)),
    )
    if is_backward:
        parts: tuple[Part, ...] = conv, conv._replace(computes="weights"), Sweep(size(y), "rows")
        wanted = zip(parts, given["output_mask"], strict=True)
        return Work(tuple(part for part, on in wanted if on), "dnn")
    # cuDNN leaves the bias to a kernel of PyTorch's. PyTorch's own depthwise kernel adds it.
    has_bias = given["bias"] is not None and not conv.groups == conv.channels_in > 1
    return Work((conv, *[Sweep(2 * size(y), indexed=y.numel())] * has_bias), "dnn")


def _attention(call: Call) -> Work:
    is_backward = "backward" in call.name
    kernels: tuple[Literal["flash", "cudnn", "flex"], ...] = ("flash", "cudnn", "flex")
    kernel = next((each for each in kernels if each in call.name), None)
    if kernel == "flex":  # what a block mask skips is in its values, so it is taken to be half
        q, k, v = call.args[:3]
        mask = call.args[9 if is_backward else 4]
        is_causal = _NO_BLOCK_MASK not in [each for each in mask if isinstance(each, int)]
    else:
        q, k, v = call.args[is_backward : is_backward + 3]
        is_causal = bool(call.given().get("is_causal"))
    precision = _precision(q, "matmul" if kernel == "flex" else "")
    sizes = math.prod(q.shape[:-2]), q.shape[-2], k.shape[-2], (q.shape[-1] + v.shape[-1]) // 2
    part = Attention(kernel or "efficient", *sizes, precision, call.nbytes, is_causal, is_backward)
    return Work((part,), None if kernel == "flex" else "dnn")


def _transformer(call: Call) -> Work:
    """These are the kernels behind the fast paths of `torch.nn`'s attention and encoder layer."""
    given, x = call.given(), call.args[0]
    batch, length, width = x.shape
    heads, tokens = given.get("num_heads") or given["num_head"], batch * length
    sizes = batch * heads, length, length, width // heads
    parts: list[Part] = [
        _times(x, tokens, 3 * width, width),
        Sweep(6 * size(x)),
        Attention("efficient", *sizes, _precision(x, ""), 4 * size(x)),
        _times(x, tokens, width, width),
    ]
    # Only a GPU's fused attention, which takes no mask and gives no weights, keeps no scores.
    is_fused = x.is_cuda and given.get("mask") is None and not given.get("need_weights")
    scores = batch * heads * length**2 * x.element_size()
    scratch = 4 * size(x) if is_fused else 2 * size(x) + scores
    if (first := given.get("ffn_weight_1")) is not None:
        scratch = max(scratch, size(x) + tokens * len(first) * x.element_size())
        parts += [_times(x, tokens, len(first), width), _times(x, tokens, width, len(first))]
        parts += [Sweep(3 * size(x)), Sweep(2 * size(x), "rows")] * 2
    # Each part is an ATen call of its own.
    return Work(tuple(parts), "dnn", tensors=10 * len(parts), scratch=scratch)


def _recurrent(call: Call) -> Work:
    """Each layer multiplies all of its inputs at once, and its state once for each step."""
    given, is_backward = call.given(), "backward" in call.name
    x = given["input"]
    tokens = math.prod(x.shape[:-1])
    steps = len(given.get("batch_sizes") or ()) or x.shape[given["batch_first"]]
    matrices = [each for each in given.get("weight") or given["params"] if each.dim() == 2]
    per_layer = len(matrices) // (given["num_layers"] * (1 + given["bidirectional"]))
    parts: list[Part] = []
    for at, matrix in enumerate(matrices):
        n, k = matrix.shape
        if at % per_layer:
            parts.append(Recurrence(steps, _times(x, -(-tokens // steps), n, k, "rnn")))
        else:
            parts.append(_times(x, tokens, n, k, "rnn"))
        parts += [_times(x, n, k, tokens, "rnn")] * is_backward  # the matrix's own gradient
    return Work(tuple(parts), "dnn", tensors=10 * len(matrices))


_RULES: dict[str, Callable[[Call], Work]] = {
    r"b?mm|mv|v?dot|(b?addb?mm|addmv)_?|_addmm_activation|_int_mm|_scaled_mm(_v2)?": _product,
    r"_(scaled_)?grouped_mm": _grouped,
    r"linear(_backward)?": _linear,
    r"_?convolution(_backward)?": _convolution,
    r"_scaled_dot_product_.*|flex_attention(_backward)?": _attention,
    r"_transformer_encoder_layer_fwd|_native_multi_head_attention": _transformer,
    r"_?((cudnn|miopen)_rnn|lstm_mps)(_backward)?": _recurrent,
}
