"""This module keeps the inputs of each graph's calls, and their gradients, as the cell runs."""

import collections
import copy
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelext.backends.torch import gradients, hooks
from kernelext.backends.torch.graphs import Compiled
from kernelext.backends.torch.inductor import serialize
from kernelext.backends.torch.parts import Graph
from kernelext.backends.torch.triton.launcher import Launcher
from kernelext.cell.reach import Reach
from kernelext.features.check.torch import remote
from kernelext.features.check.torch.tensors import CPU, pack
from kernelext.features.check.torch.trial import Key, Trial
from kernelext.features.check.torch.whole import Effects, Results
from kernelext.model import Finding
from kernelext.support.errors import Unavailable

MOST_CALLS = 3  # of each graph


@dataclass
class Call:
    graph: Graph
    module: Any  # all of whose inputs are arguments
    trial: Trial
    drivers: remote.Drivers | None  # for a graph that the helper can't load
    outputs: list[str] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)  # the outputs that are the cell's own

    def label(self, key: Key) -> str:
        kind, at = key
        if kind == "output":
            return self.outputs[at]
        name = self.graph.inputs[at]
        return f"grad {name}" if kind == "grad" else f"{name} (in place)"


class Recorder:
    def __init__(self, grad: bool, launcher: Launcher) -> None:
        self._launcher = launcher
        self.calls: list[Call] = []
        self._skipped = 0
        self.obstacle: str | None = None  # why the cell can't be checked on any target
        self._grad = grad
        self._drivers: dict[int, remote.Drivers] = {}
        self._earlier: dict[int, list[Any]] = collections.defaultdict(list)
        self._results: list[Any] = []
        self._effects: Effects | None = None
        self.whole: Results | None = None  # what the cell gave, unless it was transformed

    def findings(self) -> list[Finding]:
        message = (
            f"A graph is checked on its first {MOST_CALLS} calls with the shapes that it was "
            f"traced for. {self._skipped:,} other calls weren't checked."
        )
        return [Finding("incomplete", None, message)] * bool(self._skipped and not self.obstacle)

    def start(self, reach: Reach) -> None:
        self._effects = Effects(reach, self._launcher)

    def compiled(self, traced: Compiled, examples: list[Any]) -> None:
        package = traced.unplaced.package
        if package.dynamo or package.failure:
            return
        if package.input_count > len(examples):
            self.obstacle = "This optimizer step holds something that only the notebook can trace."
        else:
            self._drivers[id(traced)] = remote.Drivers(traced.module, examples, package)

    def run(
        self, traced: Compiled, graph: Graph, arguments: list[Any], run: Callable[[], Any]
    ) -> Any:
        inputs = serialize.all_inputs(traced.module, arguments)
        # Kernels for dynamic shapes hold only under guards that we can't evaluate.
        shapes = [getattr(value, "shape", value) for value in inputs.values()]
        earlier = self._earlier[id(traced)]
        if self.obstacle or len(earlier) >= MOST_CALLS or shapes != (earlier or [shapes])[0]:
            self._skipped += 1
            return run()
        earlier.append(shapes)
        try:
            trial = Trial(pack(inputs.values()), torch.get_rng_state())
        except Unavailable as error:
            self.obstacle = str(error)
            return run()
        outputs = list(run())
        for at, output in enumerate(outputs):
            if getattr(output, "grad_fn", None) and output.layout == torch.strided:
                if all(output is not value for value in inputs.values()):
                    # An alias gets only the gradient from outside the graph.
                    with torch.enable_grad():
                        outputs[at] = hooks.unsafe_view(output, output.shape)
                outputs[at].register_hook(functools.partial(_keep, trial.tangents, at))
        names = [getattr(n, "name", "") for n in traced.module.graph.output_node().args[0]]
        module = _with_arguments(traced.module, list(inputs))
        self.calls.append(Call(graph, module, trial, self._drivers.get(id(traced)), names))
        self._results.append(outputs)
        return tuple(outputs)

    def finish(self, outputs: dict[str, Any]) -> None:
        found = gradients.tensors_in(outputs)
        for call, results in zip(self.calls, self._results, strict=True):
            for at, result in enumerate(results):
                if id(result) in found:
                    call.outputs[at] = found[id(result)].label
                    call.seen.add(at)
        self._results.clear()
        if self._effects:
            self.whole, self._effects = self._effects.read(outputs), None
        if self._grad and (ends := [f.value for f in found.values() if f.value.grad_fn]):
            with hooks._DisableAutocast():
                torch.autograd.backward(ends, [torch.ones_like(end) for end in ends])


def _keep(tangents: dict[int, Any], at: int, gradient: Any) -> None:
    if gradient is not None and at not in tangents:
        tangents[at] = gradient.detach().to_dense().to(CPU, copy=True)


def _with_arguments(module: Any, inputs: list[Any]) -> Any:
    """Copy a graph so that all its inputs are arguments, and it holds no tensor of the user's."""
    graph = torch.fx.Graph()
    env = {node: graph.placeholder(node.name) for node in inputs}
    for node, argument in env.items():
        argument.meta = dict(node.meta)
    graph.output(graph.graph_copy(module.graph, env))
    reads = (node.target for node in graph.nodes if node.op in ("get_attr", "call_module"))
    parts = {name: operator.attrgetter(name)(module) for name in reads}
    on_host = {k: v.cpu() if torch.is_tensor(v) else copy.copy(v) for k, v in parts.items()}
    return torch.fx.GraphModule(on_host, graph)
