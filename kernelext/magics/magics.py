"""Each magic's flags and help."""

import argparse
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from IPython.core import magic_arguments as arguments
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
    output_can_be_silenced,
)

from kernelext.cell import text
from kernelext.errors import UsageError
from kernelext.magics import flags

if TYPE_CHECKING:
    from kernelext.cell.program import Program

Decorator = Callable[[Any], Any]
Scope = dict[str, Any] | None

_BIND = arguments.argument("-o", metavar="NAME", help="Also bind the result to NAME.")
_TEXT = arguments.argument("--text", action="store_true", help="Display plain text.")
_TRACING = (
    arguments.argument(
        "--returns", metavar="NAME,...", action="append", default=[], help="The cell's outputs."
    ),
    arguments.argument(
        "--grad", action="store_true", help="Differentiate the sum of the floating outputs."
    ),
    arguments.argument(
        "--wrt",
        metavar="NAME,...",
        action="append",
        default=[],
        help="Differentiate for these inputs only. Implies --grad.",
    ),
    arguments.argument(
        "-t",
        "--target",
        action="append",
        help="cpu, metal, t4, a100, h100, b200, mi300x, tpu, or cuda for the attached card. "
        "Repeat it to compare. Default: the best attached device.",
    ),
    _BIND,
    _TEXT,
)


def _takes_code(*options: Decorator) -> Decorator:
    def decorate(method: Any) -> Any:
        for option in reversed(options):
            method = option(method)
        method = arguments.magic_arguments()(method)
        for marker in (no_var_expand, needs_local_scope, output_can_be_silenced):
            method = marker(method)
        return method

    return decorate


@magics_class
class KernelextMagics(Magics):
    shell: Any
    _typed = ""

    def remember(self, info: Any) -> None:
        """Only this event sees the cell as typed: IPython strips it before a magic does."""
        self._typed = info.raw_cell

    @line_cell_magic
    @_takes_code(*_TRACING)
    def trace(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Show a JAX or PyTorch cell's graph and IR, linked to its lines. It changes nothing.

        Examples::

            %%trace --grad --wrt w
            h = jnp.tanh(x @ w)
            (h ** 2).mean()

            t = %trace model(x)
        """
        __tracebackhide__ = True
        return self._inspect("trace", line, cell, local_ns, None)

    @line_cell_magic
    @_takes_code(*_TRACING)
    def jaxpr(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Show a JAX cell's jaxpr, StableHLO and HLO, linked to its lines. It changes nothing.

        Example::

            %%jaxpr
            jax.grad(loss)(params, x)
        """
        __tracebackhide__ = True
        return self._inspect("jaxpr", line, cell, local_ns, "jax")

    @line_cell_magic
    @_takes_code(*_TRACING)
    def fx(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Show a PyTorch cell's FX and ATen graphs, linked to its lines. It changes nothing.

        Example::

            %%fx --grad
            F.cross_entropy(model(x), labels)
        """
        __tracebackhide__ = True
        return self._inspect("fx", line, cell, local_ns, "torch")

    @line_cell_magic
    @_takes_code(*_TRACING)
    def kernels(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Show the kernels that a cell compiles to, linked to its lines. It changes nothing.

        Example::

            %%kernels -t metal -t h100
            v = x.pow(2).mean(-1, keepdim=True)
            x * torch.rsqrt(v + 1e-6)
        """
        __tracebackhide__ = True
        return self._inspect("kernels", line, cell, local_ns, None)

    @line_cell_magic
    @_takes_code(
        arguments.argument(
            "device",
            nargs="?",
            help="cpu, cuda, mps or lazy, with an optional :N. Default: the best.",
        ),
        arguments.argument("--eager", action="store_true", help="Run it there without compiling."),
        arguments.argument("-o", metavar="NAME", help="Bind the receipt, a Run, to NAME."),
        _TEXT,
    )
    def run_on(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Run the cell, compiled, on a device. It binds what the plain cell would.

        Examples::

            %%run_on cuda
            logits = model(ids).logits

            y = %run_on cpu:1 jnp.tanh(x @ w)
        """
        __tracebackhide__ = True
        from kernelext import views
        from kernelext.runtime.run import run

        options, program = self._read("run_on", line, cell, local_ns)
        with views.progress_line():
            value, receipt = run(program, options.device, options.eager)
        views.show_run(receipt, options.text)
        self._bind(options, receipt)
        return value

    @line_magic
    @output_can_be_silenced
    @arguments.magic_arguments()
    @_BIND
    @_TEXT
    def devices(self, line: str) -> Any:
        """List the devices that JAX and PyTorch can run on here, without starting either.

        Example::

            %devices
        """
        from kernelext import api, views

        options, _ = self._flags("devices", line, has_code=False)
        with views.progress_line():
            result = api.devices(text=options.text)
        return self._bind(options, result)

    def _inspect(
        self, name: str, line: str, cell: str | None, local_ns: Scope, framework: str | None
    ) -> Any:
        __tracebackhide__ = True
        from kernelext import api, views

        options, program = self._read(name, line, cell, local_ns)
        chosen = {key: value for key, value in vars(options).items() if key != "o"}
        with views.progress_line():
            result = api.inspect(program, framework, name == "kernels", **chosen)
        return self._bind(options, result)

    def _flags(self, name: str, line: str, has_code: bool) -> tuple[argparse.Namespace, str]:
        options, code = flags.parse(getattr(self, name).parser, line, has_code)
        if options.o is not None and not options.o.isidentifier():
            raise UsageError(f"-o needs a variable's name, not {options.o!r}.")
        return options, code

    def _read(
        self, name: str, line: str, cell: str | None, local_ns: Scope
    ) -> tuple[argparse.Namespace, "Program"]:
        __tracebackhide__ = True
        from kernelext.cell.program import from_cell

        options, code = self._flags(name, line, has_code=cell is None)
        if cell is None:
            located = text.of_line_magic(self._typed, name, line, code, _calling_line())
        else:
            located = text.of_cell_magic(self._typed, f"%%{name} {line}", cell)
        namespace = self.shell.user_global_ns
        local = {} if local_ns is None or local_ns is namespace else local_ns
        return options, from_cell(located, namespace, local)

    def _bind(self, options: argparse.Namespace, result: Any) -> Any:
        if options.o is not None:
            self.shell.user_ns[options.o] = result
        return result


def _calling_line() -> int:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "run_line_magic":
        frame = frame.f_back
    return frame.f_back.f_lineno if frame.f_back else 1
