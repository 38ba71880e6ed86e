"""This module sees each operator that runs outside a compiler, below autocast and autograd."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import operators, stand_ins
from kernelext.backends.torch.on_target.calls import Calls, written
from kernelext.backends.torch.on_target.runtime import GPUS
from kernelext.backends.torch.sharding import alone, collectives, placements
from kernelext.support.users_code import is_users

Watcher = Callable[[Any, Any, Any, Any], None]  # it gets an operator, its arguments and its result

EXPORTED = "<eval_with_key>"  # how the file names of graph modules start
_PINNED = "kernelext_is_pinned"  # an attribute of a storage
_INTO_DDP = ("torch.autograd.graph", "torch.distributed.utils")
_aten = torch.ops.aten
_NO_RULES = torch.Tensor.__torch_dispatch__
_COMPOSITE = hooks.DispatchKey.CompositeImplicitAutograd


class Dispatch(hooks.TorchDispatchMode):
    """This mode runs real tensors' operators as they are, and hands stand-ins' to `Calls`.

    It takes the place of PyTorch's fake mode, so it is the last mode to see an operator, a
    compiler's own fake mode replaces it for a while, and naming a GPU doesn't start the driver.
    """

    supports_higher_order_operators = True
    # These are for a cell's own code. A compiler's tensors stay where it asks for them.
    watcher: Watcher | None = None
    takes_meta = False  # whether a new tensor on `meta` is on the target
    takes_users = False  # whether one that the user's code makes with no device is too
    has_meta = False  # whether the notebook's tensors are on `meta`, so that FSDP's buffers can be
    # This gets an operator on DTensors, its arguments, and a function that runs it.
    sharded: Callable[[Any, Any, Callable[[], Any]], Any] | None = None

    def __init__(
        self,
        device: Any,
        is_real: bool = False,
        at_once: bool = False,
        on_mixed: Callable[[], None] = lambda: None,
    ) -> None:
        """`is_real` says that new tensors on `device` are really made there."""
        super().__init__()
        self.device, self.is_real = device, is_real or device.type == "cpu"
        self._calls = Calls(device, at_once, on_mixed)
        self._mode_key = hooks._TorchDispatchModeKey.FAKE
        self._has_exchanged = False  # whether a collective has run
        self._is_passing = False  # whether the next operator on DTensors has been seen already
        self.on_read: Callable[[Any], None] = lambda tensor: None  # Python gets its values

    @classmethod
    def is_infra_mode(cls) -> bool:
        return True  # or Dynamo would compile nothing while it is on

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import Dynamo. Our frames are skipped in `dynamo.py`.

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Turn the mode on, in place of a fake mode that the user has entered."""
        lifted, other = hooks._only_lift_cpu_tensors(), hooks._unset_dispatch_mode(self._mode_key)
        wrappers = {
            "_get_dispatch_mode": _unless_ours,
            "CondOp.__call__": _branch,
            "WhileLoopOp.__call__": _loop,
        }
        try:
            # Otherwise `torch.tensor([1], device="cuda")` would go there behind the mode's back.
            hooks._set_only_lift_cpu_tensors(True)
            with self, hooks.STAND_INS.wrapping(wrappers):
                yield
        finally:
            hooks._set_only_lift_cpu_tensors(lifted)
            if other:
                hooks._set_dispatch_mode(other)

    @contextlib.contextmanager
    def watched_by(self, watcher: Watcher | None) -> Iterator[None]:
        before, self.watcher = self.watcher, watcher
        try:
            yield
        finally:
            self.watcher = before

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if hooks.FakeTensor in types:
            return op(*args, **kwargs)
        has_rules = any(each.__torch_dispatch__ is not _NO_RULES for each in types)
        if has_rules and not isinstance(op, hooks.HigherOrderOperator):
            if self.sharded and not self._is_passing and any(map(placements.is_dtensor, types)):
                return self.sharded(op, args, functools.partial(self._pass_on, op, args, kwargs))
            self._is_passing = False
            return NotImplemented  # a subclass goes first, and its own operators come back here
        if collectives.is_distributed(op):
            return self._distributed(op, args, kwargs)
        if getattr(op, "namespace", None) == "fsdp" and (key := _portable_kernel(op)):
            with self:
                return op._op_dk(key, *args, **kwargs)
        # DDP's own C++ reads values too, which the cell never sees.
        if op is hooks.read_scalar and _calling_frame().f_globals.get("__name__") not in _INTO_DDP:
            self.on_read(args[0])
        tensors = [leaf for leaf in hooks.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        stands_in = any(stand_ins.contents(tensor) for tensor in tensors)
        if isinstance(op, hooks.HigherOrderOperator):
            if not (stands_in or self.watcher):
                return op(*args, **kwargs)
            with self:
                return op.py_kernels[hooks.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
        if _is_composite(op, self.device.type):  # inference mode hands these over whole
            with self:
                return operators.composite(op, args, kwargs)
        result = self._call(op, args, kwargs, tensors, stands_in)
        if self._has_exchanged and any(map(alone.is_made_up, tensors)):
            alone.mark_made_up([result, written(op, args, kwargs)])
        if self.watcher:
            self.watcher(op, args, kwargs, result)
        return result

    def _pass_on(self, op: Any, args: Any, kwargs: Any) -> Any:
        self._is_passing = True
        with self:
            return op(*args, **kwargs)

    def _distributed(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Carry out one of torch.distributed's operators. None may reach a process group."""
        if not collectives.kind(op):
            # A real tensor may still be awaiting a collective from an earlier cell.
            is_done = collectives.is_wait(op) and all(
                map(stand_ins.contents, hooks.tree_leaves(args))
            )
            return args[0] if is_done else op(*args, **kwargs)
        with self.watched_by(None):
            result = alone.carry_out(op, args, kwargs, self)
        self._has_exchanged = True
        if self.watcher:
            self.watcher(op, args, kwargs, result)
        return result

    def _call(self, op: Any, args: Any, kwargs: Any, tensors: list[Any], stands_in: bool) -> Any:
        if op is _aten.lift_fresh.default and not stands_in and args[0].layout == torch.strided:
            if args[0].is_meta and self.takes_meta:
                return stand_ins.of(args[0], self.device)
            if self._is_for_target():
                here = args[0].to(self.device) if self.is_real else None
                return stand_ins.of(args[0], self.device) if here is None else here
        if not self.is_real:  # only a GPU's driver can pin memory
            if op is hooks.pin_memory:
                return _as_pinned(args[0].clone())
            if op is _aten.is_pinned.default:
                return args[0].layout == torch.strided and hasattr(
                    args[0].untyped_storage(), _PINNED
                )
            if kwargs.get("pin_memory"):
                unpinned = kwargs | {"pin_memory": False}
                return _as_pinned(self._call(op, args, unpinned, tensors, stands_in))
        if op is torch.ops.prims.device_put.default:  # the one whose device is no keyword
            op, args, kwargs = hooks.to_copy, args[:1], {"device": args[1]}
        asked = kwargs.get("device")
        is_meta = asked is not None and asked.type == "meta" and self.takes_meta
        is_default = asked is not None and asked.type == "cpu" and not tensors
        caller = _calling_frame().f_code.co_filename if asked and self.takes_meta else ""
        is_meta |= self.has_meta and is_default and "/distributed/fsdp/" in caller
        is_named = caller.startswith(EXPORTED) or (asked is not None and asked.type in GPUS)
        if is_meta or is_named or (is_default and self._is_for_target()):
            if not (self.is_real and asked.type == self.device.type):
                kwargs = {**kwargs, "device": self.device}
            is_dense = kwargs.get("layout") in (None, torch.strided)
            if is_dense and all(tensor.layout == torch.strided for tensor in tensors):
                stands_in |= is_meta or not self.is_real
            elif not self.is_real:
                kwargs = {**kwargs, "device": torch.device("cpu")}
        if not stands_in:
            return op(*args, **kwargs)
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
            args, kwargs = hooks.tree_map_only(torch.Tensor, stand_ins.on_host, (args, kwargs))
            return op(*args, **kwargs)  # a sparse tensor has no stand-in, so its work stays here
        return self._calls(op, args, kwargs, has_values=not is_meta)

    def _is_for_target(self) -> bool:
        """Say whether a tensor that is being made with no device belongs on the target."""
        if not self.takes_meta or self.device.type == "cpu":
            return False
        frame = _calling_frame()
        return (
            self.takes_users if is_users(frame.f_code.co_filename) else is_building_a_module(frame)
        )


def _as_pinned(tensor: Any) -> Any:
    if tensor.layout == torch.strided:
        setattr(tensor.untyped_storage(), _PINNED, True)
    return tensor


def _unless_ours(get_mode: Any, key: Any) -> Any:
    """Tell whoever looks for a fake mode that there is none."""
    return None if isinstance(mode := get_mode(key), Dispatch) else mode


# These modules' frames lie between an operator's caller and a mode, as do those of other modes.
_BETWEEN = (__name__, "torch._ops", "torch._compile", "torch._dynamo.eval_frame")


def _calling_frame() -> Any:
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_globals.get("__name__") in _BETWEEN or frame.f_code.co_name == "__torch_dispatch__"
    ):
        frame = frame.f_back
    return frame


def is_building_a_module(frame: Any) -> bool:
    """Say whether this frame makes or initializes the weights of one of PyTorch's own layers."""
    while frame and (name := frame.f_globals.get("__name__", "")).startswith("torch."):
        is_setup = frame.f_code.co_name in ("__init__", "initialize_parameters")
        if is_setup and name.startswith("torch.nn.modules"):
            return True
        frame = frame.f_back
    return False


def _is_composite(op: Any, kind: str) -> bool:
    has = functools.partial(hooks._dispatch_has_kernel_for_dispatch_key, op.name())
    if not hooks._dispatch_has_kernel(op.name()):
        return False
    return bool(has(_COMPOSITE)) and not has(kind.upper())


def _portable_kernel(op: Any) -> Any:
    """Return the key of the kernel that writes one of FSDP's operators with ordinary ones."""
    names = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CPU")
    keys = (getattr(hooks.DispatchKey, name) for name in names)
    return next(
        (k for k in keys if hooks._dispatch_has_kernel_for_dispatch_key(op.name(), k)), None
    )


def _branch(call: Any, op: Any, condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    """Run `torch.cond` in Python. Its own code refuses a mode, and traces with all modes off."""
    if not _is_running():
        return call(op, condition, if_true, if_false, operands)
    return (if_true if condition else if_false)(*operands)


def _loop(call: Any, op: Any, condition: Any, body: Any, carried: Any, others: Any) -> Any:
    if not _is_running():
        return call(op, condition, body, carried, others)
    while condition(*carried, *others):
        carried = body(*carried, *others)
    return tuple(carried)


def _is_running() -> bool:
    """Say whether operators are being run under our mode, and not traced by a compiler."""
    modes = hooks._get_current_dispatch_mode_stack()
    infrastructure = [mode for mode in modes if mode.is_infra_mode()]
    return [type(mode) for mode in infrastructure] == [Dispatch]
