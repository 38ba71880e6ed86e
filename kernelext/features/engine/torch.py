"""This module ships PyTorch's tensors, modules, optimizers and settings.

A tensor travels as bytes and a geometry, with no device, and arrives on the CPU. So what a CUDA
engine returns needs no CUDA, and an `mps` tensor needs no Apple GPU there.
"""

import contextlib
import functools
import hashlib
import operator
import pkgutil
import sys
import uuid
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelext.backends.torch import compile_arguments, hooks
from kernelext.backends.torch import state as torch_state
from kernelext.backends.torch.triton import portable
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.features.engine.memory import HOST, Block, Span
from kernelext.features.engine.packing import Call, Packer, Refused, Unpacker
from kernelext.features.engine.settings import Setting
from kernelext.support.caches import Recent
from kernelext.support.errors import UsageError

_NO_HISTORY = (
    "This backward pass reaches a tensor that was computed {}, and its history stayed there. "
    "Put the forward and the backward pass in one cell, or `.detach()` that tensor."
)
_NOTEBOOK = uuid.uuid4().hex  # so that two notebooks' optimizers have different keys
# Dynamo recognizes an optimizer, its parameters and its state by identity. So the engine keeps
# those objects, with no memory, and fills them again for the next run.
_shells: Recent[dict[Hashable, Any]] = Recent(16)


@dataclass(eq=False)
class TensorSpan(Span):
    base: int = 0  # the address at which the storage starts
    storage: Any = None
    original: Any = None  # if the owner is only a dense copy of it

    @classmethod
    def of(cls, tensor: Any) -> "TensorSpan":
        storage, size = tensor.untyped_storage(), tensor.element_size()
        # On `mps` a storage's pointer is a handle, so a device's addresses count from each storage.
        space, base = (HOST, storage.data_ptr()) if tensor.is_cpu else (storage._cdata, 0)
        start = base + tensor.storage_offset() * size
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(tensor.detach(), start, start + (last + 1) * size, size, space, base, storage)

    @classmethod
    def allocate(cls, size: int) -> "TensorSpan":
        with torch.inference_mode(False):
            return cls.of(torch.empty(size, dtype=torch.uint8, device="cpu"))

    @property
    def is_intact(self) -> bool:
        return self.space != HOST or self.storage.data_ptr() == self.base

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.space == HOST:
            return super().read(start, stop)
        return np.asarray(self._bytes()[start:stop].cpu().numpy())

    def write(self, start: int, data: Any) -> None:
        if self.space == HOST:
            super().write(start, data)
        else:
            values = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            self._bytes()[start : start + len(data)].copy_(values)

    def was_written(self) -> None:
        if self.original is not None:
            with torch.inference_mode(self.original.is_inference()):
                self.original.copy_(self.owner)
        elif not self.owner.is_inference():
            torch.autograd.graph.increment_version(self.owner)

    def lend(self) -> None:
        if self.space == HOST:
            self._bytes().numpy()  # after which torch refuses to move the memory

    def _bytes(self) -> Any:
        return torch.empty(0, dtype=torch.uint8, device=self.storage.device).set_(self.storage)


class _Autograd(NamedTuple):
    """This is all that autograd keeps on a tensor, other than its history."""

    requires_grad: bool
    retains_grad: bool
    grad: Any
    before: Any  # the tables of its hooks
    after: Any


class _State(NamedTuple):
    geometry: Any  # or for a tensor that isn't dense, a signature of its contents
    history: Any
    autograd: _Autograd


class _Elsewhere(torch.autograd.Function):
    """This stands for a history that is on the other machine."""

    @staticmethod
    def forward(context: Any, tensor: Any, anchor: Any, origin: str) -> Any:
        context.mark_dirty(tensor)
        context.origin = origin
        return tensor

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        raise UsageError(_NO_HISTORY.format(context.origin))


def reduce(packer: Packer, value: Any) -> Any:
    """Return how to pickle one of PyTorch's objects, or None to leave it to the packer."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        with hooks.DisableTorchFunction():
            return _reduce_tensor(packer, value)
    if callable(value) and (reduced := _reduce_callable(value)):
        packer.rebuilt.add(id(value))
        return reduced
    if _is_attributes_alone(value):
        made = Call(_reusable, (packer, packer.lasting.get(id(value)))), kind
        return _empty, made, dict(vars(value)), None, None, _fill
    if kind is torch.Generator and value.device.type != "cpu":
        raise Refused(f"Its state has a meaning only on {value.device}. Use one on the CPU.")
    if kind.__name__ == "CustomOpDef":
        raise Refused("A custom operator must come from a package that both machines have.")
    if portable.is_jit(value):
        packer.rebuilt.add(id(value))
        options = {name: getattr(value, name) for name in portable.OPTIONS if hasattr(value, name)}
        launch = {name: each for name, each in vars(value).items() if name == "run"}
        return _jit, (kind, value.fn, options), launch
    return None


def registration(kind: type) -> None:
    """PyTorch needs nothing for a class that has arrived."""


def _is_attributes_alone(value: Any) -> bool:
    """Say whether to skip torch's own pickling, which drops hooks and refuses parametrizations."""
    kind = type(value)
    if not issubclass(kind, torch.nn.Module | torch.optim.Optimizer):
        return False
    module = kind.__getstate__.__module__
    is_torchs = module.startswith(("torch.nn.", "torch.optim."))
    is_default = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    return is_torchs and is_default


def _empty(shell: Any, kind: Any) -> Any:
    made = shell if type(shell) is kind else object.__new__(kind)
    if isinstance(made, torch.optim.Optimizer):  # this makes its class's `step` call hooks
        torch.optim.Optimizer.__setstate__(made, {"defaults": {}})
    return made


def _fill(made: Any, attributes: dict[str, Any]) -> None:
    vars(made).update(attributes)


def _reduce_callable(value: Any) -> Any:
    if type(value).__module__ == "torch._ops":
        return pkgutil.resolve_name, (f"torch:ops.{value}",)
    own = getattr(value, "__dict__", {})
    if "torch._dynamo" not in sys.modules or own.get("_torchdynamo_wrapper_id") != id(value):
        return None
    is_module = isinstance(value, torch.nn.Module)
    inner = value._orig_mod if is_module else value._torchdynamo_orig_callable
    if not (callback := compile_arguments.callback_of(value)):
        return torch.compiler.disable, (inner,)
    given, backend = (
        compile_arguments.Arguments.of(callback),
        compile_arguments.backend_of(callback),
    )
    keywords: dict[str, Any] = {"dynamic": given.dynamic, "fullgraph": given.fullgraph}
    if isinstance(backend, hooks._TorchCompileInductorWrapper):
        keywords["options"] = given.options or None
    else:
        keywords["backend"] = backend
    return _compiled, (inner, keywords)


def _compiled(inner: Any, keywords: dict[str, Any]) -> Any:
    return torch.compile(inner, **keywords)


def _jit(kind: Any, function: Any, options: dict[str, Any]) -> Any:
    return kind(function, **options)


def _is_wrapper(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_dense(tensor: Any) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.device.type in ("lazy", "xla")
    is_special = is_special or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not (is_special or _is_wrapper(tensor))


def _reduce_tensor(packer: Packer, tensor: Any) -> Any:
    if hasattr(tensor, "device_mesh"):
        raise Refused("It is one rank's part, and belongs to this process's group.")
    packer.packages.add("torch")
    attributes = dict(vars(tensor))
    if not _is_wrapper(tensor):
        shell = Call(_reusable, (packer, packer.lasting.get(id(tensor))))
        made: Any = _tensor, (shell, type(tensor), _values(packer, tensor))
    elif hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        parts = {name: getattr(tensor, name) for name in names}
        made = (
            _unflattened,
            (type(tensor), parts, context, _plain(tensor.shape), _plain(tensor.stride())),
        )
        attributes = {name: each for name, each in attributes.items() if name == "_is_param"}
    else:
        return None
    state = attributes, None if tensor.is_leaf else packer.origin, _autograd(tensor)
    return *made, state, None, None, _fill_tensor


def _plain(sizes: Any) -> tuple[int, ...]:
    """A jagged tensor's sizes are symbols, which it makes again from its offsets."""
    return tuple(size if isinstance(size, int) else -1 for size in sizes)


def _unflattened(kind: Any, parts: Any, context: Any, shape: Any, strides: Any) -> Any:
    return kind.__tensor_unflatten__(parts, context, torch.Size(shape), strides)


def _values(packer: Packer, tensor: Any, original: Any = None) -> Call:
    """Return what arrives as a plain tensor with these values, and with no history."""
    plain = tensor.detach()
    if not _is_dense(plain):
        if plain.is_meta:
            raise Refused("A sparse tensor on `meta` has no indices to send.")
        if _is_dense(plain := plain.cpu().resolve_conj().resolve_neg()):
            return _values(packer, plain, tensor.detach())
        make, arguments = plain.__reduce_ex__(5)
        return Call(make if plain.layout == torch.strided else _sparse, arguments)
    about = plain.dtype, tuple(plain.shape), plain.stride(), plain.is_inference()
    if plain.is_meta or not plain.numel():
        return Call(_without_memory, ("meta" if plain.is_meta else "cpu", *about))
    span = TensorSpan.of(plain)
    span.original = original
    return Call(_tensor_at, (packer.place(span), *about))


def _without_memory(device: str, dtype: Any, shape: Any, strides: Any, is_inference: bool) -> Any:
    with torch.inference_mode(is_inference):
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _tensor_at(
    place: tuple[Block, int], dtype: Any, shape: Any, strides: Any, is_inference: bool
) -> Any:
    block, offset = place
    spans = [span for span in block.spans if isinstance(span, TensorSpan)]
    covering = (
        s for s in spans if s.base <= block.start < block.stop <= s.base + s.storage.nbytes()
    )
    if span := next(covering, None):
        storage, offset = span.storage, block.start + offset - span.base
    else:  # the memory is NumPy's
        storage, offset = torch.from_numpy(block.read()[offset:]).untyped_storage(), 0
    with torch.inference_mode(is_inference):
        made = torch.empty(0, dtype=dtype, device=storage.device)
        return made.set_(storage, offset // dtype.itemsize, shape, strides)


def _sparse(layout: Any, parts: tuple[Any, ...]) -> Any:
    """Torch's own function for this would keep the tensor in a list, until a `torch.load`."""
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], check_invariants=False)
    return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=False)


def _tensor(shell: Any, kind: type, values: Any) -> Any:
    if shell is not None:
        shell.data, values = values, shell
    values.__class__ = kind
    return values


def _autograd(tensor: Any) -> _Autograd:
    grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return _Autograd(tensor.requires_grad, tensor.retains_grad, grad, *tables)


def _fill_tensor(tensor: Any, state: tuple[dict[str, Any], str | None, _Autograd]) -> None:
    attributes, origin, autograd = state
    vars(tensor).update(attributes)
    _set_autograd(tensor, origin, autograd)


def _set_autograd(tensor: Any, origin: str | None, wanted: _Autograd) -> None:
    """`origin` says where the tensor got a history, if it did."""
    with hooks.DisableTorchFunction(), torch.inference_mode(tensor.is_inference()):
        if origin:
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            with torch.enable_grad():
                marked = tensor.requires_grad_(False) if tensor.is_leaf else tensor
                _Elsewhere.apply(marked, anchor, origin)
        elif tensor.is_leaf:
            tensor.requires_grad_(wanted.requires_grad)
        elif not wanted.requires_grad:
            tensor.detach_()
        if wanted.retains_grad:
            tensor.retain_grad()
        now = _autograd(tensor)
        if now.grad is not wanted.grad:
            tensor.grad = None if wanted.grad is None else _beside(wanted.grad, tensor)
        if now.before is not wanted.before:
            tensor._backward_hooks = wanted.before
        if now.after is not wanted.after and wanted.after is not None:
            tensor._post_accumulate_grad_hooks = wanted.after


def _beside(values: Any, tensor: Any) -> Any:
    return values if values.device == tensor.device else values.to(tensor.device)


def is_followed(value: Any) -> bool:
    """Say whether `state` and `steps` follow this object, beside its attributes."""
    if issubclass(type(value), torch.Tensor):
        return not _is_wrapper(value) or hasattr(value, "__tensor_flatten__")
    return _is_attributes_alone(value)


def state(value: Any, signature: Callable[[Any], Any]) -> Any:
    if not isinstance(value, torch.Tensor):
        return None
    with hooks.DisableTorchFunction():
        if _is_dense(value):
            geometry: Any = (
                value.device,
                value.dtype,
                value.size(),
                value.stride(),
                value.data_ptr(),
            )
        else:
            geometry = None if _is_wrapper(value) else signature(value.detach())
        return _State(geometry, value.grad_fn, _autograd(value))


def steps(
    packer: Packer, states: list[tuple[Any, Any]], signature: Callable[[Any], Any]
) -> Iterator[tuple[Any, ...]]:
    """Yield the function, the target and the arguments that repeat each change since `states`."""
    tensors = [(each, before, state(each, signature)) for each, before in states if before]
    for tensor, before, now in tensors:
        if now.geometry != before.geometry:
            with hooks.DisableTorchFunction():
                values = _values(packer, tensor)
            yield _set_values, tensor, (values,)
    for tensor, before, now in tensors:  # afterwards, when each gradient fits its tensor
        origin = None if now.history in (None, before.history) else packer.origin
        if origin or not all(map(operator.is_, now.autograd, before.autograd)):
            yield _set_autograd, tensor, (origin, now.autograd)


def _set_values(tensor: Any, values: Any) -> None:
    with hooks.DisableTorchFunction(), torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.layout in (torch.strided, torch.sparse_coo):
            tensor.data = _beside(values, tensor)
        else:
            tensor.resize_as_sparse_(values).copy_(values)


def settle(objects: list[Any]) -> None:
    """Move an optimizer's new state beside its parameter, or the next plain step would fail."""
    old = set(map(id, objects))
    for optimizer in objects:
        is_optimizer = issubclass(type(optimizer), torch.optim.Optimizer)
        for group in optimizer.param_groups if is_optimizer else ():
            on_host = () if group.get("capturable") or group.get("fused") else ("step",)
            for parameter in group["params"]:
                kept = optimizer.state.get(parameter, {})
                for key, value in kept.items():
                    if (
                        isinstance(value, torch.Tensor)
                        and key not in on_host
                        and id(value) not in old
                    ):
                        kept[key] = _beside(value, parameter)


def mark_lasting(packer: Packer, program: Program) -> list[tuple[Hashable, Any]]:
    """Give the packer a key for each part of the cell's optimizers, and return those optimizers."""
    values = (value for _, value in Reach.of(program).objects.values())
    found = [each for each in values if issubclass(type(each), torch.optim.Optimizer)]
    named: list[tuple[Hashable, Any]] = [((_NOTEBOOK, id(each)), each) for each in found]
    for name, optimizer in named:
        packer.lasting |= {id(part): (name, key) for key, part in _parts(optimizer)}
    return named


def _parts(optimizer: Any) -> Iterator[tuple[Hashable, Any]]:
    yield "itself", optimizer
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for at, parameter in enumerate(parameters):
        for key, tensor in (("", parameter), *optimizer.state.get(parameter, {}).items()):
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and _is_dense(tensor)
            if is_plain and tensor.is_leaf and not (tensor.is_meta or tensor.is_inference()):
                yield (at, key, tuple(tensor.shape), str(tensor.dtype)), tensor


def _reusable(arrival: Unpacker, key: tuple[Hashable, Hashable] | None) -> Any:
    shell = _shells.get(key[0], dict).pop(key[1], None) if key else None
    if id(shell) in arrival.reused:  # two optimizers had one parameter, and now don't
        return None
    arrival.reused.add(id(shell))
    return shell


def keep_lasting(named: list[tuple[Hashable, Any]]) -> None:
    """Keep these optimizers' objects for the next run, and free their memory."""
    kept = [(name, dict(_parts(optimizer))) for name, optimizer in named]
    for name, parts in kept:
        for part in parts.values():
            vars(part).clear()
            if isinstance(part, torch.Tensor):
                part.grad = part._backward_hooks = None
                (part._post_accumulate_grad_hooks or {}).clear()
                part.data = torch.empty(0, dtype=part.dtype, device="cpu")
        _shells.forget(name)
        _shells.get(name, parts.copy)


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Prepare the engine for a cell whose modules stand in `sys.modules` only for a while."""
    # The notebook has no state for this machine's GPUs, so their seed follows from its CPU's.
    state = torch.get_rng_state()
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(int.from_bytes(hashlib.sha256(state.numpy()).digest()[:7]))
    _forget_imports()
    try:
        yield
    finally:
        _forget_imports()
    generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    if any(each.get_offset() for each in generators):
        torch.rand((), device="cpu")  # so that the next cell gets another seed


def _forget_imports() -> None:
    if "torch._dynamo" in sys.modules and hooks.IMPORTED_MODULES:
        hooks.forget_imported_modules()


def _attribute(owner: Any, name: str) -> Setting:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _set_hooks(tables: list[dict[Any, Any]]) -> None:
    for table, wanted in zip(torch_state.global_hook_tables(), tables, strict=True):
        table.clear()
        table.update(wanted)


def _options(module: str) -> Setting:
    """Return the setting for a compiler's options. Only those that are plain values travel."""

    def read() -> dict[str, Any]:
        config = sys.modules.get(module)
        chosen = torch_state.overrides(config) if config and hooks.OPTIONS else {}
        plain = {k: v for k, v in chosen.items() if isinstance(v, bool | int | float | str)}
        return {name: value for name, value in plain.items() if not name.endswith("threads")}

    def write(chosen: dict[str, Any]) -> None:
        for name, value in chosen.items():
            setattr(pkgutil.resolve_name(module), name, value)

    return read, write


SETTINGS: dict[str, Setting] = {
    "random": (
        lambda: torch.get_rng_state().numpy().tobytes(),
        lambda state: torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    ),
    "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "deterministic": (
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
    ),
    "matmul": (torch_state.matmul_precision, lambda p: p and torch.set_float32_matmul_precision(p)),
    "cuda matmul": _attribute(torch.backends.cuda.matmul, "fp32_precision"),
    "cudnn convolutions": _attribute(torch.backends.cudnn.conv, "fp32_precision"),
    "cudnn rnn": _attribute(torch.backends.cudnn.rnn, "fp32_precision"),
    "cudnn benchmark": _attribute(torch.backends.cudnn, "benchmark"),
    "cudnn deterministic": _attribute(torch.backends.cudnn, "deterministic"),
    **{
        f"{name} attention": (
            getattr(torch.backends.cuda, f"{name}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{name}_sdp"),
        )
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
    "hooks": (lambda: [dict(table) for table in torch_state.global_hook_tables()], _set_hooks),
}
ONE_WAY = {name: _options(f"torch._{name}.config") for name in ("dynamo", "inductor", "functorch")}
