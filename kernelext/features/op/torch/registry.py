"""This module reads what is registered for PyTorch's operators, without importing Inductor."""

import inspect
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.features.op import source
from kernelext.features.op.torch import derivatives
from kernelext.model.op import Handling, Rule

NO_LOWERING = Handling("fallback", "Inductor has no lowering, so the wrapper calls its own kernel.")
_DOCUMENTED = {
    "torch": "",
    "torch.nn.functional": "",
    "torch.linalg": "linalg_",
    "torch.fft": "fft_",
    "torch.special": "special_",
}


def overloads(name: str) -> dict[str, Any]:
    """Return the overloads of a name such as "aten.add", without TorchScript's own."""
    namespace, _, operator = name.partition(".")
    found = {}
    for schema in hooks._jit_get_schemas_for_operator(f"{namespace}::{operator}"):
        own = schema.overload_name
        if hooks._dispatch_has_kernel(f"{schema.name}.{own}".rstrip(".")):
            packet = getattr(getattr(torch.ops, namespace), operator)
            found[f"{name}.{own or 'default'}"] = getattr(packet, own or "default")
    return found


def main_overload(candidates: Collection[Any]) -> Any:
    """Pick the overload that a person most likely means."""

    def rank(op: Any) -> tuple[bool, ...]:
        plain = op._overloadname in ("default", "Tensor")
        named = "Dimname" in str(op._schema) or "name" in op._overloadname.lower()
        return op._schema.is_mutable, named, torch.Tag.core not in op.tags, not plain

    return min(candidates, key=rank, default=None)


def overload_of(value: Any) -> Any:
    """Return the overload that a value stands for, or None if the value isn't an operator."""
    kind = type(value)
    if issubclass(kind, hooks.CustomOpDef):
        return value._opoverload
    if issubclass(kind, hooks.OpOverloadPacket):
        return main_overload(overloads(str(value)).values())
    return value if issubclass(kind, hooks.OpOverload) else None


def schemas(beyond: Collection[str]) -> dict[str, str]:
    """Return a schema for each operator in the dispatcher, by a name such as "prims.add"."""
    found = {}
    for qualified in hooks._dispatch_get_all_op_names():
        operator, _, overload = qualified.partition(".")
        if (name := operator.replace("::", ".")) not in beyond and name not in found:
            known = hooks._jit_get_schemas_for_operator(operator)
            found[name] = str(known[0]).partition("::")[2] if known else overload
    return found


def schema(op: Any) -> str:
    return str(op._schema)


def is_built_in(op: Any) -> bool:
    """Say whether the operator comes with torch, so that the helper process has it too."""
    return op.namespace in ("aten", "prims")


def is_from_cpp(op: Any) -> bool:
    return bool(re.search(r"debug: registered at .*\.cpp:", hooks._dispatch_dump(op.name())))


def dispatch_keys(op: Any) -> tuple[str, ...]:
    keys = re.findall(r"^(\w+)(?:\[alias\])?: ", hooks._dispatch_dump(op.name()), re.MULTILINE)
    return tuple(sorted(key for key in set(keys) if key[0].isupper()))


def is_composite(op: Any) -> bool:
    return composite_rule(op) is not None or "CompositeImplicitAutograd" in dispatch_keys(op)


def documentation(op: Any) -> tuple[str, str]:
    return source.borrowed_doc((name, f) for name, f in _namesakes(op) if inspect.isroutine(f))


def _namesakes(op: Any) -> Iterator[tuple[str, Any]]:
    if definition := hooks._maybe_get_opdef(op):
        yield definition._init_fn.__name__, definition._init_fn
    operator = op._schema.name.partition("::")[2]
    stems = (operator, operator.strip("_").removeprefix("native_"))
    for stem in stems if op.namespace == "aten" else ():
        for module, prefix in _DOCUMENTED.items():
            if stem.startswith(prefix):
                name = stem.removeprefix(prefix)
                yield f"{module}.{name}", vars(sys.modules[module]).get(name)
        yield f"torch.Tensor.{stem}", inspect.getattr_static(torch.Tensor, stem, None)


def is_own(function: Any) -> bool:
    """Say whether a function is one operator's own, and not a wrapper that all of them share."""
    return not function.__code__.co_filename.endswith(("wrappers.py", "_export/utils.py"))


def composite_rule(op: Any) -> Any:
    return op.py_kernels.get(hooks.DispatchKey.CompositeImplicitAutograd)


def rules(op: Any) -> dict[str, Rule]:
    decomposition = hooks.decomposition_table.get(op) or composite_rule(op)
    definition = hooks._maybe_get_opdef(op)
    fake = hooks.find_registered(op.name()).fake_impl.kernel
    shapes = definition._abstract_fn if definition else fake and fake.func
    shapes = shapes or hooks.meta_table.get(op)
    found = [
        source.rule("decomposition", decomposition, f"{op} has no decomposition.", wanted=is_own),
        source.rule("shape function", shapes, f"{op} has no shape function.", wanted=is_own),
    ]
    if not found[0] and is_composite(op):
        note = f"{op} is composite: its C++ kernel calls other operators. See the `aten` stage."
        found[0] = Rule("decomposition", True, note=note)
    keys = [key for key in dispatch_keys(op) if key.startswith(("Meta", "Composite"))]
    if not found[1] and found[0]:
        found[1] = Rule("shape function", True, note="Its decomposition gives its shapes.")
    elif not found[1] and is_built_in(op) and keys:
        found[1] = Rule("shape function", True, note=f"It's in C++, as its {keys[0]} kernel.")
    if definition:
        missing = f"{op} has no derivative. Give it one with `register_autograd`."
        found.append(source.rule("implementation", definition._init_fn, ""))
        found.append(source.rule("backward", definition._backward_fn, missing))
    elif op.namespace == "aten":
        found.append(derivatives.backward(op, "CompositeImplicitAutograd" in keys))
    return {rule.name: rule for rule in found}


def notebook_lowering(op: Any) -> Any:
    """Return the lowering that the notebook has registered, if it has imported Inductor at all."""
    return hooks.lowerings.get(op) if sys.modules.get("torch._inductor.lowering") else None


def is_fallback(lowering: Any) -> bool:
    return bool(getattr(inspect.unwrap(lowering), "_is_fallback_handler", False))
