"""This module defines the magics that show what a cell becomes."""

from IPython.core.magic import line_cell_magic, magics_class
from IPython.core.magic_arguments import argument

from kernelext.magics.base import ON, Base, runs_feature

_TARGET = argument(
    "-t",
    "--target",
    action="append",
    help="cpu, metal, tpu, a card such as h100, l4 or m3-max, or cuda for the attached card. "
    "%%devices lists them all. Repeat it to compare. Default: the best attached device.",
)
_DYNAMIC = argument(
    "--dynamic",
    metavar="NAME:AXIS,...",
    action="append",
    default=[],
    help="Make that input's axis symbolic. Figures are for its present size.",
)
_EAGER = argument(
    "--eager",
    action="store_true",
    help="Use no compiler: show the operators that eager PyTorch dispatches on the target.",
)


@magics_class
class TracingMagics(Base):
    @line_cell_magic
    @runs_feature(_TARGET, _DYNAMIC, _EAGER, ON)
    def trace(self) -> None:
        """Show a JAX or PyTorch cell's graph and IR, linked to its lines.

        Your variables are left as they were.

        Examples::

            %%trace --grad --wrt w
            h = jnp.tanh(x @ w)
            (h ** 2).mean()

            t = %trace model(x)
        """

    @line_cell_magic
    @runs_feature(_TARGET, _DYNAMIC, ON)
    def jaxpr(self) -> None:
        """Show a JAX cell's jaxpr, StableHLO and HLO, linked to its lines.

        Your variables are left as they were.

        Example::

            %%jaxpr
            jax.grad(loss)(params, x)
        """

    @line_cell_magic
    @runs_feature(_TARGET, _DYNAMIC, _EAGER, ON)
    def fx(self) -> None:
        """Show a PyTorch cell's FX and ATen graphs, linked to its lines.

        Your variables are left as they were.

        Example::

            %%fx --grad
            F.cross_entropy(model(x), labels)
        """

    @line_cell_magic
    @runs_feature()
    def lazy(self) -> None:
        """Show a PyTorch cell's lazy-tensor IR and TorchScript, and what falls back to eager.

        It runs the cell two or three times, on copies, to see if its graphs are reused.

        Example::

            %%lazy --grad
            F.gelu(x @ w).sum()
        """

    @line_cell_magic
    @runs_feature(_TARGET, _DYNAMIC, _EAGER, ON)
    def kernels(self) -> None:
        """Show the kernels that a cell compiles to, and estimate their time and memory.

        Your variables are left as they were.

        Example::

            %%kernels -t metal -t h100
            v = x.pow(2).mean(-1, keepdim=True)
            x * torch.rsqrt(v + 1e-6)
        """

    @line_cell_magic
    @runs_feature()
    def refs(self) -> None:
        """Run a JAX cell on copies, and step through its reads and writes of Refs.

        It follows a Pallas kernel through its grid. Your variables are left as they were.

        Example::

            %%refs
            total = jax.new_ref(jnp.zeros(4))
            total[1:3] += x[:2]
            jax.freeze(total)
        """
