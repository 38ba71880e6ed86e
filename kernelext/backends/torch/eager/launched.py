"""This module describes a hand-written Triton kernel's eager launch, so that it can be compiled."""

from typing import Any, NamedTuple

import torch

from kernelext.backends.torch.triton import portable, writes, written
from kernelext.backends.torch.triton.call import Call, by_name, settle, tensors_in
from kernelext.backends.torch.triton.launcher import Launcher
from kernelext.backends.torch.triton.portable import Text
from kernelext.model import Launch
from kernelext.support.wording import array_type, clip
from kernelext.targets.table import Target

_DEFAULT_WARPS = 4
_ALIGNED = 16  # bytes. Triton compiles another kernel for a pointer that isn't a multiple of it.


class Settled(NamedTuple):
    """This is a kernel with the arguments of one launch, whichever tensors those are."""

    text: Text  # the arguments as a comment, then the kernel and the functions that it calls
    calls: tuple[Call, ...]  # one for each autotuning candidate
    tuned: tuple[str, ...]  # the parameters that the autotuner sets
    launch: Launch
    lines: list[tuple[str, str, int]]  # where each line of the text was written


class Launched(NamedTuple):
    name: str
    settled: Settled | None  # if the kernel can't be copied, which on a real GPU is no error
    loaded: list[Any]
    stored: list[Any]


class Describer:
    """A Describer settles all of a kernel's candidates only once for the same arguments."""

    def __init__(self, target: Target) -> None:
        self._target, self._known = target, dict[Call, Settled]()

    def __call__(self, kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> Launched:
        jit = portable.jit_of(kernel)
        settings = Launcher(self._target).settings(kernel, args, kwargs, every=True)
        _, given = next(settings)
        first, named = settle(jit, grid, args, given)[0], by_name(jit, args, given)
        if first not in self._known:
            tuned, roots = _tuned(kernel), [jit, *filter(portable.is_jit, named.values())]
            passed = {k: v for k, v in (named | given).items() if k in kwargs or k not in given}
            text = Text(jit.__name__, _text(roots, passed), "", 1)
            calls = (first, *(settle(jit, grid, args, other)[0] for _, other in settings))
            warp_size = self._target.card.warp_size if self._target.card else 32
            threads = (given.get("num_warps") or _DEFAULT_WARPS) * warp_size
            launch = Launch(first.grid, (threads,), candidates=len(calls))
            self._known[first] = Settled(text, calls, tuned, launch, written.source_lines(roots))
        loaded, stored = (
            list(tensors_in(tuple(value for name, value in named.items() if name in names)))
            for names in (writes.loaded(jit), writes.written(jit))
        )
        return Launched(jit.__name__, self._known[first], loaded, stored)


def _tuned(kernel: Any) -> tuple[str, ...]:
    if portable.is_jit(kernel):
        return ()
    own = (name for config in getattr(kernel, "configs", ()) for name in config.kwargs)
    return tuple(dict.fromkeys([*own, *_tuned(kernel.fn)]))


def _text(roots: list[Any], passed: dict[str, Any]) -> str:
    header = ["# It is launched with:", *(f"#   {k} = {_shown(v)}" for k, v in passed.items())]
    functions = (
        f"@triton.{'jit' if hasattr(jit, 'params') else 'constexpr_function'}\n{jit.src}"
        for jit in portable.reached(roots)
    )
    return "\n".join([*header, "\n\n".join(functions)])


def _shown(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        is_aligned = value.storage_offset() * value.element_size() % _ALIGNED == 0
        kind = array_type(str(value.dtype).removeprefix("torch."), tuple(value.shape))
        return kind + ", not aligned" * (not is_aligned)
    if isinstance(value, tuple):
        return f"({', '.join(map(_shown, value))})"
    if base := list(tensors_in(value)):
        return f"a descriptor of {_shown(base[0])}"
    return clip(" ".join((value.__name__ if portable.is_jit(value) else repr(value)).split()), 80)
