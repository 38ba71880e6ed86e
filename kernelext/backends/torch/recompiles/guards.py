"""This module finds the guard that made Dynamo compile again, and says it in the user's terms."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from kernelext.backends.compile_log import brief
from kernelext.model.recompiles import Change
from kernelext.support.wording import array_type

# A place in the frame, such as L['self']._modules['fc'].training
_SOURCE = r"[LG]\['\w+'\](?:\.\w+|\[[^\]]*\])*"
# In the order that they are made.
_TENSOR_CHECKS = ("dispatch key set", "dtype", "requires_grad", "rank", "size", "stride")
# Guards that relate two tensors remember the first, so running one alone would change its answer.
_STATELESS = {"TENSOR_MATCH", "TYPE_MATCH", "ID_MATCH", "EQUALS_MATCH", "LENGTH_CHECK"}
_STATELESS |= {"DICT_LENGTH", "NONE_MATCH", "TRUE_MATCH", "FALSE_MATCH"}
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
_DTYPES |= {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}


def nearest_failure(entries: list[Any], local: Any) -> tuple[Change, str]:
    """Return what changed since the cached entry that differs least, and Dynamo's words for it."""
    failures: list[tuple[tuple[float, int], Change, str]] = []
    for entry in entries:  # the most recently used first, which settles ties
        manager = entry.guard_manager
        if reason := getattr(manager, "invalidation_reason", None):
            failures.append(((math.inf, 0), Change("freed", ""), re.sub(r" at 0x\w+", "", reason)))
            continue
        if (outcome := manager.check_verbose(local)).result:
            return Change("backend", ""), ""
        scope = {**manager.global_scope, **manager.closure_vars, "L": local}
        guard = _culprit(outcome.verbose_code_parts, scope)
        condition = re.split(r"\s+# ", guard)[0].strip()
        others = sum(source not in condition for source in set(_mismatched(manager.root, scope)))
        # A tensor that failed a late check has passed the earlier ones.
        depth = sum(n for n, check in enumerate(_TENSOR_CHECKS) if f"{check} mismatch" in guard)
        failures.append(((others, -depth), _read(condition, scope), _spelled(guard)))
    return min(failures, key=lambda failure: failure[0])[1:]


def _mismatched(manager: Any, scope: dict[str, Any]) -> Iterator[str]:
    """Yield each argument or part of one that fails a guard. Dynamo itself stops at the first."""
    for child in manager.get_child_managers():
        if not re.fullmatch(_SOURCE, source := child.get_source()):
            continue
        guards = [guard for guard in child.get_leaf_guards() if type(guard).__name__ in _STATELESS]
        try:
            passes = all(guard(eval(source, scope)) for guard in guards)
        except (LookupError, AttributeError, TypeError):  # it isn't there any more
            passes = False
        yield from _mismatched(child, scope) if passes else [source]


def _culprit(parts: list[str], scope: dict[str, Any]) -> str:
    """Pick the condition that failed. Guards on symbolic sizes are checked and listed together."""
    if len(parts) == 1:
        return parts[0]
    return next((part for part in parts if not eval(part, scope)), parts[0])


def _read(guard: str, scope: dict[str, Any]) -> Change:
    if match := re.match(r"GLOBAL_STATE changed: (.*)", guard):
        if "grad_mode" in match[1]:
            now = torch.is_grad_enabled()
            return Change("grad mode", "", *(("off", "on") if now else ("on", "off")))
        return Change("setting", ", ".join(match[1].split()))
    if match := re.match(rf"tensor '({_SOURCE})' (.*?) mismatch(?: at index (\d+))?\. (.*)", guard):
        return _tensor(_spelled(match[1]), eval(match[1], scope), *match.groups()[1:])
    if guard.startswith("Duplicate tensor"):
        return Change("aliasing", "")
    if match := re.fullmatch(rf"len\(({_SOURCE})\) == (\d+)", guard):
        return Change("length", _spelled(match[1]), match[2], str(len(eval(match[1], scope))))
    match = re.fullmatch(rf"(?:___as_tensor\()?({_SOURCE})(?:\)\.item\(\))? (?:==|is) (.*)", guard)
    if match and not re.search(_SOURCE, match[2]):
        what = "type" if match[2] == "None" else "value"
        return Change(what, _spelled(match[1]), match[2], _value(eval(match[1], scope)))
    if match := re.match(rf"___check_(type|obj)_id\(({_SOURCE}), \d+\)(?:, type=(.*))?", guard):
        name, value = _spelled(match[2]), eval(match[2], scope)
        if match[1] == "type":
            was = re.search(r"(\w+)'>", match[3] or "")
            return Change("type", name, was[1] if was else "", type(value).__name__)
        if isinstance(value, bool):
            return Change("value", name, str(not value), str(value))
        return Change("object", name.removesuffix(".__code__"))
    if match := re.match(rf"[Ee]xpected type of '({_SOURCE})' to be", guard):  # a tensor's guard
        return Change("type", _spelled(match[1]), "Tensor", type(eval(match[1], scope)).__name__)
    if match := re.fullmatch(rf"not ___dict_contains\('(\w+)', ({_SOURCE})\.__dict__\)", guard):
        attribute = f"{match[2]}.{match[1]}"
        return Change("value", _spelled(attribute), "", _value(eval(attribute, scope)))
    if match := re.search(rf"{_SOURCE}\.size\(\)\[\d+\]", guard):
        return Change("shape", _spelled(match[0]), _spelled(guard), str(eval(match[0], scope)))
    return Change("guard", _spelled(re.sub(r"\b\d{9,}\b", "…", guard))[:200])


def _tensor(name: str, tensor: Any, check: str, index: str | None, rest: str) -> Change:
    match = re.match(r"expected (.*), actual (.*)", rest)
    was, now = (match[1], match[2].split(". ")[0]) if match else ("", "")
    if check == "size":
        return Change("shape", f"{name}.shape[{index}]", was, now)
    if check == "stride":
        return Change("stride", f"{name}.stride({index})", was, now)
    if check == "rank":
        return Change("shape", f"{name}.ndim", was, now)
    if check == "dtype":
        return Change("dtype", name, *(_DTYPES.get(each, each.lower()) for each in (was, now)))
    if check == "requires_grad":
        return Change(check, name, str(not tensor.requires_grad), str(tensor.requires_grad))
    if check == "dispatch key set":
        before, after = (set(re.findall(r"\w+(?=[,)])", each)) for each in (was, now))
        sides = (", ".join(sorted(keys)) or "none" for keys in (before - after, after - before))
        return Change("dispatch keys", name, *sides)
    return Change(check, name, was, now)


def _value(value: Any) -> str:
    is_tensor = isinstance(value, torch.Tensor)
    return array_type(value.dtype, tuple(value.shape)) if is_tensor else brief(value)


def _spelled(text: str) -> str:
    text = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", text).replace(".size()[", ".shape[")
    return re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
