"""This module reads a kernel's source and launch size, as each of Inductor's back ends has them."""

import ast
import re

import torch

from kernelext.model import Kernel, Launch

_METAL_BYTES = {"bool": 1, "char": 1, "uchar": 1, "short": 2, "half": 2, "bfloat": 2, "long": 8}
_THREADGROUP = re.compile(
    r"^\s*threadgroup (?:\S+::)?([a-z]+)(\d?) \w+(?:\[(\d+)\])?;", re.MULTILINE
)


def source(language: str, name: str, written: str) -> tuple[str, int]:
    """Return the text to show, and how many lines were dropped from its top."""
    text = re.sub(r"(Placeholder\.)?(KERNEL|DESCRIPTIVE)_NAME", name, written)
    if language == "metal":  # which is written inside a call of compile_mps_shader
        lines = text[: text.rindex("''')")].rstrip().split("\n")[1:]
        indent = len(lines[0]) - len(lines[0].lstrip())
        text = "\n".join(line[indent:] for line in lines)
        # torch 2.11 names the library, and every kernel alike.
        function = name if name.startswith("generated_kernel") else "generated_kernel"
        return text.replace("void generated_kernel(", f"void {function}("), 1
    text = text.replace("#pragma CMT", "#")
    return text.strip("\n"), len(text) - len(text.lstrip("\n"))


def launch(kernel: Kernel, call_line: str) -> Launch | None:
    if kernel.language == "cpp":
        return Launch((torch.get_num_threads() if "omp parallel" in kernel.text else 1,))
    statement = ast.parse(call_line.strip()).body[0]
    call = next(node for node in ast.walk(statement) if isinstance(node, ast.Call))
    if kernel.language == "triton":
        from kernelext.backends.torch.triton.source import launch

        return launch(kernel.text, [ast.unparse(argument) for argument in call.args])
    sizes = {
        keyword.arg: tuple(int(n) for n in re.findall(r"\d+", ast.unparse(keyword.value)))
        for keyword in call.keywords
        if re.fullmatch(r"[\[\]\d, ]+", ast.unparse(keyword.value))  # else it depends on data
    }
    shared = sum(
        _METAL_BYTES.get(scalar, 4) * {"": 1, "2": 2}.get(lanes, 4) * int(count or 1)
        for scalar, lanes, count in _THREADGROUP.findall(kernel.text)
    )
    return Launch(sizes["threads"], sizes.get("group_size"), shared) if "threads" in sizes else None
