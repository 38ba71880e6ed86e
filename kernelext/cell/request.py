"""A Request holds what the flags of a tracing magic ask for."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kernelext.cell.reach import Found
from kernelext.support.errors import UsageError, unknown


@dataclass(frozen=True)
class Transform:
    kind: str  # "grad", "jvp" or "vmap"
    axes: tuple[tuple[str, int], ...] = ()  # for vmap: the inputs that it maps together

    @classmethod
    def parse(cls, text: str) -> "Transform":
        """Read a transformation from text such as "grad", "jvp" or "vmap x,w:1"."""
        kind, _, names = text.strip().partition(" ")
        if kind not in ("grad", "jvp", "vmap") or (kind == "vmap") != bool(names):
            raise UsageError(f"Expected 'grad', 'jvp' or 'vmap NAME[:AXIS]', not {text!r}.")
        return cls(kind, axes_of("--vmap", names.split(",")))


def axes_of(flag: str, names: Iterable[str]) -> tuple[tuple[str, int], ...]:
    """Read a flag's inputs and their axes from words such as "x" and "w:1"."""
    axes = []
    for name in filter(None, map(str.strip, names)):
        if not (match := re.fullmatch(r"(.*[\w\]]):(-?\d+)|[^:]+|.*\]", name)):
            raise UsageError(f"{flag} takes NAME or NAME:AXIS, such as x:1, not {name!r}.")
        axes.append((match[1] or name, int(match[2] or 0)))
    return tuple(axes)


@dataclass(frozen=True)
class Request:
    frontend: str | None = None  # by default that of the cell's framework
    target: str | None = None
    returns: tuple[str, ...] = ()
    transforms: tuple[Transform, ...] = ()  # innermost first
    wrt: tuple[str, ...] = ()
    wants_kernels: bool = False
    beside: tuple[str, ...] = ()  # the further targets
    eager: bool = False  # whether PyTorch runs with no compiler
    dynamic: tuple[tuple[str, int], ...] = ()  # each input and axis whose size is symbolic

    @property
    def grad(self) -> bool:
        """Say whether `--grad` stands alone. PyTorch then uses autograd, and not `torch.func`."""
        return self.transforms == (Transform("grad"),)

    def chosen(self, floating: Iterable[Found]) -> list[Found]:
        """Return the inputs that `--wrt` names."""
        floating = list(floating)
        named = {id(f) for name in self.wrt for f in _named(name, floating, "floating-point input")}
        return [found for found in floating if id(found) in named]

    def symbolic(self, arrays: Sequence[Found]) -> dict[int, set[int]]:
        """Return the axes that `--dynamic` names in each array, by its id."""
        axes: dict[int, set[int]] = {}
        for name, axis in self.dynamic:
            for label, value in _named(name, arrays, "input"):
                shape = list(value.shape)
                if not -len(shape) <= axis < len(shape):
                    raise UsageError(f"--dynamic: `{label}` of shape {shape} has no axis {axis}.")
                axes.setdefault(id(value), set()).add(axis % len(shape))
        return axes

    def mapped(self, arrays: Sequence[Found]) -> list[dict[int, int]]:
        """Return, for each transformation, the axis that it maps in each array, by its id.

        An axis is numbered among those that the transformations further out have left.
        """
        shapes = {id(found.value): list(found.value.shape) for found in arrays}
        levels = []
        for transform in reversed(self.transforms):
            axes, sizes = {}, {}
            for name, axis in transform.axes:
                for label, value in _named(name, arrays, "input"):
                    shape = shapes[id(value)]
                    if id(value) in axes:
                        raise UsageError(f"--vmap names `{label}` twice. Repeat the flag to nest.")
                    if not -len(shape) <= axis < len(shape):
                        raise UsageError(f"--vmap: `{label}` of shape {shape} has no axis {axis}.")
                    axes[id(value)] = axis % len(shape)
                    sizes[shape.pop(axis)] = label
            if len(sizes) > 1:
                differing = " and ".join(f"`{label}` has {size}" for size, label in sizes.items())
                raise UsageError(f"--vmap needs axes of one size, but {differing}.")
            levels.append(axes)
        return levels[::-1]


def is_within(label: str, name: str) -> bool:
    """Say whether a label is this name, or a part of the pytree or module that has this name."""
    label, name = label.replace('"', "'"), name.replace('"', "'")
    return label == name or label.startswith((f"{name}[", f"{name}."))


def _named(name: str, arrays: Sequence[Found], what: str) -> list[Found]:
    if within := [found for found in arrays if is_within(found.label, name)]:
        return within
    raise unknown(what, name, [found.label for found in arrays])
