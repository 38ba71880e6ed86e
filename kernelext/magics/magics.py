"""Each magic's flags and help."""

import argparse
import re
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
_OUTPUTS = (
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
)
_TRACING = (
    *_OUTPUTS,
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

    @line_cell_magic
    @_takes_code(
        *_OUTPUTS,
        arguments.argument(
            "-t",
            "--target",
            action="append",
            help="cpu, metal, t4, a100, h100, b200, mi300x, or cuda for the attached card. "
            "Repeat it for more. Default: the CPU and the attached devices.",
        ),
        arguments.argument("--rtol", type=float, help="Relative tolerance. Default: by dtype."),
        arguments.argument("--atol", type=float, help="Absolute tolerance. Default: by dtype."),
        arguments.argument(
            "--limit",
            type=float,
            metavar="SECONDS",
            help="Refuse to emulate a target if that is estimated to take longer. Default: 120.",
        ),
        _BIND,
        _TEXT,
    )
    def check(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Run each target's kernels on the cell's inputs, and compare with eager on the CPU.

        A device that isn't attached is emulated. It changes nothing.

        Example::

            %%check -t cpu -t metal --grad
            F.layer_norm(x, x.shape[-1:]) @ w
        """
        __tracebackhide__ = True
        from kernelext import api, views

        options, program = self._read("check", line, cell, local_ns)
        chosen = {key: value for key, value in vars(options).items() if key != "o"}
        with views.progress_line():
            result = api.check_program(program, **chosen)
        return self._bind(options, result)

    @line_cell_magic
    @_takes_code(_BIND, _TEXT)
    def metal(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Compile Metal, and bind each kernel's name to a function of torch tensors.

        They are called as those of `torch.mps.compile_shader` are. With no Apple GPU, they are
        emulated on CPU tensors.

        Example::

            %%metal
            kernel void twice(device float* x, uint i [[thread_position_in_grid]]) {
                x[i] *= 2;
            }
        """
        __tracebackhide__ = True
        from kernelext import views
        from kernelext.runtime.shaders import compile_shader

        options, code = self._flags("metal", line, has_code=cell is None)
        with views.progress_line():
            result = compile_shader(self._locate("metal", line, cell, code), options.text)
        self.shell.user_ns.update(result.functions)
        return self._bind(options, result)

    @line_magic
    @_takes_code(
        arguments.argument(
            "--formats", action="store_true", help="Compare the bytes of other formats."
        ),
        _BIND,
        _TEXT,
    )
    def sparse(self, line: str, local_ns: Scope = None) -> Any:
        """Show a sparse array's pattern and the buffers behind it, and validate them.

        It takes JAX's, PyTorch's and SciPy's formats, a dense array, or a file. It changes nothing.

        Examples::

            %sparse --formats weight.to_sparse_csr()

            %sparse data/bus.mtx.gz
        """
        __tracebackhide__ = True
        from kernelext import views
        from kernelext.layouts import expression, readers
        from kernelext.layouts.layout import Layout

        options, code = self._flags("sparse", line, has_code=True)
        if not code:
            raise UsageError("%sparse needs an array or a file's path: %sparse weights")
        if late := re.search(r"\s(--formats|--text|-o \w+)$", code):
            raise UsageError(f"Flags come first: %sparse {late[1]} {code[: late.start()]}")
        with views.progress_line():
            if path := expression.bare_path(code, {*self.shell.user_ns, *(local_ns or ())}):
                storage = readers.read(path)
            else:
                storage = expression.evaluate(self._read("sparse", line, None, local_ns)[1])
        return self._bind(options, Layout(storage, code, options.formats, options.text))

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
        located = self._locate(name, line, cell, code)
        namespace = self.shell.user_global_ns
        local = {} if local_ns is None or local_ns is namespace else local_ns
        return options, from_cell(located, namespace, local)

    def _locate(self, name: str, line: str, cell: str | None, code: str) -> text.CellText:
        if cell is None:
            return text.of_line_magic(self._typed, name, line, code, _calling_line())
        return text.of_cell_magic(self._typed, f"%%{name} {line}", cell)

    def _bind(self, options: argparse.Namespace, result: Any) -> Any:
        if options.o is not None:
            self.shell.user_ns[options.o] = result
        return result


def _calling_line() -> int:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "run_line_magic":
        frame = frame.f_back
    return frame.f_back.f_lineno if frame.f_back else 1
