"""This module gives `--dynamic` axes symbolic sizes, and puts their present sizes back in."""

import contextlib
import dataclasses
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from kernelext.backends.jax import hooks
from kernelext.backends.jax.jaxprs import PALLAS, ClosedJaxpr, Jaxpr
from kernelext.cell.program import Program
from kernelext.cell.reach import Found
from kernelext.cell.request import Request
from kernelext.model import Node, Stage, Value
from kernelext.support.errors import UsageError, at_line
from kernelext.support.users_code import is_users


class _NeedsSize(Exception):
    """The cell does something with a symbolic size that is right only for a number."""


class Symbols:
    """Symbols holds the `--dynamic` inputs' types. Axes of one present size share a symbol."""

    def __init__(self, arrays: Sequence[Found], request: Request) -> None:
        axes = request.symbolic(arrays)
        chosen = [(f, axis) for f in arrays for axis in sorted(axes.get(id(f.value), ()))]
        for label, value in arrays if chosen else ():
            if not all(isinstance(size, int) for size in value.shape):
                raise UsageError(f"`{label}` has a symbolic shape already. Leave out --dynamic.")
        by_size: dict[int, list[tuple[Found, int]]] = {}
        for found, axis in chosen:
            if isinstance(found.value, jax.Ref) or not found.value.shape[axis]:
                what = "a Ref" if isinstance(found.value, jax.Ref) else "empty"
                raise UsageError(f"--dynamic: `{found.label}` is {what}, so it can't be symbolic.")
            by_size.setdefault(found.value.shape[axis], []).append((found, axis))
        self.types: dict[int, Any] = {}  # by the array's id
        self._values: dict[str, Any] = {}
        self._meanings: list[str] = []
        scope = jax.export.SymbolicScope() if chosen else None
        for size, users in by_size.items():
            name, parts = (
                f"s{len(self._values)}",
                math.lcm(*(_shards(f.value, a) for f, a in users)),
            )
            (symbol,) = jax.export.symbolic_shape(f"{parts}*{name}", scope=scope)
            self._values[name] = np.int64(size // parts)  # JAX would multiply an int in 32 bits
            self._meanings.append(f"{symbol} is axis {users[0][1]} of `{users[0][0].label}`")
            for (_, value), axis in users:
                aval = self.types.get(id(value)) or jax.typeof(value)
                shape = (*aval.shape[:axis], symbol, *aval.shape[axis + 1 :])
                self.types[id(value)] = aval.update(shape=shape)

    def present(self, size: Any) -> int:
        return int(hooks.evaluate_shape((size,), list(self._values), *self._values.values())[0])

    @contextlib.contextmanager
    def explaining(self, program: Program) -> Iterator[None]:
        """Turn an error that a symbolic size causes in the block into one that says what to do."""
        if not self.types:
            yield
            return
        names = rf"_DimExpr|\b({'|'.join(self._values)})\b"
        try:
            with hooks.SYMBOLS.wrapping({"_DimExpr.__eq__": self._equal}):
                yield
        except UsageError:
            raise
        except Exception as error:
            is_ours = isinstance(error, _NeedsSize | jax.errors.InconclusiveDimensionOperation)
            if not (is_ours or re.search(names, str(error))):
                raise
            reason = str(error).split("\n")[0].rstrip(".").replace("_DimExpr", "symbolic size")
            raise at_line(
                program.line_of(error),
                f"--dynamic: this doesn't work for every size. {reason}. Here "
                f"{' and '.join(self._meanings)}. Name each axis that must have the same size, as "
                "in `--dynamic x:0,y:0`, or leave this axis out.",
            ) from error

    def _equal(self, equal: Any, size: Any, other: Any) -> bool:
        """Refuse the user's `x.shape[0] == 8`, to which JAX would silently answer False."""
        if (answer := bool(equal(size, other))) or type(other) is not int:
            return answer
        frame: Any = sys._getframe(2)  # frame 1 is the patch
        frame = frame.f_back if frame.f_code.co_name == "__ne__" else frame
        if is_users(frame.f_code.co_filename) and self.present(size) == other:
            raise _NeedsSize(f"It asks whether {size} is {other}")
        return False


def _shards(array: Any, axis: int) -> int:
    """Return into how many parts an axis is split, since JAX must see that they divide its size."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return 1
    return int(array.shape[axis] // sharding.shard_shape(array.shape)[axis])


@dataclass(frozen=True)
class Symbolic:
    """A Symbolic is a jaxpr with symbolic sizes, and what they come to for the present inputs."""

    jaxpr: Any
    twins: dict[int, Any] = field(default_factory=dict)  # by an equation's id, it with numbers
    sizes: dict[str, int] = field(default_factory=dict)  # by their text

    def twin(self, eqn: Any) -> Any:
        return self.twins.get(id(eqn), eqn)

    def sized(self, stage: Stage) -> Stage:
        """Return the stage with a number for each symbolic size in its nodes' shapes."""

        def node(of: Node) -> Node:
            shapes = (tuple(self.sizes.get(str(size), size) for size in each) for each in of.shapes)
            return dataclasses.replace(of, outputs=tuple(map(Value, shapes, of.dtypes)))

        nodes, terminals = (tuple(map(node, each)) for each in (stage.nodes, stage.terminals))
        return dataclasses.replace(stage, nodes=nodes, terminals=terminals)


def at_present_sizes(jaxpr: Any, symbols: Symbols) -> tuple[Any, Symbolic]:
    """Copy a jaxpr with numbers for its symbolic sizes, without running the cell again."""
    symbolic, copies = Symbolic(jaxpr), dict[int, Any]()

    def fixed(value: Any) -> Any:
        if jax.export.is_symbolic_dim(value):
            return symbolic.sizes.setdefault(str(value), symbols.present(value))
        if type(value) in (tuple, list):
            return type(value)(map(fixed, value))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(fixed, value))
        if isinstance(value, jax.core.ShapedArray) and _is_symbolic(value):
            return value.update(shape=fixed(value.shape))
        if not isinstance(value, Jaxpr | ClosedJaxpr | hooks.Var):
            return value
        if id(value) not in copies:
            copies[id(value)] = copy(value)
        return copies[id(value)]

    def copy(value: Any) -> Any:
        if isinstance(value, hooks.Var):
            return type(value)(fixed(value.aval)) if _is_symbolic(value.aval) else value
        if not isinstance(value, Jaxpr):
            return value.replace(jaxpr=fixed(value.jaxpr))
        parts = {part: fixed(getattr(value, part)) for part in ("constvars", "invars", "outvars")}
        held = {"consts": value.consts} if isinstance(value, ClosedJaxpr) else {}
        eqns = [equation(eqn) for eqn in value.eqns]
        return value.replace(**parts, **held, eqns=eqns, debug_info=value.debug_info)

    def equation(eqn: Any) -> Any:
        avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars) if _is_symbolic(atom.aval)]
        is_kernel = eqn.primitive.name in PALLAS
        if any(is_kernel or isinstance(aval, jax.ref.AbstractRef) for aval in avals):
            what = "a Pallas kernel" if is_kernel else "a Ref"
            raise UsageError(f"--dynamic: {what} needs fixed sizes, and has {avals[0].shape}.")
        params = {key: fixed(value) for key, value in eqn.params.items()}
        twin = eqn.replace(invars=fixed(eqn.invars), outvars=fixed(eqn.outvars), params=params)
        if eqn.primitive.name == "dim_as_value":
            aval = eqn.outvars[0].aval
            size = hooks.Literal(np.asarray(params["dim"], aval.dtype), aval)
            twin = twin.replace(primitive=jax.lax.copy_p, invars=[size], params={})
        return symbolic.twins.setdefault(id(eqn), twin)

    return fixed(jaxpr), symbolic


def _is_symbolic(aval: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, getattr(aval, "shape", ())))
