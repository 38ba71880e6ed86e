"""This module applies `--jvp`, `--vmap` and any `--grad` among them, with `torch.func`."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.nn import attention

from kernelext.backends.torch import dynamo, gradients, hooks
from kernelext.backends.torch.graphs import BACKWARD
from kernelext.backends.torch.inductor import serialize, tags
from kernelext.backends.torch.lineage import Lineage
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.support.errors import UsageError, first_line

Function = Callable[..., dict[str, Any]]  # it gives its outputs by label

_CUSTOM = "Dynamo's graph keeps only the backward rule of an autograd.Function. Use --grad alone."
_NO_OPS = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class Refused(Exception):
    """`torch.func` can't transform the operation of `node`."""

    def __init__(self, message: str, node: Any) -> None:
        super().__init__(message)
        self.node = node


class Transformation:
    def __init__(self, reach: Reach, request: Request) -> None:
        """Give the cell one element of each mapped input. This must be used inside a snapshot."""
        tensors = list(reach.arrays["torch"].values())
        for label, _ in reach.arrays["numpy"].values():
            if any(label == name for each in request.transforms for name, _ in each.axes):
                raise UsageError(f"--vmap maps tensors, and `{label}` is a NumPy array.")
        self._transforms, self._levels = request.transforms, request.mapped(tensors)
        self._labels = {id(tensor): label for label, tensor in tensors}
        differentiates = any(transform.kind != "vmap" for transform in request.transforms)
        self._chosen = gradients.differentiated(reach, request) if differentiates else set()
        self._whole: dict[int, Any] = {}
        self._elements: dict[int, Any] = {}
        for _, tensor in tensors:
            shape = list(tensor.shape)
            for axes in (axes for axes in self._levels[::-1] if id(tensor) in axes):
                del shape[axes[id(tensor)]]
            element = tensor.new_zeros(shape) if len(shape) < tensor.dim() else tensor
            if id(tensor) in self._chosen and not element.requires_grad:
                # Else Dynamo drops a custom derivative. A leaf couldn't be written to.
                with torch.enable_grad():
                    leaf = element.detach().requires_grad_()
                    element = hooks.unsafe_view(leaf, shape)
            if element is not tensor:
                self._elements[id(tensor)], self._whole[id(element)] = element, tensor
        reach.replace(self._elements)

    def apply(self, module: Any, examples: list[Any]) -> tuple[Any, list[Any], list[str]]:
        """Return the transformed ATen graph, its inputs and its outputs' labels."""
        for node in tags.operations(module):
            if "autograd_function_apply" in str(node.target):
                raise Refused(_CUSTOM, node)
        given = serialize.all_inputs(module, examples)
        inputs = [self._whole.get(id(value), serialize.concrete(value)) for value in given.values()]
        tracing = _Tracing(module, list(given))
        function: Function = tracing.cell
        for transform, axes in zip(self._transforms, self._levels, strict=True):
            if transform.kind == "vmap":
                dims = tuple(axes.get(id(value)) for value in inputs)
                if set(dims) <= {None}:
                    raise UsageError(f"--vmap: the cell doesn't use `{transform.axes[0][0]}`.")
                function = torch.func.vmap(function, dims, randomness="different")
                continue
            chosen = {
                at: self._labels[id(x)] for at, x in enumerate(inputs) if id(x) in self._chosen
            }
            if not chosen:
                raise UsageError(f"--{transform.kind}: the cell uses no input that it could vary.")
            function = (tracing.jvp if transform.kind == "jvp" else tracing.grad)(function, chosen)
        traced, labels = tracing.trace(function, inputs)
        return traced, inputs, labels


class _Tracing(torch.fx.Interpreter):
    """This runs Dynamo's graph under `make_fx`, and gives each new node its source's lines."""

    def __init__(self, module: Any, inputs: list[Any]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._inputs = inputs
        self._at: Any = None
        self._backward = False
        self._lineage: Lineage[Any] = Lineage()

    def run_node(self, node: Any) -> Any:
        self._at = node if node.op.startswith("call") else self._at
        return super().run_node(node)

    def cell(self, *tensors: Any) -> dict[str, Any]:
        outputs = self.run(initial_env=dict(zip(self._inputs, tensors, strict=True)))
        named = zip(self.graph.output_node().args[0], outputs, strict=True)
        return {node.name: value for node, value in named if isinstance(value, torch.Tensor)}

    def jvp(self, function: Function, chosen: dict[int, str]) -> Function:
        def pushed(*tensors: Any) -> dict[str, Any]:
            primals = tuple(tensors[at] for at in chosen)
            ones = tuple(map(_ones, primals))
            inner = _floating(function, tensors, chosen, "--jvp")
            outputs, tangents, rest = torch.func.jvp(inner, primals, ones, has_aux=True)
            return outputs | rest | {f"tangent {label}": t for label, t in tangents.items()}

        return pushed

    def grad(self, function: Function, chosen: dict[int, str]) -> Function:
        def pulled(*tensors: Any) -> dict[str, Any]:
            inner = _floating(function, tensors, chosen, "--grad")
            outputs, pull, _ = torch.func.vjp(inner, *(tensors[at] for at in chosen), has_aux=True)
            with mock.patch.object(self, "_backward", True):
                found = pull({label: _ones(value) for label, value in outputs.items()})
            return {f"grad {label}": g for label, g in zip(chosen.values(), found, strict=True)}

        return pulled

    def trace(self, function: Function, inputs: list[Any]) -> tuple[Any, list[str]]:
        labels: list[str] = []

        def flat(*tensors: Any) -> tuple[Any, ...]:
            tracer = get_proxy_mode().tracer
            create, mark = tracer.create_node, self._mark
            marking = mock.patch.object(
                tracer, "create_node", lambda *a, **k: mark(create(*a, **k))
            )
            with marking, _NoMeta(tensors):
                outputs = function(*tensors)
            labels.extend(outputs)
            return tuple(outputs.values())

        plain = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
        try:
            with (
                torch.autograd.set_multithreading_enabled(False),
                # Fused attention has no forward derivative, and not always a batching rule.
                attention.sdpa_kernel(attention.SDPBackend.MATH),
                torch.enable_grad(),
                dynamo.quiet(),
                warnings.catch_warnings(action="ignore", category=FutureWarning),  # torch's own
            ):
                traced = make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(*plain)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise Refused(first_line(error), self._at) from error
        self._tidy(traced, labels)
        return traced, labels

    def _mark(self, node: Any) -> Any:
        self._at = self._lineage.source(self._at)[0]
        meta = self._at.meta if self._at else {}
        node.meta |= {key: meta.get(key) for key in ("stack_trace", "nn_module_stack")}
        node.meta[BACKWARD] = self._backward
        return node

    def _tidy(self, traced: Any, labels: list[str]) -> None:
        graph = traced.graph
        for node in reversed(graph.nodes):
            if node.target in _NO_OPS:  # autograd's bookkeeping, and nothing differentiates this
                node.replace_all_uses_with(node.args[0])
            elif node.op == "call_function" and not node.meta.get("stack_trace"):
                user = next((u for u in node.users if u.meta.get("stack_trace")), node)
                node.meta["stack_trace"] = user.meta.get("stack_trace")
        graph.eliminate_dead_code()
        for ours, theirs in zip(graph.find_nodes(op="placeholder"), self._inputs, strict=True):
            ours._rename(theirs.name)
            ours.target = ours.name
        for node, label in zip(graph.output_node().args[0], labels, strict=True):
            if node.op == "call_function" and " " in label:
                node._rename(re.sub(r"\W+", "_", label).strip("_"))
        graph.set_codegen(torch.fx.graph.CodeGen())
        traced.recompile()


class _NoMeta(hooks.TorchDispatchMode):
    """This mode corrects a view of a fake tensor's zero tangent, which claims to be on `meta`."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        devices = (x.device for x in inputs if getattr(x, "ndim", 0))
        self._device = next(devices, torch.device("cpu"))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs and kwargs.get("device") == torch.device("meta"):
            kwargs = kwargs | {"device": self._device}
        return op(*args, **kwargs or {})


def _ones(like: Any) -> Any:
    """Make ones of a tensor's shape. With `ones_like`, the graph would depend on that tensor."""
    return torch.ones(like.shape, dtype=like.dtype, device=like.device)


def _floating(
    function: Function, tensors: Sequence[Any], chosen: dict[int, str], flag: str
) -> Callable[..., Any]:
    """Return a function of the chosen inputs, which keeps floating outputs apart from the rest."""

    def split(*some: Any) -> Any:
        inputs = dict(enumerate(tensors)) | dict(zip(chosen, some, strict=True))
        outputs = function(*inputs.values())
        floating = {k: v for k, v in outputs.items() if v.is_floating_point() or v.is_complex()}
        if not floating:
            raise UsageError(f"{flag} needs a floating-point output, and this cell has none.")
        return floating, {k: v for k, v in outputs.items() if k not in floating}

    return split
