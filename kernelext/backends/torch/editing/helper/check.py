"""This module writes the cell that launches a kernel on made-up inputs and checks its results."""

import textwrap
from typing import Any

import torch

from kernelext.backends.torch.editing.helper import inputs
from kernelext.backends.torch.editing.helper.call import Buffer, Call
from kernelext.backends.torch.editing.helper.holders import Forms
from kernelext.backends.torch.editing.helper.metal import Metal
from kernelext.backends.torch.editing.helper.reference import NoReference, Reference, tolerance_of
from kernelext.support.errors import Unavailable
from kernelext.support.wording import in_memory
from kernelext.targets.table import Target

# With no GPU the buffers are copied to the helper process, and the reference needs several more.
MOST_EMULATED_BYTES = 128 * 2**20
_TRACED = """\
if torch.compiler.is_compiling():  # %%kernels should see the launch and nothing else.
    return launch({name})"""
_TOO_LARGE = """\
if device == "cpu":
    raise RuntimeError(
        "These buffers take {size}, which is much for a check with no GPU. Take the kernel "
        "from a trace with smaller sizes, or delete this `raise` and wait."
    )"""
_DRAW = """\
def random_{kind}(seed, shape):
    out = torch.empty(shape, device=device)
    {launch}
    return out"""
_COMPARE = """\
def compare(name, got, expected, tolerance):
    got, expected = got.cpu().double(), expected.cpu().double()
    assert not expected.isnan().all(), f"These inputs make all of {name} NaN. Choose others."
    # A result near zero is allowed the error of a typical one, which a mask's -1e9 is not.
    typical = expected[(expected != 0) & (expected.abs() < 1e3)].abs().median().nan_to_num()
    torch.testing.assert_close(
        got, expected, rtol=tolerance, atol=tolerance * typical.item(), equal_nan=True,
        msg=lambda details: f"{name} is wrong. {details}",
    )"""


def cells(call: Call, forms: Forms, target: Target) -> tuple[str, str]:
    dialect = _dialect(call, target)
    name, drawn = dialect.name, inputs.expressions(call, forms)
    extra: list[str]
    try:
        reference = Reference(call, forms)
    except NoReference as reason:
        _require_plain_inputs(call)
        extra, verdict = [dialect.unedited()], "matches its unedited copy"
        blocks = _against_copy(call, drawn, dialect, str(reason))
    else:
        extra = [dialect.random(kind) for kind in sorted(reference.random)]
        verdict = "matches the operations that it stands for"
        blocks = _against_operations(call, drawn, dialect, reference)
    nbytes = sum(buffer.layout.extent * buffer.dtype.itemsize for buffer in call.buffers)
    written = ", ".join(buffer.name for buffer in call.buffers if buffer.is_written)
    launch = [*dialect.launch(), *[f"return {written}"] * bool(written)]
    has_prims = any("torch.ops.prims." in line for block in blocks for line in block)
    modules = [*dialect.imports, *["torch._inductor.inductor_prims"] * has_prims]
    body = [
        [f"import {module}" for module in sorted(modules)],
        [f"device = {dialect.device}"],
        [_allocated(buffer, drawn[buffer]) for buffer in call.buffers],
        _block(f"def launch({dialect.parameters}):", launch),
        *[[_TRACED.format(name=name)]] * (call.kernel.language == "triton"),
        *[[_TOO_LARGE.format(size=in_memory(nbytes))]] * (nbytes > MOST_EMULATED_BYTES),
        [_COMPARE],
        *blocks,
        [f'print(f"The kernel {verdict}, on {{device}}.")'],
    ]
    text = textwrap.indent("\n\n".join("\n".join(block) for block in body if block), "    ")
    summary = "Edit the kernel above and run its cell. This one then checks it on made-up inputs."
    heading = "\n".join(_comment(each) for each in (summary, dialect.hint))
    first = "\n\n\n".join([dialect.source(), *extra])
    return (
        f"{dialect.magic}\n{first}",
        f"{heading}\ndef check_{name}():\n{text}\n\n\ncheck_{name}()",
    )


def _dialect(call: Call, target: Target) -> Any:
    if call.kernel.language == "metal":
        return Metal(call)
    from kernelext.backends.torch.editing.helper.triton import Triton

    return Triton(call, target)


def _comment(text: str) -> str:
    return textwrap.fill(
        text, 96, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False
    )


def _block(head: str, lines: list[str]) -> list[str]:
    return [head, textwrap.indent("\n".join(lines), "    ")]


def _allocated(buffer: Buffer, drawn: str) -> str:
    if buffer.is_number:
        return f"{buffer.name} = {drawn}"
    size, stride, _ = buffer.layout
    is_contiguous = torch.empty_strided(size, stride, device="meta").is_contiguous()
    call = f"empty({size}" if is_contiguous else f"empty_strided({size}, {stride}"
    return f"{buffer.name} = torch.{call}, dtype={buffer.dtype}, device=device)"


def _filled(buffers: list[Buffer], drawn: dict[Buffer, str]) -> list[str]:
    lines = [
        f"{buffer.name}.zero_()" if buffer.is_zeroed else f"{buffer.name}.copy_({drawn[buffer]})"
        for buffer in buffers
        if not buffer.is_number
    ]
    seeded = ["generator = torch.Generator().manual_seed(0)", *lines]
    return _block("def fill():", seeded) if lines else []


def _checked(dialect: Any, before: list[str], comparisons: list[tuple[str, str]]) -> list[str]:
    """Return the lines that launch the kernel. A comparison is a label and the other arguments."""
    name = dialect.name
    if isinstance(dialect, Metal):
        return [*before, f"launch({name})", *(f'compare("{a}", {b})' for a, b in comparisons)]
    lines = [*before, f"launch({name}.fn, **config.all_kwargs())"]
    lines += [f'compare(f"{a}, with {{config.kwargs}},", {b})' for a, b in comparisons]
    note = "# A GPU may pick any candidate, so each must be right."
    return [note, *_block(f"for config in {name}.configs:", lines)]


def _against_operations(
    call: Call, drawn: dict[Buffer, str], dialect: Any, reference: Reference
) -> list[list[str]]:
    draws = [
        [_DRAW.format(kind=kind, launch=dialect.draw.format(name=dialect.name, kind=kind))]
        for kind in sorted(reference.random)
    ]
    filled = [b for b in call.buffers if b in reference.read or b.is_zeroed]
    fill = _filled(filled, drawn)
    operations = [*["fill()", ""] * bool(fill), "# The kernel stands for these operations."]
    operations += ["aten = torch.ops.aten"] * any("aten." in line for line in reference.lines)
    operations += reference.lines
    is_in_place = any(buffer.is_written for buffer in reference.read)
    prefills, comparisons = [], []
    for number, each in enumerate(reference.comparisons):
        expected = each.expected
        if is_in_place and each.may_be_view:  # of a buffer that the launch overwrites
            expected = f"expected_{number}"
            operations.append(f"{expected} = {each.expected}.clone()")
        for buffer, view in zip(each.buffers, each.views, strict=True):
            if buffer not in reference.read:
                wrong = 'fill_(float("nan"))' if each.tolerance else f"copy_(~{expected})"
                prefills.append(f"{view}.{wrong}")
        label = " and ".join(buffer.name for buffer in each.buffers)
        comparisons.append((label, f"{each.got}, {expected}, {each.tolerance:g}"))
    note = ["# An element that the kernel doesn't write stays wrong."] * bool(prefills)
    refill = ["fill()"] * any(buffer.is_written for buffer in filled)
    before = [*refill, *note, *dict.fromkeys(prefills)]
    return [*draws, fill, operations, _checked(dialect, before, comparisons)]


def _against_copy(
    call: Call, drawn: dict[Buffer, str], dialect: Any, reason: str
) -> list[list[str]]:
    results = [b for b in call.buffers if b.is_written and not b.is_zeroed]
    if not results:
        raise Unavailable("It writes no result that could be checked.")
    why = _comment(
        f"This kernel can't be compared with ATen operations, because {reason}. It is compared "
        "with an unedited copy, which shows that an edit keeps its results but not that they "
        "were right."
    )
    saved = [f"expected_{b.name} = {b.name}.clone()" for b in results]
    comparisons = [
        (b.name, f"{b.name}, expected_{b.name}, {tolerance_of(call, b.dtype):g}") for b in results
    ]
    return [
        _filled(call.buffers, drawn),
        [why, "fill()", f"launch({dialect.name}_unedited)", *saved],
        _checked(dialect, ["fill()"], comparisons),
    ]


def _require_plain_inputs(call: Call) -> None:
    """A template such as FlexAttention's reads tables of blocks, and trusts what they hold."""
    has_tables = any(not b.dtype.is_floating_point for b in call.buffers if not b.is_written)
    if has_tables and any(leaf.is_template() for leaf in call.leaves):
        raise Unavailable("It is a template that reads indices, and no valid ones can be made up.")
