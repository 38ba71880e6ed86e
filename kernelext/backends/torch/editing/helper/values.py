"""This module names the values of an ATen graph, and says which ones each is computed from."""

import operator
from dataclasses import dataclass
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.editing.helper.call import present

_NUMBERS = int | float | torch.SymInt | torch.SymFloat | torch.SymBool


@dataclass(frozen=True)
class Value:
    """A Value is a node's result, or one of its several results."""

    node: Any
    at: int | None = None

    @classmethod
    def of(cls, node: Any) -> "Value":
        return cls(*node.args) if node.target is operator.getitem else cls(node)

    @property
    def op(self) -> str:
        """Return a name such as "add", or nothing if the node is no operator."""
        return str(getattr(getattr(self.node.target, "overloadpacket", None), "__name__", ""))

    @property
    def is_foreach(self) -> bool:
        return self.op.startswith("_foreach") and self.at is not None

    @property
    def example(self) -> Any:
        """Return a fake tensor like it, or several."""
        example = self.node.meta.get("val")
        if example is None and self.is_foreach:  # which works in place
            return self.args[0][0].example
        return example if self.at is None or example is None else example[self.at]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(present, self.example.shape))

    @property
    def is_float(self) -> bool:
        return bool(self.example.is_floating_point())

    @property
    def args(self) -> list[Any]:
        """Return its arguments, with Values for nodes. A foreach's lists hold only its own."""
        args = self.node.args
        if self.is_foreach and self.at is not None:
            args = [[each[self.at]] if isinstance(each, list) else each for each in args]
        return list(torch.fx.node.map_arg(args, self._read))

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(torch.fx.node.map_arg(self.node.kwargs, self._read))

    def argument(self, name: str) -> Any:
        """Return one argument however it was passed, or None if it has its default."""
        names = [each.name for each in self.node.target._schema.arguments]
        return (dict(zip(names, self.args, strict=False)) | self.kwargs).get(name)

    def _read(self, node: Any) -> Any:
        """Return what a node holds by now. Inductor's passes make some operators work in place."""
        if isinstance(number := node.meta.get("val"), _NUMBERS):
            return number
        for user in sorted((each for each in node.users if each < self.node), reverse=True):
            if getattr(getattr(user.target, "_schema", None), "is_mutable", False) and user.args:
                if user.args[0] is node:
                    return Value(user)
                if isinstance(user.args[0], list) and node in user.args[0]:
                    return Value(user, user.args[0].index(node))
        return Value.of(node)


def values_in(arguments: Any) -> list[Value]:
    return [each for each in hooks.tree_leaves(arguments) if isinstance(each, Value)]
