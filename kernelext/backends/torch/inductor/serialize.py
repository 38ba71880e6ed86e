"""This module serialises an FX graph for the helper process, with tensors as descriptions."""

import io
import operator
import pickle
import pkgutil
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import stand_ins
from kernelext.backends.torch.triton import written

# What any process has once it has imported Inductor.
_BUILT_IN_OPS = {"aten", "prims", "prim", "inductor", "profiler", "mkldnn", "mkl", "onednn"}
_BUILT_IN_OPS |= {
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
}  # see `groups.defined`
_BUILT_IN_MODULES = {"torch", "builtins", "operator", "_operator", "math", "collections", "sympy"}
_BUILT_IN_MODULES |= {"copyreg", "kernelext", "triton"}
# The others keep part of their meaning in tables or metadata on the side.
_PLAIN_HIGHER_ORDER = {"cond", "while_loop", "autograd_function_apply"}
_PLAIN_HIGHER_ORDER |= {"triton_kernel_wrapper_mutation"}
_KEPT_META = (
    *("stack_trace", "val", "example_value", "eager_input_vals", "original_aten", "recompute"),
    *("user_visible_output_idxs", "original_output_strides", "static_input_idxs", "tensor_dict"),
)


class NotPortable(Exception):
    """The graph holds something that exists only in the notebook."""


class Described(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: Any
    device: Any
    requires_grad: bool
    is_leaf: bool
    is_parameter: bool

    def fake(self, device: Any = None) -> Any:
        """Make a tensor like the one described. This must be called under a fake mode."""
        device = device or self.device
        tensor = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)
        if self.offset:
            size = self.offset + tensor.untyped_storage().nbytes() // tensor.element_size()
            whole = tensor.new_empty(size)
            tensor = whole.as_strided(self.shape, self.stride, self.offset).detach()
        if self.requires_grad and not self.is_leaf:
            with torch.enable_grad():
                return tensor.copy_(torch.empty_like(tensor, requires_grad=True))
        if self.is_parameter:
            return torch.nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)


class Symbolic(NamedTuple):
    """A Symbolic is a size of an input that the user has marked as dynamic."""

    expression: str
    hints: tuple[tuple[str, int], ...]  # each symbol's value in this trace


def describe(tensor: Any, size: Callable[[Any], Any] | None = None) -> Described:
    size = size or concrete
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter, hooks.FakeTensor)
    if not plain or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise NotPortable(f"a {type(tensor).__name__} with layout {tensor.layout}")
    return Described(
        tuple(map(size, tensor.shape)),
        tuple(map(size, tensor.stride())),
        concrete(tensor.storage_offset()),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        tensor.is_leaf,
        isinstance(tensor, torch.nn.Parameter),
    )


def concrete(size: Any) -> Any:
    """Return a symbolic size's value in this trace. One that depends on data becomes 1."""
    if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size.node.hint if size.node.hint is not None else 1
    return size


def _symbolic(size: Any) -> Any:
    if not isinstance(size, torch.SymInt) or size.node.hint is None:
        return concrete(size)
    expression, values = size.node.expr, size.node.shape_env.backed_var_to_val
    hints = sorted((symbol.name, int(values[symbol])) for symbol in expression.free_symbols)
    return Symbolic(str(expression), tuple(hints)) if hints else int(expression)


def _dynamic(node: Any, value: Any) -> Any:
    """Return an input of Dynamo's graph, with the sizes that the user marked as dynamic."""
    fake = node.meta.get("example_value")
    if isinstance(value, Described) and isinstance(fake, hooks.FakeTensor):
        sizes = describe(fake, _symbolic)
        return value._replace(shape=sizes.shape, stride=sizes.stride)
    return _symbolic(fake) if isinstance(fake, torch.SymInt) else value


def is_built_in(op: Any) -> bool:
    return str(op).partition(".")[0] in _BUILT_IN_OPS


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, any_operator: bool) -> None:
        super().__init__(file)
        self.fast = True  # no memo, so equal graphs give equal bytes
        self._any_operator = any_operator

    def persistent_id(self, value: Any) -> Any:
        if value is None or type(value) in (str, int, bool, tuple, list, dict):  # nearly all are
            return None
        if isinstance(value, torch.fx.Node):
            return "node", value.name
        if isinstance(value, hooks.FakeTensor):
            return "tensor", tuple(describe(value))
        if isinstance(value, Described):
            return "tensor", tuple(value)
        if isinstance(value, Symbolic):
            return "size", tuple(value)
        if isinstance(value, torch.device):
            return "device", str(value)
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return "value", concrete(value)
        if isinstance(value, hooks.HigherOrderOperator):
            if not self._any_operator and value.name() not in _PLAIN_HIGHER_ORDER:
                raise NotPortable(value.name())
            return "operator", f"higher_order.{value.name()}"
        if isinstance(value, hooks.OpOverload | hooks.OpOverloadPacket):
            if not (self._any_operator or is_built_in(value)):
                raise NotPortable(str(value))
            return "operator", str(value)
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            if (value.__module__ or "torch").partition(".")[0] not in _BUILT_IN_MODULES:
                raise NotPortable(value.__qualname__)
            if "<locals>" in value.__qualname__:  # as F.max_pool2d is
                module, name = value.__module__, value.__name__
                if getattr(pkgutil.resolve_name(module), name, None) is not value:
                    raise NotPortable(value.__qualname__)
                return "function", f"{module}:{name}"
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, mode: Any, place: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._mode, self._place = mode, place
        self._symbols: dict[str, Any] = {}

    def persistent_load(self, key: Any) -> Any:
        kind, value = key
        if kind == "tensor":
            with self._mode:
                return Described(*value).fake()
        if kind == "size":
            for name, hint in value[1]:
                if name not in self._symbols:
                    self._symbols[name] = _symbol(self._mode.shape_env, name, hint)
            return eval(value[0], {"Max": torch.sym_max, "Min": torch.sym_min}, self._symbols)
        if kind == "device":
            return self._place(torch.device(value))
        if kind == "operator":
            return operator.attrgetter(value)(torch.ops)
        if kind == "function":
            return pkgutil.resolve_name(value)
        return _Reference(value) if kind == "node" else value


def _symbol(shapes: Any, name: str, hint: int) -> Any:
    source = hooks.LocalSource(name)
    symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
    return shapes.create_symintnode(symbol, hint=hint, source=source)


@dataclass(frozen=True)
class _Reference:
    name: str  # of a node


def all_inputs(module: Any, arguments: list[Any]) -> dict[Any, Any]:
    """Map each input node to its value, including tensors that Dynamo made attributes."""
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    reads = {node.target: node for node in module.graph.find_nodes(op="get_attr")}
    lifted = {reads[name]: tensor for name, tensor in state.items() if name in reads}
    return lifted | dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))


def dumps(module: Any, inputs: dict[Any, Any], any_operator: bool = False) -> bytes:
    described = [describe(x) if isinstance(x, torch.Tensor) else x for x in inputs.values()]
    if not any_operator:
        described = list(map(_dynamic, inputs, described))
    file = io.BytesIO()
    try:
        _Pickler(file, any_operator).dump((_flatten(module, list(inputs)), described))
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise NotPortable(str(error)) from error
    return file.getvalue()


def loads(data: bytes, mode: Any, place: Callable[[Any], Any]) -> tuple[Any, list[Any]]:
    """Return the graph, and its inputs as fake tensors on the devices that `place` picks."""
    flat, inputs = _Unpickler(data, mode, place).load()
    return _rebuild(flat), inputs


def _flatten(module: Any, inputs: list[Any]) -> dict[str, Any]:
    attributes, first = {}, set(inputs)
    nodes: list[Any] = [("placeholder", n.name, (), {}, n.name, _meta(n)) for n in inputs]
    for node in (node for node in module.graph.nodes if node not in first):
        if node.op in ("get_attr", "call_module"):
            value = attributes[node.target] = operator.attrgetter(node.target)(module)
            if isinstance(value, torch.fx.GraphModule):
                attributes[node.target] = _flatten(value, [])
            elif isinstance(value, torch.Tensor) and not isinstance(value, hooks.FakeTensor):
                attributes[node.target] = describe(value) if value.is_meta else _on_host(value)
                if not (value.is_meta or value.is_cpu):  # the helper has no device to hold it on
                    host, put = _Reference(f"{node.name}_host"), torch.ops.prims.device_put.default
                    nodes.append(("get_attr", node.target, (), {}, host.name, {}))
                    nodes.append(
                        ("call_function", put, (host, value.device), {}, node.name, _meta(node))
                    )
                    continue
        nodes.append((node.op, *_call(node), node.name, _meta(node)))
    return {"nodes": nodes, "attributes": attributes}


def _on_host(constant: Any) -> Any:
    with hooks._disable_current_modes():  # AOTAutograd's fake mode may be on
        return stand_ins.on_host(constant).detach().cpu()


def _call(node: Any) -> tuple[Any, Any, Any]:
    """Return a node's target and arguments, with each device as an object that can be replaced."""
    target, args, kwargs = node.target, node.args, dict(node.kwargs)
    if written.is_launch(node):
        kwargs |= {"kernel_idx": written.Written.of(node), "constant_args_idx": None}
    elif node.op == "call_method" and target in ("cuda", "cpu"):
        target, args, kwargs = "to", (args[0], target), {}
    elif target is hooks._enter_autocast and args[1] is None:  # the default follows the device
        args = (args[0], torch.get_autocast_dtype(args[0]), *args[2:])
    if node.op == "call_method" and target == "to":
        args = tuple(torch.device(a) if isinstance(a, str) else a for a in args)
    if isinstance(kwargs.get("device"), str):
        kwargs["device"] = torch.device(kwargs["device"])
    return target, args, kwargs


def _meta(node: Any) -> dict[str, Any]:
    meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
    if not node.op.startswith("call"):  # which has no tag, and whose real lines would vary
        meta.pop("stack_trace", None)
    if node.op != "placeholder":  # AOTAutograd works these out again, and vmap's can't be sent
        meta.pop("example_value", None)
    if node.op == "get_attr":
        meta["tensor_dict"] = {"_dynamo_static_input_type": "guarded"}
    if not is_built_in(meta.get("original_aten")):  # it may be decomposed, and so not described
        meta.pop("original_aten", None)
    return meta


def _rebuild(flat: dict[str, Any]) -> Any:
    graph = torch.fx.Graph()
    env: dict[str, Any] = {}
    for op, target, args, kwargs, name, meta in flat["nodes"]:
        args, kwargs = torch.fx.node.map_aggregate(
            (args, kwargs), lambda a: env[a.name] if isinstance(a, _Reference) else a
        )
        if isinstance(kwargs.get("kernel_idx"), written.Written):
            kwargs = {**kwargs, **kwargs["kernel_idx"].indices()}
        env[name] = graph.create_node(op, target, args, kwargs, name)
        env[name].meta.update(meta)
    attributes = {k: _rebuild(v) if type(v) is dict else v for k, v in flat["attributes"].items()}
    return torch.fx.GraphModule(attributes, graph)
