"""This module defines the magics that run a cell, on a real device or an emulated one."""

from typing import Any

from IPython.core.magic import line_cell_magic, magics_class
from IPython.core.magic_arguments import argument

from kernelext.magics.base import BIND, ON, TEXT, Base, Scope, runs_feature, takes_code
from kernelext.views.ticker import progress_line


@magics_class
class RunningMagics(Base):
    @line_cell_magic
    @takes_code(
        argument(
            "device",
            nargs="?",
            help="cpu, cuda, mps or lazy, with an optional :N. Default: the best.",
        ),
        argument("--eager", action="store_true", help="Run the cell without compiling."),
        argument("-o", metavar="NAME", help="Bind the receipt, a Run, to NAME."),
        ON,
        TEXT,
    )
    def run_on(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Run the cell, compiled, on a device. It sets variables as the plain cell would.

        Examples::

            %%run_on cuda
            logits = model(ids).logits

            y = %run_on cpu:1 jnp.tanh(x @ w)
        """
        __tracebackhide__ = True
        from kernelext.features.run_on import run
        from kernelext.views.registry import display

        options, program = self._read("run_on", line, cell, local_ns)
        with progress_line():
            value, receipt = run(program, options.device, options.eager, options.on)
        display(receipt, options.text)
        self._bind(options, receipt)
        return value

    @line_cell_magic
    @runs_feature(
        argument(
            "-t",
            "--target",
            action="append",
            help="cpu, metal, a card such as h100 or mi300x, or cuda for the attached card. "
            "Repeat it for more. Default: the CPU and the attached devices.",
        ),
        argument("--rtol", type=float, help="Relative tolerance. Default: by dtype."),
        argument("--atol", type=float, help="Absolute tolerance. Default: by dtype."),
        argument(
            "--limit",
            type=float,
            metavar="SECONDS",
            help="Refuse to emulate a target if that is estimated to take longer. Default: 120.",
        ),
        ON,
    )
    def check(self) -> None:
        """Run each target's kernels on the cell's inputs, and compare with eager on the CPU.

        A device that isn't attached is emulated. Your variables are left as they were.

        Example::

            %%check -t cpu -t metal --grad
            F.layer_norm(x, x.shape[-1:]) @ w
        """

    @line_cell_magic
    @runs_feature(
        argument(
            "-d",
            "--device",
            action="append",
            help="cpu, cuda or mps, with an optional :N. Repeat it for more. Default: the best.",
        ),
        argument(
            "--sweep", metavar="NAME=VALUE,...", help="Time it for each value of that variable."
        ),
        ON,
    )
    def bench(self) -> None:
        """Time the cell, eager against compiled, and each of its kernels and lines.

        It warms up first, and waits for the device. Your variables are left as they were.

        Examples::

            %%bench --grad
            F.gelu(x @ w).sum()

            %bench --sweep n=256,512,1024 jnp.tanh(x[:n] @ w)
        """

    @line_cell_magic
    @takes_code(BIND, TEXT)
    def metal(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Compile Metal, and bind each kernel's name to a function of torch tensors.

        Call them as you would the functions from `torch.mps.compile_shader`. With no Apple GPU,
        they are emulated on CPU tensors.

        Example::

            %%metal
            kernel void twice(device float* x, uint i [[thread_position_in_grid]]) {
                x[i] *= 2;
            }
        """
        __tracebackhide__ = True
        from kernelext.features.metal import compile_shader

        options, code = self._flags("metal", line, has_code=cell is None)
        with progress_line():
            located = self._locate("metal", line, cell, code)
            result = compile_shader(located, options.text, self.shell.user_ns)
        self.shell.user_ns.update(result.functions)
        return self._bind(options, result)

    @line_cell_magic
    @takes_code(
        argument(
            "--limit",
            type=float,
            metavar="SECONDS",
            help="Stop a launch that would take longer than this to interpret. Default: 120.",
        ),
        BIND,
        TEXT,
    )
    def triton(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Define Triton kernels that also run without a GPU, where their faults are named.

        Launch one as usual, with `f[grid](...)`. On CPU tensors it is interpreted and checked.

        Example::

            %%triton
            @triton.jit
            def twice(x, n, BLOCK: tl.constexpr):
                at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
                tl.store(x + at, 2 * tl.load(x + at, at < n), at < n)
        """
        __tracebackhide__ = True
        from kernelext.features.triton import define

        options, program = self._read("triton", line, cell, local_ns)
        return self._bind(options, define(program, options.limit, options.text))

    @line_cell_magic
    @takes_code(argument("-o", metavar="NAME", help="Bind the report, a Trace, to NAME."), TEXT)
    def recompiles(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Run the cell as it is, and say what jax.jit or torch.compile compiled again, and why.

        Functions that earlier cells compiled count too. Graph breaks are shown at their lines.

        Examples::

            %%recompiles
            for batch in batches:
                loss = step(params, batch)

            y = %recompiles -o report f(x)
        """
        __tracebackhide__ = True
        from kernelext.features import recompiles
        from kernelext.views.registry import display

        options, program = self._read("recompiles", line, cell, local_ns)
        return recompiles.run(
            program, lambda report: display(self._bind(options, report)), options.text
        )
