"""This module defines `%%recompiles`."""

from typing import Any

from IPython.core import magic_arguments as arguments
from IPython.core.magic import line_cell_magic, magics_class

from kernelext.magics.base import TEXT, Base, Scope, takes_code


@magics_class
class RecompileMagics(Base):
    @line_cell_magic
    @takes_code(
        arguments.argument("-o", metavar="NAME", help="Bind the report, a Trace, to NAME."), TEXT
    )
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
