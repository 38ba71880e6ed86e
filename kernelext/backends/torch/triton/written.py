"""This module carries a hand-written `@triton.jit` kernel's launch to the helper process."""

import functools
from dataclasses import dataclass
from typing import Any

from kernelext.backends.torch import hooks
from kernelext.backends.torch.triton import portable
from kernelext.cell import files


def is_launch(node: Any) -> bool:
    return node.op == "call_function" and "kernel_idx" in node.kwargs


def jit_function(node: Any) -> Any:
    return portable.jit_of(hooks.kernel_side_table.get_kernel(node.kwargs["kernel_idx"]))


def source_lines(roots: list[Any]) -> list[tuple[str, str, int]]:
    """List the text, file and number of each line of these kernels, and of those that they call."""
    found = []
    for jit in portable.reached(roots):
        text = portable.Text.of(jit)
        above = files.stripped_lines(text.filename)
        found += [(line.strip(), text.filename, n - above) for n, line in text.lines.items()]
    return [line for line in found if line[0] and not line[0].startswith("#")]


@functools.lru_cache(maxsize=64)
def _load(code: bytes) -> Any:
    """Load a kernel once for all its launches, so that Inductor knows them for the same kernel."""
    return portable.loads(code)


@dataclass(frozen=True)
class Written:
    """This is a hand-written kernel as data. A graph has only its index in the notebook's table."""

    code: bytes
    configs: list[Any] | None  # of triton.autotune
    constants: bytes

    @classmethod
    def of(cls, node: Any) -> "Written":
        kernel = hooks.kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
        constants = hooks.kernel_side_table.get_constant_args(node.kwargs["constant_args_idx"])
        return cls(
            portable.dumps(jit_function(node)),
            getattr(kernel, "configs", None),
            portable.dumps(constants),
        )

    def indices(self) -> dict[str, int]:
        """Enter the kernel in this process's table, and return its indices there."""
        import triton

        kernel = _load(self.code)
        if self.configs:
            kernel = triton.autotune(self.configs, key=[])(kernel)
        return {
            "kernel_idx": hooks.kernel_side_table.add_kernel(kernel),
            "constant_args_idx": hooks.kernel_side_table.add_constant_args(
                portable.loads(self.constants)
            ),
        }
