"""This module carries out a collective with no other rank, as if each held this one's data.

An inspection must never wait for another rank, which may not be running the cell at all.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target.on_host import arguments
from kernelext.backends.torch.on_target.values import NoValues
from kernelext.backends.torch.sharding import collectives, placements

_TAKES_A_PIECE = ("reduce-scatter", "scatter", "all-to-all")
_BY_OBJECT = ("broadcast_object_list", "scatter_object_list", "recv_object_list")
_FUNCTIONAL = "_c10d_functional"  # the namespace of the collectives that return new tensors
_made_up: weakref.WeakSet[Any] = weakref.WeakSet()  # storages


@contextlib.contextmanager
def throughout() -> Iterator[None]:
    """Also catch the collectives that no mode sees, and forget afterwards what was made up.

    A compiler turns every mode off to compute with a constant, such as `torch.tensor(3)`.
    """
    thread = threading.get_ident()

    def kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return op._op_dk(hooks.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        return carry_out(op, args, kwargs, contextlib.nullcontext())

    with contextlib.ExitStack() as stack:
        stack.callback(_made_up.clear)
        library = stack.enter_context(hooks._scoped_library(_FUNCTIONAL, "IMPL"))
        for op in _functional():
            for key in "CPU", "CUDA":
                library.impl(op, functools.partial(kernel, op), key)
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)
        yield


@functools.cache
def _functional() -> list[Any]:
    """Return the collectives that a compiled graph can hold."""
    names = (each.partition("::") for each in hooks._dispatch_get_all_op_names())
    space = hooks.functional_collectives
    ops = (getattr(space, name).default for within, _, name in names if within == _FUNCTIONAL)
    return list(filter(collectives.kind, ops))


def carry_out(op: Any, args: Any, kwargs: Any, mode: Any) -> Any:
    """Do a collective's work with ordinary operators, which `mode` carries out."""
    kind, given = collectives.kind(op), arguments(op, args, kwargs)
    group, sent, written = collectives.operands(op, args, kwargs)
    if given.get("root_rank") != group.rank and _is_within(*_BY_OBJECT):
        raise NoValues("this needs an object from another rank")  # made-up bytes can't be unpickled
    if "any_source" in op.name() and _is_within("recv"):
        raise NoValues("this asks which rank has sent something")
    if any(tensor.layout != torch.strided for tensor in sent):
        raise NoValues("the size of a sparse tensor's collective depends on the other ranks")
    blanks: Any = written
    if is_functional := op.namespace != "c10d" and not written:
        shapes = hooks.tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        blanks = op(*shapes[0], **shapes[1])
    outputs, structure = hooks.tree_flatten(blanks)
    with torch.no_grad(), mode:
        for at, output in enumerate(outputs):
            is_paired = len(sent) == len(outputs) and (kind != "all-to-all" or len(sent) == 1)
            source = sent[(at if is_paired else group.rank) % len(sent)] if sent else output
            if sizes := given.get("input_split_sizes"):
                source = source.split(sizes)[group.rank]
            elif kind in _TAKES_A_PIECE and is_paired and source.numel() % group.size == 0:
                source = source.reshape(group.size, source.numel() // group.size)[group.rank]
            if _is_sum(given.get("reduce_op")) and source.dtype != torch.bool:
                source = source * group.size
            if is_functional:
                outputs[at] = _filled(output, source).clone()
                mark_made_up(outputs[at])
            elif source is not output:
                output.data.copy_(_filled(output, source))  # a collective counts as no write
            if not is_functional and (kind != "broadcast" or given.get("root_rank") != group.rank):
                mark_made_up(output)
    if op.namespace != "c10d":
        return hooks.tree_unflatten(outputs, structure) if is_functional else _given(op, given)
    done: Any = torch.futures.Future()
    done.set_result(outputs)
    work = hooks._create_work_from_future(done).boxed()
    return (None, work, (args[0], work))[len(op._schema.returns)]


def is_made_up(tensor: Any) -> bool:
    """Say whether a tensor's values depend on what other ranks were taken to hold."""
    return any(storage in _made_up for storage in _storages(tensor))


def mark_made_up(tensors: Any) -> None:
    _made_up.update(_storages(tensors))


def _storages(values: Any) -> list[Any]:
    tensors = (placements.local(x) for x in hooks.tree_leaves(values) if torch.is_tensor(x))
    dense = (x for x in tensors if x.layout == torch.strided and hooks._has_storage(x))
    return [tensor.untyped_storage() for tensor in dense]


def _on_meta(tensor: Any) -> Any:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _filled(like: Any, source: Any) -> Any:
    """Repeat or cut the source's elements until they have another tensor's shape."""
    if not source.numel():
        return source.new_zeros(like.shape)
    repeated = source.reshape(-1).repeat(-(-like.numel() // source.numel()))
    return repeated[: like.numel()].view(like.shape)


def _given(op: Any, given: dict[str, Any]) -> Any:
    """Return the argument that a functional collective has written to."""
    return given.get("out", given[op._schema.arguments[0].name])


def _is_sum(reduction: Any) -> bool:
    if isinstance(reduction, torch.ScriptObject):
        return bool(reduction.op() == int(torch.distributed.ReduceOp.SUM))
    return reduction == "sum"


def _is_within(*functions: str) -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name not in functions:
        frame = frame.f_back
    return bool(frame)
