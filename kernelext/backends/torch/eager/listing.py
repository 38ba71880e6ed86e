"""This module lists eager operators as a graph and as kernels, with tags in place of origins."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelext.backends.torch import costs as costs
from kernelext.backends.torch import hooks, work
from kernelext.backends.torch.eager.launched import Launched
from kernelext.backends.torch.inductor import tags
from kernelext.backends.torch.on_target import calls, on_host
from kernelext.backends.torch.parts import Generated
from kernelext.model import Edge, Kernel, Node, Stage, Value
from kernelext.support.wording import array_type

# These allocate, read one number, or ask about a tensor.
_NO_KERNEL = re.compile(
    r"(new_)?empty.*|resize(_as)?_|_local_scalar_dense|is_.*|_has_.*|record_stream|_pin_memory"
    r"|_efficientzerotensor|_assert_tensor_metadata|sym_.*"
)
_MOST_SHOWN = 4  # of the tensors in one argument's list


class Listing:
    def __init__(self, labels: dict[int, str]) -> None:
        self.inputs: list[str] = []  # the labels of the notebook's tensors that were read
        self.nodes: list[Node] = []
        self._labels = labels
        self._terminals: list[Node] = []
        self._lines: list[str] = []
        self._kernels: list[Kernel] = []
        self._ids = itertools.count()
        self._counts: collections.Counter[str] = collections.Counter()
        self._values: dict[Hashable, tuple[Edge, str]] = {}  # with the name that the text uses
        self._writers: dict[Hashable, int] = {}  # the last node to change each piece of memory
        self._placements: dict[int, str] = {}  # by a node's id

    def add(
        self, op: Any, args: Any, kwargs: Any, result: Any, changed: list[Any], cause: str = ""
    ) -> None:
        """Add one call, whose tag is its place. `op` is an operator or a Launched.

        A collective may have a `cause`, which says what it is for.
        """
        name = op.name if isinstance(op, Launched) else ""
        taken = costs.tensors((args, kwargs))
        made = costs.tensors(result) or changed
        edges = [self._value(tensor)[0] for tensor in taken]
        writers = (self._writers.get(_memory(tensor), -1) for tensor in taken)
        after = [at for at, edge in zip(writers, edges, strict=True) if at > edge.node]
        short = name or op.overloadpacket.__name__
        given = {} if name else on_host.arguments(op, args, kwargs)
        shown = [*map(self._shown, args), *(f"{k}={self._shown(v)}" for k, v in kwargs.items())]
        variable, origins = self._fresh(short), tags.unplaced([len(self.nodes)])
        launches = bool(name) or _launches(op, taken, made)
        read, written = 0, 0
        if name:  # as in a graph, it is taken to touch all of each tensor that it uses
            read, written = costs.stored_bytes(op.loaded), costs.stored_bytes(changed)
        elif launches:
            read, written = costs.traffic(op, args, kwargs, made, changed)
        flops = None if name else costs.of_call(op, args, kwargs, result) if launches else 0
        outputs = tuple(map(_described, made))
        node = Node(
            next(self._ids),
            name or str(op),
            variable,
            tuple(dict.fromkeys(edges)),
            outputs,
            origins=origins,
            text_line=len(self._lines) + 1,
            details=tuple((k, _plain(v)[:200]) for k, v in given.items() if not costs.tensors(v)),
            flops=flops,
            nbytes=read + written,
            after=tuple(dict.fromkeys(after)),
        )
        self.nodes.append(node)
        typed = f': "{array_type(outputs[0].dtype, outputs[0].shape)}"' if len(made) == 1 else ""
        self._lines.append(f"{variable}{typed} = {node.op}({', '.join(shown)})")
        for at, tensor in enumerate(made):
            self._values[_key(tensor)] = Edge(node.id, at), variable + f"[{at}]" * (len(made) > 1)
        self._writers |= dict.fromkeys(map(_memory, changed), node.id)
        if not launches:
            return
        if name and (settled := op.settled):
            text = settled.text.source.rstrip()
            kernel = Kernel(name, "triton", text, {}, origins, launch=settled.launch)
        else:
            called = name or f"{op.namespace}.{short}"
            kernel = Kernel(called, "library", self._lines[-1], {1: origins}, origins, (short,))
        is_known = flops is not None
        done = None if name else work.of_call(op, args, kwargs, made, read + written, is_known)
        if cause and done and done.exchange:
            done = done._replace(parts=(done.exchange._replace(cause=cause),))
        self._kernels.append(
            dataclasses.replace(
                kernel, bytes_read=read, bytes_written=written, flops=flops, work=done, eager=True
            )
        )

    def place(self, tensor: Any, placements: str) -> None:
        """Note that a tensor is this rank's piece of a DTensor."""
        if (known := self._values.get(_key(tensor))) and not known[0].output:
            self._placements.setdefault(known[0].node, placements)

    def output(self, label: str, tensor: Any) -> None:
        if known := self._values.get(_key(tensor)):
            shape = (_described(tensor),)
            self._terminals.append(Node(next(self._ids), "output", label, (known[0],), shape))

    def generated(self, backward: bool) -> Generated:
        links = {node.text_line or 0: node.origins for node in self.nodes}
        nodes, ends = list(map(self._placed, self.nodes)), tuple(map(self._placed, self._terminals))
        aten = Stage("", "python", "\n".join(self._lines), links, tuple(nodes), ends)
        counts = collections.Counter[str]()
        for kernel in self._kernels:
            counts[kernel.name] += 1
            group = (kernel.name + f" #{counts[kernel.name]}" * (counts[kernel.name] > 1),)
            at, details = kernel.origins[0].id, (("kernel", kernel.name),)
            nodes[at] = dataclasses.replace(nodes[at], group=group, details=details)
        by_kernel = Stage("", "text", "", {}, tuple(nodes), ends)
        kernels = [dataclasses.replace(kernel, backward=backward) for kernel in self._kernels]
        return Generated(backward, {"aten": aten, "kernels": by_kernel}, kernels)

    def _placed(self, node: Node) -> Node:
        words = self._placements.get(node.id)
        return dataclasses.replace(node, sharding=words) if words else node

    def _value(self, tensor: Any) -> tuple[Edge, str]:
        """Return where a tensor comes from. One that no listed operator made is an input."""
        if (key := _key(tensor)) not in self._values:
            label = self._labels.get(id(tensor))
            self.inputs += [label] if label else []
            name = label or self._fresh("value")
            self._terminals.append(Node(next(self._ids), "input", name, (), (_described(tensor),)))
            self._values[key] = Edge(self._terminals[-1].id, 0), name
        return self._values[key]

    def _fresh(self, name: str) -> str:
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}_{self._counts[name] - 1}"

    def _shown(self, value: Any) -> str:
        if torch.is_tensor(value):
            return self._value(value)[1]
        if not isinstance(value, list | tuple):
            return _plain(value, repr)
        most = _MOST_SHOWN if len(value) > 2 * _MOST_SHOWN else len(value)
        more = [f"... {len(value) - most} more"] * (len(value) > most)
        return f"[{', '.join([*map(self._shown, value[:most]), *more])}]"


def _plain(value: Any, show: Callable[[Any], str] = str) -> str:
    """Show an argument. An object that has only an address is shown by its class."""
    if isinstance(value, torch.ScriptObject):
        return str(value._type().name())
    return type(value).__name__ if " at 0x" in (text := show(value)) else text


def _launches(op: Any, taken: list[Any], made: list[Any]) -> bool:
    name = op.overloadpacket.__name__
    if calls.is_view(op) or _NO_KERNEL.fullmatch(name) or op.namespace in ("profiler", "prim"):
        return False
    if name in ("_to_copy", "copy_") and len({t.device.type for t in (*taken, *made)}) > 1:
        return False  # a transfer between the host and the device is no kernel
    return not made or any(tensor.is_nested or tensor.numel() for tensor in made)


def _memory(tensor: Any) -> Hashable:
    is_dense = tensor.layout == torch.strided and hooks._has_storage(tensor)
    return StorageWeakRef(tensor.untyped_storage()) if is_dense else id(tensor)


def _key(tensor: Any) -> Hashable:
    """Identify a value without keeping it alive, which would make autograd copy its gradient."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return id(tensor)
    return _memory(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _described(tensor: Any) -> Value:
    shape = () if tensor.is_nested else tuple(tensor.shape)
    return Value(shape, str(tensor.dtype).removeprefix("torch."))
