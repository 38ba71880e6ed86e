"""This module edits a wrapper that was written for a GPU, so that it runs on CPU tensors."""

import ast
import contextlib
import functools
import re
import types
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kernelext.emulators.fault import Fault
from kernelext.emulators.metal import arguments, build
from kernelext.emulators.metal import library as metal
from kernelext.features.check.torch.helper import library
from kernelext.model import Kernel
from kernelext.support import progress

_GPU = re.compile(r"(cuda|mps)(:\d+)?")
_LAYOUT_CHECKS = ("assert_size_stride", "assert_tensor_metadata")


def names(kernels: dict[int, Kernel]) -> dict[str, Any]:
    """Return the globals that the edited wrapper needs, given its kernels by their call's line."""
    texts: dict[str, str] = {}
    for kernel in kernels.values():
        if texts.setdefault(kernel.name, kernel.text) != kernel.text:
            message = f"Inductor names two different kernels {kernel.name}, so its code can't run."
            raise Fault("invalid", message)
    _build([kernel.text for kernel in kernels.values() if kernel.language == "metal"])
    launcher = functools.cache(_launcher)
    return {
        "_kernels": {
            line: lambda *args, _k=k, **kwargs: launcher(_k.language, _k.text)(*args, **kwargs)
            for line, k in kernels.items()
        },
        "_on_cpu": library.on_cpu,
        "_restrided": library.restrided,
        "_no_device": _NoDevice(),
        "get_raw_stream": lambda index: None,
        "assert_alignment": lambda *args: None,
    }


class _NoDevice(types.SimpleNamespace):
    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args: contextlib.nullcontext()


def edit(module: ast.Module, launches: Iterable[int]) -> ast.Module:
    module.body = [statement for statement in module.body if not _defines_kernels(statement)]
    edited: ast.Module = _Edit(set(launches)).visit(module)
    return edited


def _defines_kernels(statement: ast.stmt) -> bool:
    """Say whether a statement defines a GPU's kernel. The CPU's are compiled as they are."""
    if isinstance(statement, ast.FunctionDef):
        return bool(statement.decorator_list)
    call = getattr(statement, "value", None)
    called = ast.unparse(call.func) if isinstance(call, ast.Call) else ""
    return called.endswith((".triton", ".metal", "compile_mps_shader", "set_driver_to_gpu"))


class _Edit(ast.NodeTransformer):
    def __init__(self, launches: set[int]) -> None:
        self._launches = launches

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        on_gpu = isinstance(node.value, str) and _GPU.fullmatch(node.value)
        return ast.Constant("cpu") if on_gpu else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        path = ast.unparse(node)
        if path in ("torch.cuda", "torch.mps"):
            return _parse("_no_device")
        if re.fullmatch(r"torch\.ops\.aten\.\w+\.\w+", path):
            return _parse(f"_on_cpu({path})")
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(call := node.value, ast.Call):
            return node
        if node.lineno in self._launches:
            call.func = _parse(f"_kernels[{node.lineno}]")
        elif ast.unparse(call.func) in _LAYOUT_CHECKS and isinstance(call.args[0], ast.Name):
            call.func = _parse("_restrided")
            assignment = ast.Assign([ast.Name(call.args[0].id, ast.Store())], call)
            return ast.copy_location(assignment, node)
        return node


def _parse(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _launcher(language: str, text: str) -> Callable[..., None]:
    if language == "triton":
        from kernelext.emulators.triton.interpreter import Interpreted

        return Interpreted(text).run

    def launch(*args: Any, **options: Any) -> None:
        loaded = metal.load(text)
        call = arguments.prepare(args, **options)
        for memory, written in loaded.launch(next(iter(loaded.signatures)), call).items():
            call.memories[memory][:] = written

    return launch


def _build(texts: list[str]) -> None:
    """Build Metal kernels on all cores. A failure is reported when that kernel is launched."""
    if texts := list(dict.fromkeys(texts)):
        tools = build.toolchain()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            builds = [pool.submit(tools.kernels, text) for text in texts]
            for number, each in enumerate(builds, 1):
                progress.step(f"Building Metal kernel {number} of {len(texts)} for the emulator")
                each.exception()
