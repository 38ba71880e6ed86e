"""This module asks the helper process to generate a graph's kernels and to run them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from kernelext.analysis.compare import Tolerance
from kernelext.backends.torch.inductor.package import AtenGraph
from kernelext.backends.torch.parts import Generated
from kernelext.emulators.fault import Fault
from kernelext.features.check.torch import remote
from kernelext.features.check.torch.record import Call
from kernelext.features.check.torch.tensors import CPU, to_array
from kernelext.features.check.torch.trial import Traits
from kernelext.support.errors import Unavailable, first_line
from kernelext.targets.table import Target
from kernelext.worker import Worker, helper

if TYPE_CHECKING:
    from kernelext.features.check.torch.helper.kernels import Outcome

_HELPER = "kernelext.features.check.torch.helper.kernels"


@dataclasses.dataclass(frozen=True)
class Runner:
    worker: Worker
    target: Target

    def prepare(self, call: Call) -> list[Generated]:
        request = (call.graph.package, self.target, bool(call.trial.tangents))
        generated: list[Generated] = self.worker.call(f"{_HELPER}:prepare", *request)
        return generated

    def run(self, call: Call, tolerance: Tolerance | None = None) -> "Outcome":
        if call.drivers:
            return self._run_aten(call, call.drivers, tolerance)
        request = (call.graph.package, self.target, bool(call.trial.tangents))
        outcome: Outcome = self.worker.call(f"{_HELPER}:run", *request, call.trial, tolerance)
        return outcome

    def _run_aten(self, call: Call, drivers: remote.Drivers, tolerance: Tolerance | None) -> Any:
        package, parts = call.graph.package, []
        # Autograd is here, and refuses a gradient that isn't on its input's device.
        device = None if self.target.attached else CPU

        def execute(graph: AtenGraph, arguments: list[Any]) -> list[Any]:
            alone = dataclasses.replace(package, aten=[graph])

            def far_end(sent: Any) -> Any:
                parts.append(
                    self.worker.call(f"{_HELPER}:run_aten", alone, self.target, sent, tolerance)
                )
                if parts[-1].fault:
                    raise parts[-1].fault
                return parts[-1].values

            results, state = remote.call(far_end, device, torch.get_rng_state(), arguments)
            torch.set_rng_state(state)
            return list(results)

        values, traits, raised = {}, dict[int, Traits](), None
        try:
            with (
                contextlib.suppress(Fault),  # the last part has it
                torch.set_grad_enabled(package.settings.grad_enabled),
                drivers.using(execute) as driver,
            ):
                values = call.trial.run(driver, device, traits=traits)
        except (AssertionError, RuntimeError) as error:  # eager has run the same call
            if not parts:
                raise Unavailable(f"torch.compile can't run this. {first_line(error)}") from error
            raised = Fault("unsupported", f"Compiled, this raises {first_line(error)}")
        whole = parts[-1]
        whole.values = {key: to_array(value) for key, value in values.items()}
        whole.traits, whole.fault = traits, whole.fault or raised
        for part in parts[-2::-1]:
            whole.log.kernels_run += part.log.kernels_run
            whole.log.library_calls += part.log.library_calls
            whole.log.suspects[:0], whole.draws[:0] = part.log.suspects, part.draws
        return whole


@contextlib.contextmanager
def runner(target: Target) -> Iterator[Runner]:
    """Give an attached GPU a process of its own, whose end gives the device's memory back."""
    worker = Worker({}) if target.attached and target.card else helper
    try:
        yield Runner(worker, target)
    finally:
        if worker is not helper:
            worker.stop()
