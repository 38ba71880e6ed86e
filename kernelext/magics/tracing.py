"""This module defines the magics that show what a cell becomes."""

from typing import Any

from IPython.core import magic_arguments as arguments
from IPython.core.magic import line_cell_magic, magics_class

from kernelext.magics.base import BIND, OUTPUTS, TEXT, Base, Scope, takes_code

_TRACING = (
    *OUTPUTS,
    arguments.argument(
        "-t",
        "--target",
        action="append",
        help="cpu, metal, t4, a100, h100, b200, mi300x, tpu, or cuda for the attached card. "
        "Repeat it to compare. Default: the best attached device.",
    ),
    BIND,
    TEXT,
)


@magics_class
class TracingMagics(Base):
    @line_cell_magic
    @takes_code(*_TRACING)
    def trace(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Show a JAX or PyTorch cell's graph and IR, linked to its lines.

        Your variables are left as they were.

        Examples::

            %%trace --grad --wrt w
            h = jnp.tanh(x @ w)
            (h ** 2).mean()

            t = %trace model(x)
        """
        __tracebackhide__ = True
        return self._run_feature("trace", line, cell, local_ns)

    @line_cell_magic
    @takes_code(*_TRACING)
    def jaxpr(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Show a JAX cell's jaxpr, StableHLO and HLO, linked to its lines.

        Your variables are left as they were.

        Example::

            %%jaxpr
            jax.grad(loss)(params, x)
        """
        __tracebackhide__ = True
        return self._run_feature("jaxpr", line, cell, local_ns)

    @line_cell_magic
    @takes_code(*_TRACING)
    def fx(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Show a PyTorch cell's FX and ATen graphs, linked to its lines.

        Your variables are left as they were.

        Example::

            %%fx --grad
            F.cross_entropy(model(x), labels)
        """
        __tracebackhide__ = True
        return self._run_feature("fx", line, cell, local_ns)

    @line_cell_magic
    @takes_code(*OUTPUTS, BIND, TEXT)
    def lazy(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Show a PyTorch cell's lazy-tensor IR and TorchScript, and what falls back to eager.

        It runs the cell two or three times, on copies, to see if its graphs are reused.

        Example::

            %%lazy --grad
            F.gelu(x @ w).sum()
        """
        __tracebackhide__ = True
        return self._run_feature("lazy", line, cell, local_ns)

    @line_cell_magic
    @takes_code(*_TRACING)
    def kernels(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Show the kernels that a cell compiles to, linked to its lines.

        Your variables are left as they were.

        Example::

            %%kernels -t metal -t h100
            v = x.pow(2).mean(-1, keepdim=True)
            x * torch.rsqrt(v + 1e-6)
        """
        __tracebackhide__ = True
        return self._run_feature("kernels", line, cell, local_ns)

    @line_cell_magic
    @takes_code(*OUTPUTS, BIND, TEXT)
    def refs(self, line: str, cell: str | None = None, local_ns: Scope = None) -> Any:
        """Run a JAX cell on copies, and step through its reads and writes of Refs.

        It follows a Pallas kernel through its grid. Your variables are left as they were.

        Example::

            %%refs
            total = jax.new_ref(jnp.zeros(4))
            total[1:3] += x[:2]
            jax.freeze(total)
        """
        __tracebackhide__ = True
        return self._run_feature("refs", line, cell, local_ns)
