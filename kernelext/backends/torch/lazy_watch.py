"""This module watches operators reach the lazy back end, to see fallbacks and each graph's end."""

import builtins
import collections
import contextlib
import ctypes
import functools
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.lineage import Lineage
from kernelext.model import Origin

_ITEM = "aten::_local_scalar_dense"
_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
TAGGED = "kernelext_site"  # the file name in an IR node's location, whose line is a site's number


class Site(NamedTuple):
    at: Origin = Origin(-1, ())  # which has its lines
    group: tuple[str, ...] = ()
    backward: bool = False


@dataclass
class Cut:
    """A Cut is one graph of the lazy back end, as it was read just before it ran."""

    ir: str
    torchscript: str
    hash: str
    data: list[tuple[tuple[int, ...], str]]  # each parameter's shape and label, by first use
    site: Site | None
    fallback: str | None  # the operator that needed its values
    reason: str
    compiled: bool = False  # whether the cache missed


@dataclass
class Step:
    inputs: dict[str, None]  # the labels, in order
    sites: list[Site] = field(default_factory=list)
    cuts: list[Cut] = field(default_factory=list)
    fallbacks: collections.Counter[tuple[str, Site]] = field(default_factory=collections.Counter)
    stranded: dict[str, Site] = field(default_factory=dict)  # fallbacks that stayed on the CPU
    failure: str | None = None

    def new_since(self, *earlier: "Step") -> list[Cut]:
        """Return the graphs that are new. The cache can't tell, as it remembers earlier cells."""
        known = {cut.hash for step in earlier for cut in step.cuts}
        return [cut for cut in self.cuts if cut.compiled or cut.hash not in known]


def short(operator: str) -> str:
    return "eager " + operator.removeprefix("aten::").partition(".")[0]


def _is_lazy(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "lazy"


def _count(name: str) -> int:
    return int(hooks._counter_value(name) or 0)


def _fallback_counts() -> collections.Counter[str]:
    names = (name for name in hooks._counter_names() if "::" in name)
    return collections.Counter({n: _count(n) for n in names if not n.startswith("lazy::")})


class Watch(hooks.TorchDispatchMode):
    """A Watch sits below autograd and functionalization, so it sees what the back end is given."""

    def __init__(self, inputs: dict[str, Any], where: Callable[[], Site]) -> None:
        super().__init__()
        self.step = Step(dict.fromkeys(inputs))
        self._where = where
        self._lineage: Lineage[Site] = Lineage()
        self._labels = {_id(t): k for k, t in inputs.items() if _is_lazy(t)}
        self._fallbacks = _fallback_counts()
        self._eager: str | None = None  # the last fallback within the operator at hand
        self._is_inside = False
        self._made: list[weakref.ref[Any]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # With this flag, which has no setter, a node remembers the Python frame that made it.
        library = next((Path(torch.__file__).parent / "lib").glob("libtorch_cpu.[sd][oy]*"))
        debug = ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), "FLAGS_torch_lazy_ir_debug")
        before, debug.value = debug.value, True

        def mark_step(*args: Any, **kwargs: Any) -> None:
            self.end_step("mark_step() is called", self._where())

        try:
            with (
                hooks.LAZY.replacing({"_mark_step": mark_step}),
                torch.autograd.set_multithreading_enabled(False),
                hooks._scoped_library("aten", "IMPL") as overrides,
            ):
                with warnings.catch_warnings(action="ignore"):  # that these are overridden
                    for name in ("_to_copy", "_copy_from"):
                        kernel = torch.library.get_kernel(f"aten::{name}", "Lazy")
                        copy = functools.partial(self._copy, kernel)
                        overrides.impl(name, copy, "Lazy", with_keyset=True)
                with self:
                    yield
        finally:
            debug.value = before
            hooks._wait_device_ops(devices=[])

    def end_step(self, reason: str, site: Site | None = None) -> None:
        """Run what is pending, as `mark_step` does, but only for the cell's own tensors."""
        alive = {_id(t): t for ref in self._made if (t := ref()) is not None}
        self._made.clear()
        pending = [_outer(tensor) for _, tensor in sorted(alive.items()) if _is_pending(tensor)]
        with self._cutting(pending, site, reason):
            hooks._sync_multi(pending, devices=[], wait=True, sync_ltc_data=True)

    def __torch_dispatch__(self, op: Any, types_: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        takes_lazy = any(map(_is_lazy, hooks.tree_leaves((args, kwargs))))
        if not takes_lazy and getattr(kwargs.get("device"), "type", None) != "lazy":
            return op(*args, **kwargs)
        # A mode runs with that key off, and a tensor that is made without it has no views.
        keys = hooks._SetExcludeDispatchKeyGuard(hooks.DispatchKey.Functionalize, takes_lazy)
        with self._operator(), keys:
            result = self._tagged(op._op, *args, **kwargs)
            self._count_fallbacks()
            if self._eager and type(result) is list and not all(map(_is_lazy, result)):
                self.step.stranded.setdefault(self._eager, self.step.sites[-1])
                result = [tensor.to("lazy") for tensor in result]
        made = [_inner(value) for value in hooks.tree_leaves(result) if _is_lazy(value)]
        self._made += map(weakref.ref, made)
        if self._eager:
            self._labels |= {_id(each): f"from {short(self._eager)}" for each in made}
        return result

    @contextlib.contextmanager
    def _operator(self) -> Iterator[None]:
        site, backward = self._lineage.source(self._where())
        self.step.sites.append(site._replace(backward=True) if backward else site)
        self._eager, self._is_inside = None, True
        try:
            yield
        finally:
            self._is_inside = False

    def _tagged(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` from a frame whose line number is the number of the present site."""
        code = _CALL.replace(co_filename=TAGGED, co_firstlineno=len(self.step.sites))
        return types.FunctionType(code, {"__builtins__": builtins})(function, args, kwargs)

    def _copy(self, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        """Copy a tensor. Every value leaves the device this way, for Python or for a fallback."""
        if not self._is_inside:  # printing a tensor turns modes off
            with self._operator():
                return self._copy(kernel, keys, *args, **kwargs)
        to = args[1].device if len(args) > 1 else kwargs.get("device") or args[0].device
        if not (_is_lazy(args[0]) and to.type != "lazy" and _is_pending(args[0])):
            return self._tagged(kernel.call_boxed, keys, *args, **kwargs)
        self._count_fallbacks()
        fallback = None if self._eager == _ITEM else self._eager
        wanted = "Python needs a number" if self._eager else "the CPU needs a tensor"
        reason = f"{fallback} runs eagerly" if fallback else wanted
        with self._cutting([_outer(args[0])], self.step.sites[-1], reason, fallback):
            return kernel.call_boxed(keys, *args, **kwargs)

    def _count_fallbacks(self) -> None:
        """Note new fallbacks. Each raises a counter with its operator's name as it begins."""
        before, self._fallbacks = self._fallbacks, _fallback_counts()
        for name, count in (self._fallbacks - before).items():
            self._eager = name
            if name != _ITEM:
                self.step.fallbacks[name, self.step.sites[-1]] += count

    @contextlib.contextmanager
    def _cutting(
        self, tensors: list[Any], site: Site | None, reason: str, fallback: str | None = None
    ) -> Iterator[None]:
        if not tensors:
            yield
            return
        with hooks._disable_current_modes():
            ids, values = hooks._get_tensors_ts_device_data_node(tensors)
            data = [
                (tuple(getattr(v, "shape", ())), self._label(i, v))
                for i, v in zip(ids, values, strict=True)
            ]
            texts = hooks._get_tensors_text(tensors), hooks._get_tensors_backend(tensors)
            cut = Cut(*texts, hooks._get_graph_hash(tensors).hex(), data, site, fallback, reason)
        compilations = _count("UncachedCompile")
        yield
        cut.compiled = _count("UncachedCompile") > compilations
        self.step.cuts.append(cut)
        for tensor in tensors:
            self._labels.setdefault(_id(tensor), f"from graph {len(self.step.cuts)}")

    def _label(self, tensor_id: int, value: Any) -> str:
        if tensor_id in self._labels:
            return self._labels[tensor_id]
        is_number = not isinstance(value, torch.Tensor) or not value.dim()
        return f"{torch.as_tensor(value).item():.6g}" if is_number else "constant"


def _inner(tensor: Any) -> Any:
    return hooks._from_functional_tensor(tensor) if hooks._is_functional_tensor(tensor) else tensor


def _outer(tensor: Any) -> Any:
    return hooks._to_functional_tensor(_inner(tensor))


def _id(tensor: Any) -> int:
    return int(hooks._get_tensor_id(_outer(tensor)))


def _is_pending(tensor: Any) -> bool:
    """Say whether a lazy tensor has operations still to run, and not just data."""
    text = hooks._get_tensors_text([_outer(tensor)])
    return text.count("\n") > 3 or "device_data" not in text
