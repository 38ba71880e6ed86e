"""This module decides which operator a name means, importing only the framework that has it."""

import inspect
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

from kernelext.cell.framework import is_installed, missing
from kernelext.features.op import catalogue, installed
from kernelext.model import Finding
from kernelext.model.op import Op
from kernelext.model.op_search import PRIMITIVE_OF
from kernelext.support.errors import Unavailable, UsageError

NAME = re.compile(r"[A-Za-z_][\w-]*(?:(?:\.|::)[A-Za-z_][\w-]*)*")
_JAX_MODULES = {"jax", "lax", "jnp"}
_FRAMEWORK_OF = {"aten": "torch", "torch": "torch", "lax": "jax", "jax": "jax"}


def page(name: str, namespace: Mapping[str, Any], run_users_code: bool = True) -> Op:
    """Return a name's page. A widget's thread must turn off `run_users_code`.

    The sample call of a primitive that the user defined would run their code.
    """
    if not NAME.fullmatch(name):
        raise UsageError(f"Expected an operator's name, such as dot_general, not {name!r}.")
    parts = re.split(r"\.|::", name)
    value = None if "::" in name else _variable(parts, namespace)
    if found := of_object(value, namespace, run_users_code):
        return found
    root = namespace.get(parts[0])
    package = root.__name__.partition(".")[0] if isinstance(root, types.ModuleType) else None
    if len(parts) == 1:
        found = _bare(name, namespace, run_users_code)
    elif parts[0] in _JAX_MODULES or package == "jax":
        # jax.numpy's `max` is another operation than the primitive of that name.
        if parts[0] == "jnp" or "numpy" in (getattr(value, "__module__", None) or ""):
            raise _needs_arguments(name)
        found = _primitive(parts[-1], namespace, run_users_code)
    elif parts[:2] == ["torch", "ops"]:
        found = _operator(".".join(parts[2:]))
    elif parts[0] == "torch" or (package == "torch" and parts[0] != "aten"):
        module = "".join(f"{part}_" for part in parts[1:-1] if part in ("linalg", "fft", "special"))
        found = _operator(f"aten.{module}{parts[-1]}")
    elif sys.modules.get("torch") or parts[0] in ("aten", "prims", "prim", "lazy_tensors"):
        found = _operator(".".join(parts))
    if found:
        return found
    if callable(value):
        raise _needs_arguments(name)
    raise catalogue.unknown(name, namespace, _FRAMEWORK_OF.get(parts[0]))


def _needs_arguments(name: str) -> UsageError:
    return UsageError(f"{name} is a function, not an operator. Give it arguments: %op {name}(x)")


def of_object(value: Any, namespace: Mapping[str, Any], run_users_code: bool = True) -> Op | None:
    """Return the page of a primitive or an operator itself, or None for any other value."""
    packages = {str(base.__module__).partition(".")[0] for base in type(value).__mro__}
    if "jax" in packages:
        from kernelext.features.op.jax import registry as jax_registry

        if isinstance(value, jax_registry.Primitive):
            from kernelext.features.op.jax.page import of_primitive

            return of_primitive(value, namespace, run_users_code)
    if "torch" in packages:
        from kernelext.features.op.torch import registry as torch_registry
        from kernelext.features.op.torch.page import of_operator

        if overload := torch_registry.overload_of(value):
            return of_operator(overload)
    return None


def _bare(name: str, namespace: Mapping[str, Any], run_users_code: bool) -> Op | None:
    """Look up an undotted name, preferring an imported framework, and then JAX to PyTorch."""
    in_aten = name in installed.aten()
    has_jax, has_torch = sys.modules.get("jax"), sys.modules.get("torch")
    if in_aten and has_torch and not has_jax:
        return _operator(f"aten.{name}")
    may_be_jax = has_jax or name.replace("-", "_") in installed.primitives()
    if may_be_jax and (found := _primitive(name, namespace, run_users_code)):
        if in_aten and has_torch:
            message = f"This is JAX's {name}. For PyTorch's, run `%op aten.{name}`."
            found.findings += (Finding("ambiguous", None, message),)
        return found
    found = _operator(f"aten.{name}") if in_aten or has_torch else None
    if found and has_jax and name in PRIMITIVE_OF:
        message = f"This is PyTorch's {name}. For JAX's, run `%op lax.{PRIMITIVE_OF[name]}`."
        found.findings += (Finding("ambiguous", None, message),)
    return found


def _primitive(name: str, namespace: Mapping[str, Any], run_users_code: bool) -> Op | None:
    if not is_installed("jax"):
        raise Unavailable(missing("jax"))
    from kernelext.features.op.jax import registry

    return of_object(registry.find(name, namespace), namespace, run_users_code)


def _operator(name: str) -> Op | None:
    if not is_installed("torch"):
        raise Unavailable(missing("torch"))
    from kernelext.features.op.torch.page import named

    return named(name)


def _variable(parts: list[str], namespace: Mapping[str, Any]) -> Any:
    """Return the value of a dotted name, without running any property."""
    value = namespace.get(parts[0])
    for part in parts[1:]:
        value = inspect.getattr_static(value, part, None)
    return value
