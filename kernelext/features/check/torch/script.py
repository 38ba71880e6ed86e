"""This module writes a script that shows a mismatch with PyTorch alone, for a bug report."""

import io
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.package import sys_importer

from kernelext.analysis.compare import Tolerance
from kernelext.backends.torch import hooks
from kernelext.features.check import report
from kernelext.features.check.torch.record import Call
from kernelext.model import CheckRow
from kernelext.targets.table import Target

_MAIN = """
def run(function, device):
    data = torch.load(io.BytesIO(base64.b64decode(DATA)), map_location=device)
    vars(self).update(data["constants"])
    inputs, tangents = data["inputs"], data["tangents"]
{stand_ins}    leaves = [inputs[at].requires_grad_() for at in {differentiated}]
    for at in {written}:
        inputs[at] = inputs[at].clone()
    for at, axis in {dynamic}:
        torch._dynamo.maybe_mark_dynamic(inputs[at], axis)
    torch.manual_seed(0)
    with {modes}:
        outputs = function(self, *inputs)
    gradients = ()
    if tangents:
        ends, incoming = [outputs[at] for at in tangents], list(tangents.values())
        gradients = torch.autograd.grad(ends, leaves, incoming, materialize_grads=True)
    return {{"outputs": outputs, "inputs": inputs, "gradients": gradients}}


torch._inductor.config.fallback_random = True
device = sys.argv[1] if sys.argv[1:] else {device!r}
expected, got = run(forward, "cpu"), run(torch.compile(forward), device)
torch.testing.assert_close(
    got, expected, rtol={rtol!r}, atol={atol!r}, equal_nan=True, check_device=False
)
print("It matches on", device)
"""
_STAND_INS = """\
    # The real inputs were too large to include. These have their shapes and their range.
    torch.manual_seed(0)
    for holder, at, shape, stride, dtype, low, high in data["omitted"]:
        whole = torch.empty(1 + sum((n - 1) * step for n, step in zip(shape, stride)))
        whole = whole.uniform_(low, high).to(device, dtype)
        data[holder][at] = whole.as_strided(shape, stride)
"""


def write(call: Call, row: CheckRow, target: Target, given: Tolerance) -> str:
    settings, described = call.graph.package.settings, call.trial.inputs.described
    constants: dict[str, Any] = {}
    code = "\n".join(_functions(call.module, "forward", constants))
    data = {"inputs": call.trial.inputs.unpack(), "tangents": dict(call.trial.tangents)}
    omitted = list(_omit_the_largest(data))
    torch.save(data | {"constants": constants, "omitted": omitted}, file := io.BytesIO())
    dtypes = [str(x.dtype).removeprefix("torch.") for x in described if hasattr(x, "dtype")]
    dtypes += [str(dtype).removeprefix("torch.") for dtype in settings.autocast.values()]
    wanted = [at for at, x in enumerate(described) if getattr(x, "requires_grad", False)]
    modes = [f"torch.set_grad_enabled({settings.grad_enabled})"]
    modes += [f"torch.autocast(device, {dtype})" for dtype in settings.autocast.values()]
    main = _MAIN.format(
        stand_ins=_STAND_INS * bool(omitted),
        differentiated=wanted,
        written=[at for at in wanted if not described[at].is_leaf],
        dynamic=[
            (at, axis)
            for at, node in enumerate(call.module.graph.find_nodes(op="placeholder"))
            for axis, size in enumerate(getattr(node.meta.get("example_value"), "shape", ()))
            if isinstance(size, torch.SymInt)
        ],
        modes=", ".join(modes),
        device=target.device_type,
        **report.tolerances(row, dtypes, given),
    )
    needs = ["The operators or functions that the notebook defines must be added."]
    heading = report.heading(f"torch {torch.__version__}", target, row, *needs * bool(call.drivers))
    return (
        f"{heading}\nimport base64, io, sys, types\nimport torch._inductor.config\n\n"
        f'self = types.ModuleType("self")\n{code}\n\n{report.data(file.getvalue())}\n{main}'
    )


def _functions(module: Any, name: str, constants: dict[str, Any]) -> Iterator[str]:
    """Yield Dynamo's graph as Python source, after the bodies of its conds and loops."""
    code = module.graph.python_code("self")
    source = re.sub(r";  (?:\w+ = )+None$", "", code.src, flags=re.MULTILINE)
    source = re.sub(r"(?m)^torch\.fx\._symbolic_trace\.wrap\(.*\n", "", source)
    source = re.sub(r" : [\w.]+(?=[,)])", "", source)
    # Eager runs on the CPU, and the compiled function on the device.
    source = re.sub(r"device\(type='(cpu|cuda|mps)'(, index=\d+)?\)", "None", source)
    yield hooks._format_import_block(code.globals, sys_importer)
    for node in module.graph.find_nodes(op="get_attr"):
        part, own = operator.attrgetter(node.target)(module), f"{name}_{node.name}"
        source = re.sub(rf"self\.{re.escape(node.target)}\b", f"self.{own}", source)
        if isinstance(part, torch.fx.GraphModule):
            yield from _functions(part, own, constants)
            yield f"self.{own} = lambda *args: {own}(self, *args)"
        else:
            constants[own] = part
    yield f"\n\n{source.replace('def forward(', f'def {name}(', 1).strip()}\n"


def _omit_the_largest(data: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    entries = [("inputs", at, x) for at, x in enumerate(data["inputs"]) if torch.is_tensor(x)]
    entries += [("tangents", at, x) for at, x in data["tangents"].items()]
    room = report.MOST_EMBEDDED
    for holder, at, tensor in sorted(entries, key=lambda e: e[2].untyped_storage().nbytes()):
        room -= tensor.untyped_storage().nbytes()
        if room < 0 and tensor.numel():
            real = (tensor.real if tensor.is_complex() else tensor).float().nan_to_num(0, 0, 0)
            data[holder][at] = None
            low, high = real.min().item(), real.max().item()
            yield holder, at, tuple(tensor.shape), tensor.stride(), tensor.dtype, low, high
