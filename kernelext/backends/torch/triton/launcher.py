"""A Launcher runs hand-written Triton kernels without a GPU, in the helper's interpreter."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import stand_ins
from kernelext.backends.torch.on_target.values import Contents, Layout, NoValues, Step, View
from kernelext.backends.torch.triton.call import Call, KernelError, Place, settle, users_line
from kernelext.backends.torch.triton.portable import Text, is_jit, jit_of
from kernelext.support.errors import first_line
from kernelext.targets.table import TARGETS, Target
from kernelext.worker import helper

DEFAULT_LIMIT = 120.0  # seconds of interpreting
HELPER = "kernelext.emulators.triton.launch"

Choice = tuple[Text, str]  # a kernel, and an autotuning candidate of it if it has any


@dataclass
class Launcher:
    """With `checks`, a launch runs at once and a fault raises. Else it waits until it is needed."""

    target: Target
    checks: bool = False
    limit: float = DEFAULT_LIMIT
    has_gpu: bool = False  # whether the tensors are on a real one, which then runs the kernels
    choice: Choice | None = None  # without one, the first candidate runs
    # Without `checks`, this is told of a kernel that doesn't compile, and the cell goes on.
    refused: Callable[[KernelError], None] | None = None
    offered: dict[Choice, None] = field(default_factory=dict)
    launched: list[Choice] = field(default_factory=list)
    seconds: float = 0.0
    changed: list[Any] = field(default_factory=list)  # the storages that were written, if checking
    warnings: dict[Place, str] = field(default_factory=dict)

    def launch(self, kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Carry out `kernel[grid](*args, **kwargs)`, passing over candidates as a tuner would."""
        __tracebackhide__ = True
        if self.has_gpu and not self.checks:
            return kernel.run(*args, grid=grid, warmup=False, **kwargs)
        jit, skipped = jit_of(kernel), list[KernelError]()
        for candidate, given in self.settings(kernel, args, kwargs):
            try:
                compiled = self.attempt(jit, grid, args, given, candidate)
            except KernelError as error:
                if error.kind != "skipped":
                    raise error.with_traceback(None) from None
                skipped.append(dataclasses.replace(error, kind="invalid"))
            else:
                self.launched.append((Text.of(jit), candidate))
                return compiled
        raise skipped[0]

    def attempt(self, jit: Any, grid: Any, args: Any, given: dict[str, Any], candidate: str) -> Any:
        """Launch with one candidate's keywords."""
        try:
            call, tensors = settle(jit, grid, args, given)
            self.changed += [tensors[at].untyped_storage() for at in call.written if self.checks]
            if self.has_gpu:
                return _on_the_gpu(jit, grid, args, given)
            self._prepare(call)
            return self._start(call, tensors)
        except KernelError as error:
            error.candidate, error.launch = candidate, users_line()
            print(error.printed, end="")
            raise

    def settings(
        self, kernel: Any, args: Any, kwargs: dict[str, Any], every: bool = False
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield each candidate's name and keywords, in the order in which to try them.

        The interpreter has no warps or stages. Without `every`, it gets one of the candidates that
        differ only in those.
        """
        if is_jit(kernel):
            yield "", kwargs
            return
        named = dict(zip(kernel.arg_names, args, strict=False))
        if not hasattr(kernel, "configs"):  # it is `@triton.heuristics`
            kwargs = dict(kwargs)
            for name, heuristic in kernel.values.items():
                kwargs[name] = heuristic(named | kwargs)
            yield from self.settings(kernel.fn, args, kwargs, every)
            return
        kernel.nargs, configs = named, dict[str, Any]()
        try:
            for config in kernel.prune_configs(kwargs) if kernel.configs[1:] else kernel.configs:
                values, is_whole = config.all_kwargs().items(), every or self.has_gpu
                shown = (f"{k}={v}" for k, v in values if is_whole or k in kernel.arg_names)
                configs.setdefault(", ".join(shown), config)
        finally:
            kernel.nargs = None
        text = Text.of(jit_of(kernel))
        self.offered |= dict.fromkeys((text, candidate) for candidate in configs)
        for candidate in sorted(configs, key=lambda each: self.choice != (text, each)):
            config = kernel.best_config = configs[candidate]
            if twice := sorted(kwargs.keys() & config.all_kwargs().keys()):
                message = f"`{twice[0]}` is set by `@triton.autotune`, so leave it out here."
                raise KernelError("invalid", message, launch=users_line())
            given = kwargs | config.all_kwargs()
            if config.pre_hook:
                config.pre_hook(named | given)
            for _, inner in self.settings(kernel.fn, args, given, every):
                yield candidate, inner

    @property
    def _compiled_for(self) -> Target:
        return self.target if self.target.device_type == "cuda" else TARGETS["h100"]

    def _prepare(self, call: Call) -> None:
        try:
            self.warnings |= helper.call(f"{HELPER}:prepare", call, self._compiled_for)
        except KernelError as error:
            if self.checks or not (self.refused and error.place and error.kind == "invalid"):
                raise
            self.refused(error)

    def _start(self, call: Call, tensors: list[Any]) -> None:
        held = [stand_ins.contents(tensor) for tensor in tensors]
        if self.checks or any(held[at] is None and not tensors[at].is_meta for at in call.written):
            self._now(call, tensors)
            return
        olds = [old or _copy_of(tensor) for old, tensor in zip(held, tensors, strict=True)]
        views = [View(old, Layout.of(tensor)) for old, tensor in zip(olds, tensors, strict=True)]
        step = _Launch(functools.partial(self._later, call), views, None)
        for at in call.written:
            step.written[olds[at]] = Contents(step=step if all(old.exist for old in olds) else None)
            stand_ins.write(tensors[at], step.written[olds[at]])

    def _now(self, call: Call, tensors: list[Any]) -> None:
        if any(tensor.is_meta for tensor in tensors):
            raise KernelError("unsupported", "A launch needs values, and a meta tensor has none.")
        storages = [stand_ins.on_host(tensor).untyped_storage() for tensor in tensors]
        for at, storage in self._run(call, storages).items():
            if stand_ins.contents(tensors[at]):
                stand_ins.write(tensors[at], Contents(storage))
            else:
                with hooks._disable_current_modes():
                    storages[at].copy_(storage)

    def _later(self, call: Call, storages: list[Any]) -> dict[int, Any]:
        try:
            return self._run(call, storages)
        except KernelError as error:
            why = f"takes over {self.limit:g} s to interpret" if error.kind == "slow" else "failed"
            said = "" if error.kind == "slow" else f". {error.summary.removesuffix('.')}"
            raise NoValues(f"this needs a value from `{call.name}`, which {why}{said}") from None

    def _run(self, call: Call, storages: list[Any]) -> dict[int, Any]:
        """Run a launch on copies, and return the new storages of those that it wrote to."""
        if self.seconds > self.limit:
            message = f"This cell's launches have taken over {self.limit:g} s to interpret."
            raise KernelError("slow", f"{message} Use smaller inputs, or raise `--limit`.")
        with hooks._disable_current_modes(), hooks.DisableTorchFunction():
            given = [_bytes(storage.cpu()) for storage in storages]
            request = (call, self._compiled_for, given, self.checks, self.limit)
            start = time.perf_counter()
            outcome = helper.call(f"{HELPER}:run", *request)
            self.seconds += time.perf_counter() - start
            print(outcome.printed, end="")
            self.warnings |= outcome.warnings
            made = {at: torch.from_numpy(data) for at, data in outcome.storages.items()}
            return {at: tensor.clone().untyped_storage() for at, tensor in made.items()}


class _Launch(Step):
    """This Step has a View of each storage, and its `op` takes and returns storages."""

    def call(self) -> None:
        olds = [view.contents for view in self.leaves]
        results = self.op([old.computed() for old in olds])
        for at, old in enumerate(olds):
            if new := self.written.get(old):
                new.storage, new.step = results.get(at, old.storage), None


def _on_the_gpu(jit: Any, grid: Any, args: Any, given: dict[str, Any]) -> Any:
    import triton
    from triton.compiler.errors import CompileTimeAssertionFailure

    try:
        return jit.run(*args, grid=grid, warmup=False, **given)
    except (triton.OutOfResources, CompileTimeAssertionFailure) as error:
        raise KernelError("skipped", first_line(error)) from error


def _copy_of(tensor: Any) -> Contents:
    with hooks._disable_current_modes():
        return Contents(None if tensor.is_meta else tensor.untyped_storage().clone())


def _bytes(storage: Any) -> np.ndarray:
    # After `tensor.numpy()` the storage could never be resized, but DLPack leaves it as it is.
    return np.from_dlpack(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
