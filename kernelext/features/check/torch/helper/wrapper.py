"""This module runs the wrapper that Inductor wrote, and watches each launch in it."""

import ast
import functools
import sys
import types
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelext.analysis.compare import Tolerance
from kernelext.backends.torch import hooks
from kernelext.backends.torch.helper.generate import Lowered
from kernelext.backends.torch.parts import Generated
from kernelext.features.check.torch.helper import emulated
from kernelext.features.check.torch.helper.steps import Suspect, Witness
from kernelext.model import Kernel
from kernelext.support import progress

_ALLOCATORS = ("empty_strided", "empty_strided_cpu", "empty_strided_cuda")


@dataclass
class Log:
    """A Log records one run. With a tolerance, each launch's results are compared with eager's."""

    tolerance: Tolerance | None = None
    kernels_run: int = 0
    library_calls: int = 0
    running: Kernel | None = None
    suspects: list[Suspect] = field(default_factory=list)


class Wrapper:
    """AOTAutograd calls a Wrapper in place of Inductor's compiled graph."""

    def __init__(self, generated: Generated, lowered: Lowered, logs: list[Log], real: bool) -> None:
        self._boxed_call = True  # on the instance, where `functools.wraps` finds it
        self._text, self._lowered, self._real = generated.stages["wrapper"].text, lowered, real
        self._logs = logs  # the last is this run's
        self._witness: Witness | None = None

    def __call__(self, arguments: list[Any]) -> Any:
        log = self._logs[-1]
        if log.tolerance and not any(suspect.diverged for suspect in log.suspects):
            self._witness = Witness(self._lowered, arguments, log.tolerance)
        try:
            with torch.no_grad(), hooks._DisableAutocast():
                return list(self._module.call(arguments))
        finally:
            self._witness = None

    def _launching(self, line: int) -> None:
        log, kernel = self._logs[-1], self._lowered.steps[line].kernel
        log.running = kernel
        log.library_calls += kernel.language == "library"
        log.kernels_run += kernel.language != "library"
        if kernel.language != "library" and not self._real:
            progress.step(f"Emulating launch {log.kernels_run}: {kernel.name}")

    def _launched(self, line: int, variables: dict[str, Any]) -> None:
        log, step = self._logs[-1], self._lowered.steps[line]
        log.running = None
        if self._witness and (suspect := self._witness.judge(step, variables)):
            log.suspects.append(suspect)
            self._witness = None if suspect.diverged else self._witness

    @functools.cached_property
    def _module(self) -> Any:
        given: dict[str, Any] = {"_launching": self._launching, "_launched": self._launched}
        given |= dict.fromkeys(_ALLOCATORS, _poisoned) | self._lowered.constants
        tree = ast.parse(self._text)
        if self._real:
            given["empty_strided_cuda"] = functools.partial(_poisoned, device="cuda")
            path = hooks.PyCodeCache.write(self._text)[1]  # Triton reads its kernels from the file
        else:
            kernels = {line: step.kernel for line, step in self._lowered.steps.items()}
            kernels = {n: k for n, k in kernels.items() if k.language in ("metal", "triton")}
            given |= emulated.names(kernels)
            tree, path = emulated.edit(tree, kernels), "<wrapper>"
        tree.body = [statement for statement in tree.body if not _bound(statement) & given.keys()]
        tree = ast.fix_missing_locations(_Watch(set(self._lowered.steps)).visit(tree))
        module = sys.modules["kernelext_wrapper"] = types.ModuleType("kernelext_wrapper")
        vars(module).update(given, __file__=path)
        exec(compile(tree, path, "exec"), vars(module))
        return module


class _Watch(ast.NodeTransformer):
    def __init__(self, lines: set[int]) -> None:
        self._lines = lines

    def visit(self, node: ast.AST) -> Any:
        if not (isinstance(node, ast.Expr | ast.Assign) and node.lineno in self._lines):
            return self.generic_visit(node)
        before, after = ast.parse(
            f"_launching({node.lineno}); _launched({node.lineno}, locals())"
        ).body
        return [before, node, after]


def _bound(statement: ast.stmt) -> set[str]:
    """Return the names that a statement binds, if it is a plain assignment or imports just one."""
    if isinstance(statement, ast.ImportFrom) and len(statement.names) == 1:
        return {statement.names[0].asname or statement.names[0].name}
    if isinstance(statement, ast.ImportFrom):
        statement.names = [alias for alias in statement.names if alias.name not in _ALLOCATORS]
    return {target.id for target in getattr(statement, "targets", ()) if hasattr(target, "id")}


def _poisoned(size: Any, stride: Any, dtype: Any = None, device: Any = "cpu") -> Any:
    """Allocate memory full of NaNs. Zeros would hide an element that no kernel writes."""
    tensor = torch.empty_strided(size, stride, dtype=dtype, device=device)
    # All ones are a NaN in any float format.
    byte = 0xFF if tensor.is_floating_point() or tensor.is_complex() else 1
    tensor.untyped_storage().fill_(byte)
    return tensor
