"""This module runs the graph that `--jvp` or `--vmap` makes of a cell on lazy tensors."""

from collections.abc import Callable
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.capture import Capture
from kernelext.backends.torch.graphs import Compiled
from kernelext.backends.torch.lazy_watch import Site
from kernelext.backends.torch.on_target.stand_ins import on_host
from kernelext.backends.torch.parts import Graph
from kernelext.cell.program import Program
from kernelext.cell.reach import Found, Reach
from kernelext.cell.request import Request
from kernelext.cell.sources import Sources
from kernelext.features.lazy.copies import lazy_copy
from kernelext.targets.table import TARGETS


class Transformed:
    def __init__(self, program: Program, request: Request, sources: Sources) -> None:
        self.inputs: dict[str, Any] = {}
        self._site = Site()
        Capture(program, request, TARGETS["cpu"], sources).run(self)

    def start(self, reach: Reach) -> None:
        """This is never called, since the cell is transformed."""

    def compiled(self, traced: Compiled, examples: list[Any]) -> None:
        self._module = traced.module

    def run(
        self, traced: Compiled, graph: Graph, arguments: list[Any], run: Callable[[], Any]
    ) -> Any:
        """Keep the graph and lazy copies of its inputs for `step`, and run nothing yet."""
        with hooks._disable_current_modes():  # under one, a lazy tensor would lack its wrapper
            self._arguments = [
                lazy_copy(Found(label, on_host(value)), set()) if torch.is_tensor(value) else value
                for label, value in zip(graph.inputs, arguments, strict=True)
            ]
        self.inputs = dict(zip(graph.inputs, self._arguments, strict=True))
        self._sites = {
            node: Site(origin, group[tag in graph.backward_tags :], tag in graph.backward_tags)
            for tag, (node, origin, group) in enumerate(
                zip(traced.frames, graph.origins, graph.groups, strict=True)
            )
        }
        return traced.module.graph.output_node().args[0]

    def finish(self, outputs: dict[str, Any]) -> None:
        """Nothing ran, so there are no values."""

    def where(self) -> Site:
        return self._site

    def step(self) -> Any:
        owner, lazy = self, torch.device("lazy")

        class OnLazy(torch.fx.Interpreter):
            def fetch_args_kwargs_from_env(self, node: Any) -> Any:
                owner._site = owner._sites.get(node, owner._site)
                found = super().fetch_args_kwargs_from_env(node)
                return hooks.tree_map_only(torch.device, lambda _: lazy, found)

            def get_attr(self, *args: Any) -> Any:
                return hooks.tree_map_only(
                    torch.Tensor, lambda t: t.to(lazy), super().get_attr(*args)
                )

        interpreter = OnLazy(self._module)
        interpreter.extra_traceback = False
        return interpreter.run(*self._arguments)
