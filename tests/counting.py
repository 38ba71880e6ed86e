"""Seeded random programs, and a count of the bytes that Triton's interpreter really moves."""

import collections
import random
from unittest import mock

import numpy as np

SHAPES = [(32, 48), (17, 64), (64, 20), (8, 1100), (130, 16)]
# Each takes the value `y`, which has `n` rows and `m` columns, and gives another matrix.
STEPS = [
    "y.sin() * 2",
    "F.gelu(y)",
    "y + {fresh}",
    "y * {fresh}[0]",
    "y - {fresh}[:, :1]",
    "y.softmax(1)",
    "y.softmax(0)",
    "F.layer_norm(y, ({m},), {fresh}[0], {fresh}[1])",
    "y / y.abs().amax(1, keepdim=True)",
    "y - y.mean(0)",
    "y.t().contiguous()",
    "y[1:] - y[:-1]",
    "y[:, ::2] + 1",
    "y[: {n} // 2 + 2].exp()",
    "y.cumsum(1)",
    "y.flip(1) + 1",
    "y.roll(3, 0) + 1",
    "F.pad(y, (1, 2, 0, 1))",
    "torch.cat([y, {fresh}], 1)",
    "torch.where(y > 0, y, {fresh})",
    "y.half().float().tanh()",
    "y[{rows}]",
    "y.repeat_interleave(2, 0) * 2",
    "F.max_pool2d(y[None], 2)[0]",
    "F.avg_pool2d(y[None], 3, 1, 1)[0]",
    "y @ {fresh}.t()",
    "F.conv1d(y[None], {fresh}[:, :3].expand(4, {n}, 3))[0]",
    "y.index_copy(0, {rows}[:2], {fresh}[:2])",
    "y.tril()",
]


def program(seed, chains):
    """Return the tensors that a cell needs, and that cell, which computes independent chains."""
    import torch

    choose, generator, names, lines = random.Random(seed), torch.Generator(), {}, []
    generator.manual_seed(seed)

    class Fields(dict):
        def __missing__(self, key):
            name = f"t{len(names)}"
            rows = torch.randperm(self["n"], generator=generator)[: self["n"] // 2 + 2]
            names[name] = (
                rows if key == "rows" else torch.randn(*self.values(), generator=generator)
            )
            return name

    for chain in range(chains):
        start = Fields(zip("nm", choose.choice(SHAPES), strict=True))["fresh"]
        y = names[start]
        lines.append(f"y = {start}")
        for step in choose.choices(STEPS, k=choose.randint(1, 4)):
            if min(y.shape) >= 4:
                code = step.format_map(Fields(zip("nm", y.shape, strict=True)))
                y = eval(code, {"torch": torch, "F": torch.nn.functional, "y": y, **names})
                lines.append(f"y = {code}")
        lines.append(f"out{chain} = y")
    return names, "\n".join([*lines, ", ".join(f"out{chain}" for chain in range(chains))])


_moved = collections.defaultdict(list)
_patches = []


def start():
    """In the helper process, note the distinct bytes of each launch. Reading back isn't counted."""
    from kernelext.emulators.triton.interpreter import Interpreted
    from kernelext.emulators.triton.memory import Memory

    locate, run, touched = Memory.locate, Interpreted.run, {}

    def counted_locate(memory, addresses, dtype, verb):
        for found in locate(memory, addresses, dtype, verb):
            elements, indices = found.elements, found.indices
            read, written = touched.setdefault(
                (elements.ctypes.data, dtype.itemsize), np.zeros((2, elements.size), bool)
            )
            if verb != "writes":
                read[indices] |= ~written[indices]
            if verb != "reads":
                written[indices] = True
            yield found

    def counted_run(kernel, *args, **kwargs):
        touched.clear()
        run(kernel, *args, **kwargs)
        sums = sum(masks.sum(1) * itemsize for (_, itemsize), masks in touched.items())
        _moved[kernel.name].append(tuple(map(int, sums)))

    _patches[:] = [
        mock.patch.object(Memory, "locate", counted_locate),
        mock.patch.object(Interpreted, "run", counted_run),
    ]
    _moved.clear()
    for patch in _patches:
        patch.start()


def stop():
    """Return the bytes read and written by each kernel's first launch, by its name."""
    for patch in _patches:
        patch.stop()
    return {name: launches[0] for name, launches in _moved.items()}


def compared(run_cell, namespace, seed, chains):
    """Return a random cell's trace, and for each Triton kernel the bytes that it really moved."""
    from kernelext.worker import helper

    names, cell = program(seed, chains)
    namespace.update(names)
    trace = run_cell(f"%%kernels -t h100 --text\n{cell}")
    helper.call("counting:start")
    try:
        check = run_cell(f"%%check -t h100 --text\n{cell}")
    finally:
        moved = helper.call("counting:stop")
    assert check.ok, check.rows[0].message
    return cell, trace, [(k, moved[k.name]) for k in trace.kernels if k.language == "triton"]


def agrees(kernel, moved):
    counted = kernel.bytes_read, kernel.bytes_written
    return all(abs(ours - real) <= 0.02 * real for ours, real in zip(counted, moved, strict=True))
