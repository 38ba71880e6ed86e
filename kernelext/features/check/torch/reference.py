"""This module computes a graph's values eagerly on the CPU, both as it is and in float64."""

import functools
import hashlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kernelext.analysis import compare
from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import stand_ins
from kernelext.features.check.torch.tensors import CPU, to_array

Values = dict[Any, Any]
Convert = Callable[[Any], Any]
Rounding = Callable[[np.ndarray], np.ndarray]


class Eager:
    """This is a reference. `run(convert)` evaluates the graph, and converts each input first."""

    def __init__(
        self, run: Callable[[Convert | None], Values], unchanged: Callable[[Any], Any]
    ) -> None:
        self._run, self._unchanged = run, unchanged
        self.values = run(None)
        self.inexact: str | None = None  # why it can't run in float64
        self._casts = False  # whether the graph casts to a narrow float
        self._nearby = functools.cache(
            lambda dtype: [*map(self._widened, compare.roundings(dtype))]
        )

    def expected(self, key: Any) -> compare.Array:
        return to_array(self.values[key] if key in self.values else self._unchanged(key))

    def exact(self, key: Any) -> np.ndarray | None:
        return to_array(self._exact[key]).values if key in self._exact else None

    def as_cast(self, key: Any) -> np.ndarray | None:
        return to_array(self._as_cast[key]).values if key in self._as_cast else None

    def nearby(self, key: Any) -> list[np.ndarray]:
        samples = self._nearby(self.expected(key).dtype)
        return [to_array(values[key]).values for values in samples if key in values]

    def unset(self, key: Any) -> np.ndarray | bool:
        if not self._watched[0].allocates:
            return False
        a, b = (to_array(values[key]).values for values in (self._watched[1], self._refilled))
        return a.shape == b.shape and (a != b) & ((a == a) | (b == b))

    @property
    def draws(self) -> list[bytes]:
        return self._watched[0].digests

    @functools.cached_property
    def _watched(self) -> tuple["Watch", Values]:
        with Watch(fill=0) as watch:
            return watch, self._run(lambda tensor: tensor)

    @functools.cached_property
    def _refilled(self) -> Values:
        with Watch(fill=1):
            return self._run(lambda tensor: tensor)

    @functools.cached_property
    def _exact(self) -> Values:
        return self._widened(None)

    @functools.cached_property
    def _as_cast(self) -> Values:
        return self._widened(None, keeps_casts=True) if self._exact and self._casts else {}

    def _widened(self, rounding: Rounding | None, keeps_casts: bool = False) -> Values:
        drawn = self._watched[0].drawn
        try:
            with _Float64(drawn, rounding, keeps_casts) as mode:
                values = self._run(_widen)
            self._casts |= mode.has_cast
            return values
        except Exception as error:  # an operator with no float64 form, or a view of the bits
            self.inexact = str(error).partition("\n")[0][:200]
            return {}


class OnTheCpu(TorchFunctionMode):
    """This mode runs a graph on the CPU even where the graph names a GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        kwargs = {
            k: CPU if k == "device" and v is not None else v for k, v in (kwargs or {}).items()
        }
        names_one = func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str)
        args = (args[0], CPU, *args[2:]) if names_one else args
        return func(*(CPU if isinstance(a, torch.device) else a for a in args), **kwargs)


class DrawnOnTheCpu(hooks.TorchDispatchMode):
    """This mode draws a GPU's random numbers on the CPU, where the reference draws its own."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_random(func):
            return func(*args, **(kwargs or {}))
        leaves, structure = hooks.tree_flatten((args, kwargs or {}))
        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
        device = (kwargs or {}).get("device") or (tensors[0].device if tensors else CPU)
        here = hooks.tree_map_only(torch.device, lambda _: CPU, leaves)
        here = hooks.tree_map_only(torch.Tensor, torch.Tensor.cpu, here)
        originals = dict(zip(map(id, here), leaves, strict=True))
        args, kwargs = hooks.tree_unflatten(here, structure)

        def sent_back(result: Any) -> Any:
            in_place = id(result) in originals
            return originals[id(result)].copy_(result) if in_place else result.to(device)

        return hooks.tree_map_only(torch.Tensor, sent_back, func(*args, **kwargs))


class Watch(hooks.TorchDispatchMode):
    """This mode keeps the random numbers drawn, and sets uninitialized memory to any `fill`."""

    supports_higher_order_operators = True

    def __init__(self, fill: int | None = None, keeps_draws: bool = True) -> None:
        super().__init__()
        self._keeps_draws = keeps_draws
        self.drawn: list[Any] = []
        self.allocates, self._fill = False, fill

    @property
    def digests(self) -> list[bytes]:
        """Hash each draw's last result. For dropout that is the mask, whatever drew it."""
        numbers = (hooks.tree_leaves(each)[-1] for each in self.drawn)
        flat = (to_array(each).values.astype(np.complex64).tobytes() for each in numbers)
        return [hashlib.sha256(each).digest() for each in flat]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if is_random(func) and self._keeps_draws:
            self.drawn.append(hooks.tree_map_only(torch.Tensor, torch.clone, result))
        elif self._fill is not None and "empty" in func.__name__ and torch.is_tensor(result):
            self.allocates = True
            result.fill_(self._fill)
        return result


class _Float64(hooks.TorchDispatchMode):
    """This mode makes every float a double, and repeats the random numbers drawn before."""

    supports_higher_order_operators = True

    def __init__(self, drawn: list[Any], rounding: Rounding | None, keeps_casts: bool) -> None:
        super().__init__()
        self._drawn, self._rounding, self._keeps_casts = iter(drawn), rounding, keeps_casts
        self.has_cast = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtype = (kwargs or {}).get("dtype") if func is hooks.to_copy else None
        is_cast = bool(dtype and dtype.is_floating_point and dtype.itemsize < 4)
        self.has_cast |= is_cast
        if is_cast and self._keeps_casts:
            result = func(*args, **kwargs)
        elif is_random(func):
            drawn = hooks.tree_map_only(torch.Tensor, torch.clone, next(self._drawn))
            result = args[0].copy_(drawn) if func._schema.is_mutable else drawn
        elif func is torch.ops.aten.view.dtype:
            raise TypeError("it reads a float's bits")
        elif self._rounding and func in _formulas():
            with self:
                result = _formulas()[func](*args, **(kwargs or {}))
        else:
            args, kwargs = hooks.tree_map(_widen, (args, kwargs or {}))
            result = func(*args, **kwargs)
        result = hooks.tree_map(_widen, result)
        if self._rounding and not getattr(func, "is_view", True):
            hooks.tree_map_only(torch.Tensor, functools.partial(_round, self._rounding), result)
        return result


@functools.cache
def _formulas() -> dict[Any, Callable[..., Any]]:
    """Return the decompositions of gradients whose terms cancel, so each step can be rounded."""
    table = hooks.core_aten_decompositions()
    return {op: table[op] for op in table if re.search(r"(softmax|norm)_backward", op.name())}


def is_random(op: Any) -> bool:
    """Say whether it draws numbers. Attention and RNNs carry the tag only for unused dropout."""
    tagged = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return tagged and not any(word in op.__name__ for word in ("attention", "rnn"))


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(_widen(value.dtype))
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return value


def _round(rounding: Rounding, tensor: Any) -> None:
    plain = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
    if plain and tensor.dtype in (torch.float64, torch.complex128) and not tensor._is_zerotensor():
        values = stand_ins.on_host(tensor).detach().numpy()  # no step is waiting to read them
        values[...] = rounding(values)
