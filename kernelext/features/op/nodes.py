"""This module finds the operator's page that a node of a trace opens."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernelext.cell.framework import is_installed, missing
from kernelext.features.op import names
from kernelext.model import Trace
from kernelext.model.op import Op
from kernelext.support.errors import Unavailable

# These are ATen's names for Python's operators and Tensor's casts in Dynamo's graph.
_SPELLINGS = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "invert": "bitwise_not",
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    **dict.fromkeys(("float", "double", "half", "bfloat16", "long", "int", "bool"), "_to_copy"),
}


def page(
    trace: Trace, op: str, stage: str, origins: Sequence[int], namespace: Mapping[str, Any]
) -> Op:
    """Return a node's page. This runs none of the user's code, so a widget's thread may call it."""
    if trace.framework == "jax":
        return names.page(f"jax::{_primitive(trace, op, stage, origins)}", namespace, False)
    if not is_installed("torch"):  # as where a saved trace is read
        raise Unavailable(missing("torch"))
    from kernelext.features.op.torch.page import named, of_lazy_kind

    if ", " in op:
        raise Unavailable(f"This fuses {op}. Open one of them from the aten stage.")
    found = of_lazy_kind(op) if "::" in op else next(filter(None, map(named, _spelled(op))), None)
    if found is None:
        raise Unavailable(f"{op} isn't an operator of PyTorch's dispatcher, so it has no page.")
    return found


def _primitive(trace: Trace, op: str, stage: str, origins: Sequence[int]) -> str:
    """Return a node's primitive. An HLO instruction has that of the equation that it came from."""
    if stage in ("jaxpr", "discharged"):
        return op
    graph = next(iter(trace.stages.values()))
    sources = {n.op for n in graph.nodes if any(origin.id in origins for origin in n.origins)}
    if len(sources) == 1:
        return sources.pop()
    if sources:
        several = f"XLA made this {op} from several operations: {', '.join(sorted(sources))}."
        raise Unavailable(f"{several} Open one of them from the jaxpr stage.")
    raise Unavailable(f"XLA doesn't say which equation this {op} came from, so it has no page.")


def _spelled(op: str) -> list[str]:
    if "." in op:
        return [op]
    plain = f"aten.{_SPELLINGS.get(op, op)}"
    stem = op[1:] + "_" * (op in ("iand", "ior"))
    in_place = [f"aten.{_SPELLINGS.get(stem, stem)}_"] * (op[0] == "i")
    return [plain, *in_place, f"prims.{op}"]
