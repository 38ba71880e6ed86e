"""This module finds the first launch whose results differ from its graph's, run eagerly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelext.analysis.compare import Tolerance, compare
from kernelext.backends.torch import hooks
from kernelext.backends.torch.helper.generate import Lowered
from kernelext.backends.torch.inductor import tags
from kernelext.backends.torch.inductor.launches import Step
from kernelext.features.check.torch.helper import library
from kernelext.features.check.torch.reference import Eager, OnTheCpu
from kernelext.features.check.torch.tensors import pack, to_array
from kernelext.model import Kernel


class Suspect(NamedTuple):
    """A Suspect is a launch whose result is wrong, or has nothing in the graph to compare with."""

    kernel: Kernel
    diverged: tags.Tags | None  # of the operation whose value is wrong


class Witness:
    def __init__(self, lowered: Lowered, arguments: list[Any], tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        inputs, state = pack(arguments), torch.get_rng_state()
        wanted = {node for step in lowered.steps.values() for _, node in step.buffers}

        def run(convert: Callable[[Any], Any] | None) -> dict[Any, Any]:
            values = hooks.tree_map_only(torch.Tensor, convert or (lambda x: x), inputs.unpack())
            keeper = _Keeper(lowered.module, wanted)
            with (
                torch.random.fork_rng([]),
                torch.no_grad(),
                hooks._DisableAutocast(),
                OnTheCpu(),
            ):
                torch.set_rng_state(state)
                keeper.run(*values)
            return keeper.kept

        self._eager = Eager(run, unchanged=lambda key: None)

    def judge(self, step: Step, variables: dict[str, Any]) -> Suspect | None:
        """Compare a launch's buffers with eager's values, and return None if they are right."""
        complete = bool(step.buffers)
        for name, node in step.buffers:
            if name not in variables:  # it never left the kernel's registers
                continue
            for at, got in enumerate(hooks.tree_leaves(variables[name])):
                expected = self._eager.values.get((node, at))
                if not torch.is_tensor(got) or expected is None or got.shape != expected.shape:
                    complete = False
                elif compare(name, to_array(got), (node, at), self._eager, self._tolerance).message:
                    return Suspect(step.kernel, tags.of(node))
        return None if complete or step.kernel.language == "library" else Suspect(step.kernel, None)


class _Keeper(torch.fx.Interpreter):
    def __init__(self, module: Any, wanted: set[Any]) -> None:
        super().__init__(module)
        self.kept: dict[Any, Any] = {}
        self._wanted = wanted

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return library.on_cpu(target)(*args, **kwargs)

    def run_node(self, node: Any) -> Any:
        result = super().run_node(node)
        for at, value in enumerate(hooks.tree_leaves(result)) if node in self._wanted else ():
            if torch.is_tensor(value):
                self.kept[node, at] = value.clone()  # a later operation may work in place
        return result
