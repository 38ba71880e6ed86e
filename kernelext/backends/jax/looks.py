"""This module gives values to a cell that looks at its arrays after it has called a Pallas kernel.

Such a cell is usually the kernel's test. The equations that it has traced so far are run, once.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from kernelext.backends.jax import hooks, pallas
from kernelext.backends.jax.jaxprs import from_equations, variables
from kernelext.backends.jax.refs import is_ref
from kernelext.cell.program import Program
from kernelext.support.errors import Unavailable
from kernelext.support.users_code import is_users

Evaluate = Callable[[Any, Sequence[Any]], Sequence[Any]]

_SCALARS = ("__bool__", "__int__", "__index__", "__float__", "__complex__")
_NUMBERS = (*_SCALARS, "__array__", "item", "tolist")


class Looks:
    """Looks holds the lines at which one trace of a cell was given values.

    With `prints`, a printed array shows its values. With `early`, no kernel has to come first.
    """

    def __init__(
        self, evaluate: Evaluate = pallas.evaluate, prints: bool = False, early: bool = False
    ) -> None:
        self.lines: dict[int | None, None] = {}
        self.refused: Exception | None = None  # what ended the trace early, if anything did
        self._evaluate, self._prints, self._allowed = evaluate, prints, early

    @contextlib.contextmanager
    def answering(self, program: Program, inputs: dict[Any, Any]) -> Iterator[None]:
        """Answer for the trace that is running. `inputs` has the values of its variables."""
        trace, done = hooks.find_top_trace(()), 0
        shapes = {v for v, value in inputs.items() if isinstance(value, jax.ShapeDtypeStruct)}
        known = dict(inputs)

        def value_of(tracer: Any) -> Any:
            nonlocal done
            eqns = trace.frame.get_eqns()[done:]
            self._allowed = self._allowed or pallas.has_kernels(from_equations(eqns, [], []))
            used = variables([tracer.val, *(a for e in eqns for a in (*e.invars, *e.outvars))])
            # Running an equation on a Ref could write to one of the notebook's.
            if not self._allowed or any(is_ref(v) or v in shapes for v in used):
                return None
            if isinstance(tracer.val, hooks.Literal):
                return jax.numpy.asarray(tracer.val.val, tracer.dtype)
            known.update(trace.frame.constvar_to_val)
            if tracer.val not in known:
                read = dict.fromkeys(v for v in used if v in known)
                made = [v for eqn in eqns for v in eqn.outvars]
                values = self._evaluate(
                    from_equations(eqns, [*read], made), [*map(known.get, read)]
                )
                known.update(zip(made, values, strict=True))
                done += len(eqns)
            return jax.numpy.asarray(known[tracer.val])

        def method(name: str) -> Any:
            original = getattr(hooks.DynamicJaxprTracer, name)

            def answer(tracer: Any, *args: Any, **kwargs: Any) -> Any:
                if tracer._trace is not trace or not self._answers(name, args, sys._getframe(1)):
                    return original(tracer, *args, **kwargs)
                line = _line(program)
                try:
                    with hooks.eval_context():
                        if (value := value_of(tracer)) is not None:
                            self.lines[line] = None
                            return getattr(value, name)(*args, **kwargs)
                except Unavailable as reason:
                    raise Unavailable(f"Line {line} needs a kernel's values. {reason}") from None
                return original(tracer, *args, **kwargs)

            return answer

        with contextlib.ExitStack() as stack:
            for name in (*_NUMBERS, "__format__", "__str__"):
                stack.enter_context(hooks.LOOKS.adding("DynamicJaxprTracer", name, method(name)))
            yield

    def _answers(self, name: str, args: tuple[Any, ...], caller: Any) -> bool:
        if is_users(caller.f_code.co_filename):
            return name in _NUMBERS or self._prints or any(args)  # a format needs the number
        return name in _NUMBERS and str(caller.f_globals.get("__name__")).startswith(hooks.TESTERS)


def _line(program: Program) -> int | None:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename != program.filename:
        frame = frame.f_back
    return int(frame.f_lineno) if frame else None
