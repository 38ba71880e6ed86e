"""This module pickles those of PyTorch's objects that its own pickling would change or refuse."""

import pkgutil
import sys
from typing import Any

import torch

from kernelext.backends.torch import compile_arguments, hooks
from kernelext.backends.torch.triton import portable
from kernelext.features.engine import standard
from kernelext.features.engine.packing import Packer, Refused
from kernelext.features.engine.torch import lasting
from kernelext.features.engine.torch.tensors import reduce_tensor


def reduce(packer: Packer, value: Any) -> Any:
    """Return how to pickle one of PyTorch's objects, or None to leave it to the packer."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        with hooks.DisableTorchFunction():
            return reduce_tensor(packer, value)
    if callable(value) and (reduced := _reduce_callable(value)):
        packer.rebuilt.add(id(value))
        return reduced
    if is_attributes_alone(value):
        made = lasting.shell_for(packer, value), kind
        return _empty, made, dict(vars(value)), None, None, standard.set_attributes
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


def by_name(value: Any, name: str) -> Any:
    """Return how to pickle installed code whose name may mean something else there, or None.

    A class's first optimizer replaces `step` with a wrapper that calls hooks, so `Adam.step` may be
    either. A scheduler holds on to the one that it found.
    """
    owner, _, attribute = name.rpartition(".")
    kind = pkgutil.resolve_name(owner) if attribute == "step" else None
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer):
        return _step, (kind, hasattr(value, "hooked"))
    return None


def _step(kind: Any, hooked: bool) -> Any:
    if hasattr(kind.step, "hooked"):
        return kind.step if hooked else kind.step.__wrapped__
    if not hooked:
        return kind.step
    step = kind.profile_hook_step(kind.step)
    step.hooked = True
    return step


def registration(kind: type) -> None:
    """PyTorch needs nothing for a class that has arrived."""


def is_attributes_alone(value: Any) -> bool:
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
