"""This module computes the values of stand-in tensors on the CPU, but only when they are needed.

Most cells never look at a value, so tracing them costs no arithmetic. An operator only leaves a
Step behind, and the steps run when something like `.item()` or `.cpu()` asks for their result.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import on_host


class NoValues(RuntimeError):
    """The cell needs the values of a tensor that has none here. The message says why."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: Any

    @classmethod
    def of(cls, tensor: Any) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)

    def over(self, storage: Any) -> Any:
        empty = torch.empty(0, dtype=self.dtype, device="cpu")
        return empty.set_(storage, self.offset, self.shape, self.stride)


@dataclass(eq=False)
class Contents:
    """These are the bytes of one storage at one moment. A write makes new Contents."""

    storage: Any = None  # a real storage that nothing writes to, once it is known
    step: "Step | None" = None  # what will compute it, until then

    @property
    def exist(self) -> bool:
        """Say whether there are values. What comes from a `meta` tensor has none."""
        return self.storage is not None or self.step is not None

    def computed(self) -> Any:
        """Return the storage, on the CPU. A model's chain of steps is too long for recursion."""
        pending = [self.step] if self.step else []
        while pending:
            if waiting := {view.contents.step for view in pending[-1].views()} - {None}:
                pending += filter(None, waiting)
            else:
                pending.pop().run()
        if self.storage is None:
            raise NoValues("this needs a value, and a meta tensor has none")
        self.storage = self.storage.cpu()
        return self.storage


@dataclass(frozen=True)
class View:
    """A View is a tensor as an operator saw it."""

    contents: Contents
    layout: Layout
    is_conj: bool = False
    is_neg: bool = False

    def on_host(self, storage: Any = None) -> Any:
        tensor = self.layout.over(self.contents.computed() if storage is None else storage)
        hooks._set_conj(tensor, self.is_conj)
        hooks._set_neg(tensor, self.is_neg)
        return tensor


@dataclass(eq=False)
class Step:
    """A Step is one call of an operator, with a View in place of each tensor."""

    op: Any
    leaves: list[Any]
    structure: Any
    written: dict[Contents, Contents] = field(default_factory=dict)  # the new, by the old
    # By its place among the results: each new tensor, and the size of its storage.
    made: dict[int, tuple[View, int]] = field(default_factory=dict)

    def views(self) -> list[View]:
        return [leaf for leaf in self.leaves if isinstance(leaf, View)]

    def call(self) -> Any:
        """Run the operator on the CPU, and keep what it wrote to its arguments."""
        copies = {old: old.computed().clone() for old in self.written}
        leaves = [
            leaf.on_host(copies.get(leaf.contents)) if isinstance(leaf, View) else leaf
            for leaf in self.leaves
        ]
        args, kwargs = hooks.tree_unflatten(leaves, self.structure)
        try:
            result = on_host.call(self.op, args, kwargs)
        except NotImplementedError as error:
            message = f"this needs a value from `{self.op}`, which only the device can compute"
            raise NoValues(message) from error
        for old, new in self.written.items():
            new.storage, new.step = copies[old], None
        return result

    def run(self) -> None:
        if not (self.made or self.written):  # two later steps were waiting for it
            return
        results = hooks.tree_leaves(self.call())
        for at, (view, nbytes) in self.made.items():
            view.contents.storage, view.contents.step = _stored(results[at], view, nbytes), None
        self.leaves, self.written, self.made = [], {}, {}


def _stored(result: Any, view: View, nbytes: int) -> Any:
    """Return a storage that holds the CPU's result with the strides of the device's."""
    if result is not None and Layout.of(result) == view.layout and not result.is_conj():
        return result.untyped_storage()
    storage = torch.zeros(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
    # Other shapes belong to workspaces that an operator hands only to its own backward operator.
    if result is not None and result.shape == view.layout.shape:
        view.on_host(storage).copy_(result)
    return storage
