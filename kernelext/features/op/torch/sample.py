"""A Sample is one call of an operator as plain data, which can be shown as code or pickled."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelext.backends.torch import hooks


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any = torch.float32
    stride: tuple[int, ...] | None = None  # None if contiguous

    @classmethod
    def like(cls, tensor: Any) -> "Tensor":
        stride = None if tensor.is_contiguous() else tuple(tensor.stride())
        return cls(tuple(tensor.shape), tensor.dtype, stride)

    def make(self, device: str = "cpu") -> Any:
        if self.stride:
            return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)
        return getattr(torch, self._factory)(self.shape, dtype=self.dtype, device=device)

    @property
    def _factory(self) -> str:
        return "ones" if self.dtype.is_floating_point or self.dtype.is_complex else "zeros"

    def __str__(self) -> str:
        dtype = f", dtype={self.dtype}" * (self.dtype != torch.float32)
        if self.stride:
            return f"torch.empty_strided({self.shape}, {self.stride}{dtype})"
        return f"torch.{self._factory}({', '.join(map(str, self.shape)) or '()'}{dtype})"


@dataclass(frozen=True)
class Sample:
    operator: str  # such as "aten.add.Tensor"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def op(self) -> Any:
        return functools.reduce(getattr, self.operator.split("."), torch.ops)

    def arguments(self, make: Callable[[str, Tensor], Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments, with each tensor made by `make` from its name and description."""

        def made(name: str, value: Any) -> Any:
            if isinstance(value, Tensor):
                return make("x" if name == "self" else name, value)
            if isinstance(value, list | tuple):
                return [made(f"{name}{at}", each) for at, each in enumerate(value)]
            return value

        names = (argument.name for argument in self.op._schema.arguments)
        args = [made(name, value) for name, value in zip(names, self.args, strict=False)]
        return args, {name: made(name, value) for name, value in self.kwargs.items()}

    def run(self, device: str) -> Any:
        args, kwargs = self.arguments(lambda _, tensor: tensor.make(device))
        return self.op(*args, **kwargs)

    @property
    def code(self) -> str:
        """This is the call as Python source, which runs once `torch` is imported."""
        lines = []

        def define(name: str, tensor: Tensor) -> _Variable:
            lines.append(f"{name} = {tensor}")
            return _Variable(name)

        args, kwargs = self.arguments(define)
        shown = [*map(_code, args), *(f"{key}={_code(value)}" for key, value in kwargs.items())]
        return "\n".join([*lines, f"torch.ops.{self.operator}({', '.join(shown)})"])


def of_call(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sample:
    """Describe a real call, and keep none of its tensors."""
    args, kwargs = hooks.tree_map_only(torch.Tensor, Tensor.like, (args, kwargs))
    return Sample(str(op), args, kwargs)


class _Variable(str):
    __repr__ = str.__str__


def _code(value: Any) -> str:
    return f"torch.{value!r}" if isinstance(value, torch.device) else repr(value)
