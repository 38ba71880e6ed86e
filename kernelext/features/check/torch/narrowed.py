"""This module runs hand-written kernels for a reference, whose tensors may have been widened."""

import itertools
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import stand_ins
from kernelext.backends.torch.on_target.values import Contents, Layout
from kernelext.backends.torch.triton.launcher import Launcher
from kernelext.targets.table import Target


class Narrowed:
    """A kernel is written for its own types, so in a float64 run it gets those of the first run."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._layouts: list[list[Layout]] = []  # of each launch's tensors, in the first run

    def begin(self) -> None:
        self._numbers = itertools.count()

    def __call__(self, kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> None:
        leaves, structure = hooks.tree_flatten((args, kwargs))
        places = [at for at, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        if (number := next(self._numbers)) == len(self._layouts):
            self._layouts.append([Layout.of(leaves[at]) for at in places])
        narrow: dict[int, tuple[Any, Any]] = {}  # by storage: a wide tensor, and a narrow copy
        with hooks._disable_current_modes():
            for at, layout in zip(places, self._layouts[number], strict=True):
                wide = leaves[at]
                if wide.stride() != layout.stride:
                    raise TypeError("a hand-written kernel is given a view with gaps")
                if wide.dtype != layout.dtype:
                    whole = torch.empty(0, dtype=wide.dtype, device="cpu")
                    whole.set_(stand_ins.on_host(wide).untyped_storage())
                    pair = wide, whole.to(layout.dtype)
                    _, copy = narrow.setdefault(wide.untyped_storage()._cdata, pair)
                    leaves[at] = copy.as_strided(wide.shape, wide.stride(), wide.storage_offset())
            before = [copy.clone() for _, copy in narrow.values()]
            Launcher(self._target).launch(kernel, grid, *hooks.tree_unflatten(leaves, structure))
            for (wide, copy), old in zip(narrow.values(), before, strict=True):
                if not copy.view(torch.uint8).equal(old.view(torch.uint8)):
                    stand_ins.write(wide, Contents(copy.to(wide.dtype).untyped_storage()))
