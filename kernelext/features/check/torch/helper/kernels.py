"""This module generates a graph's code for a target, and runs it on a call's inputs."""

import contextlib
import functools
import operator
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelext.analysis.compare import Tolerance
from kernelext.backends.torch.helper import generate
from kernelext.backends.torch.inductor import operators
from kernelext.backends.torch.inductor.package import Package
from kernelext.backends.torch.inductor.settings import for_showing
from kernelext.backends.torch.on_target.target import compiling_for
from kernelext.backends.torch.parts import Generated
from kernelext.emulators.fault import Fault
from kernelext.features.check.torch import remote
from kernelext.features.check.torch.helper.wrapper import Log, Wrapper
from kernelext.features.check.torch.reference import DrawnOnTheCpu, Watch, is_random
from kernelext.features.check.torch.tensors import CPU, to_array
from kernelext.features.check.torch.trial import Traits, Trial
from kernelext.targets.table import Target
from kernelext.worker import notebook


@dataclass
class Outcome:
    log: Log
    values: Any = None
    draws: list[bytes] | None = None  # a digest of each array of random numbers
    fault: Fault | None = None
    traits: dict[int, Traits] = field(default_factory=dict)


@dataclass(frozen=True)
class _Built:
    results: list[Generated]
    function: Callable[..., Any]
    logs: list[Log]


def prepare(package: Package, target: Target, backward: bool) -> list[Generated]:
    if not package.dynamo:
        return generate.generate(package, target, backward)
    return _kept(pickle.dumps((package, target, backward))).results


def run(
    package: Package, target: Target, backward: bool, trial: Trial, tolerance: Tolerance | None
) -> Outcome:
    """Run Dynamo's graph. Given a tolerance, also look for the first launch that goes wrong."""
    built = _kept(pickle.dumps((package, target, backward)))
    device = None if target.attached else CPU
    with _running(built, package, target, tolerance) as outcome:
        values = trial.run(built.function, device, traits=outcome.traits)
        outcome.values = {key: to_array(value) for key, value in values.items()}
    return outcome


def run_aten(package: Package, target: Target, sent: Any, tolerance: Tolerance | None) -> Outcome:
    """Run one ATen graph, whose autograd function and custom operators are in the notebook."""
    (graph,) = package.aten
    device = None if target.attached else CPU

    def call(state: Any, arguments: list[Any]) -> tuple[Any, Any]:
        torch.set_rng_state(state.cpu())
        return built.function(list(arguments)), torch.get_rng_state()

    with operators.defined(graph.operators, _in_the_notebook):
        built = _build(package, target, True)
        with _running(built, package, target, tolerance) as outcome:
            outcome.values = remote.called(call, sent, device)
    return outcome


def _in_the_notebook(name: str, /, *args: Any, **kwargs: Any) -> Any:
    far_end = functools.partial(
        notebook.call, "kernelext.features.check.torch.remote:operator", name
    )
    return remote.call(far_end, None, *args, **kwargs)


def _build(package: Package, target: Target, backward: bool) -> _Built:
    logs: list[Log] = []
    load = functools.partial(Wrapper, logs=logs, real=target.attached)
    build = generate.Build(package, target, backward, load)
    return _Built(build.results, build.run(), logs)


@functools.lru_cache(maxsize=32)
def _kept(request: bytes) -> _Built:
    return _build(*pickle.loads(request))


@contextlib.contextmanager
def _running(
    built: _Built, package: Package, target: Target, tolerance: Tolerance | None
) -> Iterator[Outcome]:
    outcome = Outcome(Log(tolerance))
    built.logs[:] = [outcome.log]
    with package.settings.applied(), for_showing(True), contextlib.ExitStack() as stack:
        stack.enter_context(compiling_for(target, target.attached))
        stack.enter_context(package.settings.modes())
        # TF32 is a loss of precision that the user asks for, and no fault of a kernel.
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        if target.attached and target.card and _is_random(built):
            stack.enter_context(DrawnOnTheCpu())
        watch = stack.enter_context(Watch()) if tolerance is None and _is_random(built) else None
        try:
            yield outcome
        except Fault as fault:
            outcome.fault = fault
        except NotImplementedError as error:
            if target.attached or outcome.log.running is None:
                raise
            message = f"{outcome.log.running.name} has no CPU form to stand in for it"
            outcome.fault = Fault("unsupported", f"{message}: {str(error).split('. ')[0][:200]}.")
    outcome.draws = watch.digests if watch else []


def _is_random(built: _Built) -> bool:
    return any(
        is_random(operator.attrgetter(node.op)(torch.ops))
        for result in built.results
        for node in result.stages["aten"].nodes
        if node.op.startswith("aten.")
    )
