"""This module picks the operators that an absent target would, where C++ asks the real device."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from kernelext.backends.torch import hooks, native_functions
from kernelext.backends.torch.on_target import (
    attention,
    attention_rules,
    device_only,
    norms,
    recurrent,
)
from kernelext.backends.torch.on_target.values import NoValues
from kernelext.targets.table import Target

Refused = Callable[[str], None]  # it is told why the real device would raise

_aten = torch.ops.aten
_COMPOSITE = hooks.DispatchKey.CompositeImplicitAutograd
_chosen: dict[Any, Callable[..., Any]] = {}  # by composite operator, while `of` is in force


@contextlib.contextmanager
def of(target: Target, refused: Refused) -> Iterator[None]:
    """Have composite operators decompose as on the target, in eager and in the compilers."""
    assert target.card
    # A rule returns NotImplemented where PyTorch's own decomposition is the target's too.
    rules: dict[Any, Callable[..., Any]] = {
        op: functools.partial(recurrent.call, op)
        for layer in recurrent.LAYERS
        for op in (layer.input, layer.data)
    }
    rules[_aten.scaled_dot_product_attention.default] = attention.attend
    rules |= {_aten.batch_norm.default: norms.batch_norm, _aten.rms_norm.default: norms.rms_norm}
    rules[_aten.embedding_sparse_backward.default] = _sparse_gradient
    thread, key = threading.get_ident(), target.device_type.upper()

    def choose(op: Any, usual: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread and args[0].device.type == target.device_type
        result = rules[op](target, refused, *args, **kwargs) if is_ours else NotImplemented
        return usual(*args, **kwargs) if result is NotImplemented else result

    with contextlib.ExitStack() as stack:
        stack.enter_context(attention_rules.ordered_for(target.card))
        library = stack.enter_context(hooks._scoped_library("aten", "IMPL"))
        for op in rules:
            kernel = functools.partial(choose, op, functools.partial(op._op_dk, _COMPOSITE))
            library.impl(op, kernel, f"Autograd{key}")
            stack.enter_context(mock.patch.dict(_chosen, {op: kernel}))
            if _COMPOSITE not in op.py_kernels:  # a compiler keeps a decomposition of its own
                stack.enter_context(mock.patch.dict(op.py_kernels, {_COMPOSITE: kernel}))
        whole = list(_built_without(key))
        for op in whole:  # it never runs, but an operator that has a kernel isn't decomposed
            library.impl(op, functools.partial(op._op_dk, _COMPOSITE), key)
        for op in (*rules, *whole):
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)
        wrappers = {
            "RNNBase.flatten_parameters": _flatten,
            "run_fallback_kernel": _shapes_by_running,
            "_conv_determine_backend_memory_format": functools.partial(_convolved_layout, target),
        }
        stack.enter_context(hooks.OWN_OPERATORS.wrapping(wrappers))
        yield


def composite(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator that is made of others, as eager PyTorch would on the target."""
    return _chosen.get(op, functools.partial(op._op_dk, _COMPOSITE))(*args, **kwargs)


def _built_without(key: str) -> Iterator[Any]:
    """Yield each composite operator whose own kernel for that device isn't in this build."""
    for name in native_functions.composites_with_kernel(key):
        if not hooks._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
            packet, _, overload = name.partition(".")
            yield getattr(getattr(_aten, packet), overload or "default")


def _sparse_gradient(*args: Any) -> None:
    raise NoValues("an embedding's gradient is a sparse tensor, which only the CPU is traced with")


def _flatten(original: Any, layer: Any) -> None:
    """cuDNN wants a layer's weights in one block of the card's memory, which changes no value."""


def _convolved_layout(target: Target, of_this_build: Any, x: Any, weight: Any, backend: Any) -> Any:
    """These are the rules in aten/src/ATen/native/ConvUtils.h for the layout of the result."""
    if x.device.type != target.device_type:
        return of_this_build(x, weight, backend)
    keeps_layout = target.kind == "metal" or (
        torch.backends.cudnn.enabled
        and x.dtype != torch.float64
        and (target.kind == "cuda" or os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1")
    )
    formats = [hooks.suggest_memory_format(each) for each in (x, weight) if keeps_layout]
    return next(
        (each for each in formats if each != torch.contiguous_format), torch.contiguous_format
    )


def _shapes_by_running(run: Any, mode: Any, op: Any, leaves: Any, tree: Any, error: Any) -> Any:
    """PyTorch runs an operator that has no rule for its shapes on zeros. These are the CPU's."""
    if form := device_only.FORMS.get(op.name()):
        args, kwargs = hooks.tree_unflatten(leaves, tree)
        with mode:
            return form(*args, **kwargs)
    devices = [leaf.device for leaf in leaves if isinstance(leaf, hooks.FakeTensor)]

    def on(device: Any, fake: Any) -> Any:
        with hooks._disable_current_modes():
            meta = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")
        return hooks.FakeTensor(mode, meta, device)

    device = next((each for each in devices if each.type != "cpu"), None)
    if device is None:
        return run(mode, op, leaves, tree, error)
    host = hooks.tree_map_only(hooks.FakeTensor, functools.partial(on, torch.device("cpu")), leaves)
    results = run(mode, op, host, tree, error)
    return hooks.tree_map_only(hooks.FakeTensor, functools.partial(on, device), results)
