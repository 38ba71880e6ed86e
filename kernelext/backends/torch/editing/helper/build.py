"""This module runs Inductor on a graph again, and writes the cells of each kernel."""

from typing import Any

from kernelext.backends.torch import hooks
from kernelext.backends.torch.editing import key
from kernelext.backends.torch.editing.helper import check
from kernelext.backends.torch.editing.helper.call import Call
from kernelext.backends.torch.editing.helper.holders import Holders
from kernelext.backends.torch.helper.generate import Build
from kernelext.backends.torch.inductor.launches import Launches
from kernelext.backends.torch.inductor.package import Package
from kernelext.backends.torch.parts import Generated
from kernelext.support.errors import Unavailable, first_line
from kernelext.targets.table import Target

Cells = dict[tuple[bool, str], tuple[str, str] | str]  # a string says why a kernel has none


def cells(package: Package, target: Target, backward: bool) -> Cells:
    holders = Holders()
    build = _Build(package, target, backward, holders)
    with holders.recording():
        build.run()
    for result in build.results:
        if result.failure:
            raise Unavailable(result.failure[0])
    return build.cells


class _Build(Build):
    def __init__(self, package: Package, target: Target, backward: bool, holders: Holders) -> None:
        super().__init__(package, target, backward)
        self._holders = holders
        self.cells: Cells = {}

    def located(self, found: Launches, result: Generated) -> None:
        wrapper = result.stages["wrapper"].text.split("\n")
        for line, step in found.steps.items():
            if step.fused and step.kernel.language != "cpp" and key(step.kernel) not in self.cells:
                with hooks.V.set_graph_handler(step.fused.graph):
                    self.cells[key(step.kernel)] = self._written(step, wrapper[:line])

    def _written(self, step: Any, wrapper: list[str]) -> tuple[str, str] | str:
        try:
            call = Call(step.kernel, step.fused, wrapper)
            return check.cells(call, self._holders.forms(step.fused.graph), self._target)
        except Unavailable as reason:
            return str(reason)
        except Exception as error:  # it is raised for this kernel, and the others keep their cells
            return f"Writing it out failed with {type(error).__name__}: {first_line(error)}"
