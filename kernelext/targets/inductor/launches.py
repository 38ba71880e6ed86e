"""In the helper: records each kernel and library call that Inductor writes into a wrapper."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from torch._inductor import ir, scheduler
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.codegen.mps import MetalScheduling
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.virtualized import V

from kernelext.model import Kernel, Origin, Stage
from kernelext.targets.inductor import provenance, tags

_LANGUAGES = {CppScheduling: "cpp", TritonScheduling: "triton", MetalScheduling: "metal"}
_CALL = re.compile(r"\s+(?:\w+ = )?([\w.]+?)(?:\.run)?\(")
_VIEWS = {"view", "_unsafe_view", "reshape", "permute", "t", "expand", "unsqueeze", "squeeze"}


class Launches:
    def __init__(self, backward: bool) -> None:
        self._backward = backward
        # By the name that the wrapper calls, in order: one Kernel for each call.
        self._calls: dict[str, collections.deque[Kernel]] = collections.defaultdict(
            collections.deque
        )

    def generated(
        self, name: str, language: str, source: str, nodes: list[Any], found: dict[int, tags.Tags]
    ) -> None:
        nodes = [leaf for n in nodes if hasattr(n, "get_nodes") for leaf in n.get_nodes()]
        blank = len(source) - len(source.lstrip("\n"))
        links = {line - blank: tags.unplaced(these) for line, these in found.items()}
        text = re.sub(r"(Placeholder\.)?(KERNEL|DESCRIPTIVE)_NAME", name, source).strip("\n")
        origins = [origin for node in nodes for origin in node.node.origins]
        every = [t for these in found.values() for t in these]
        self._calls[name].append(self._kernel(name, language, text, links, every, origins, nodes))

    def library(self, node: Any) -> None:
        call = node.node
        if isinstance(call, ir.MultiOutput) or not (name := call.python_kernel_name):
            return
        short = re.sub(r"^(extern_kernels|torch\.ops)\.|\.default$", "", name)
        own = list(provenance.of_buffer(call))
        origins = [o for o in call.origins if set(tags.of(o)) & set(own)]
        self._calls[name].append(self._kernel(short, "library", "", {}, own, origins, [node]))

    def _kernel(
        self,
        name: str,
        language: str,
        text: str,
        links: dict[int, tuple[Origin, ...]],
        every: list[int],
        origins: list[Any],
        nodes: list[Any],
    ) -> Kernel:
        ops = [
            _short_name(origin) for origin in sorted(set(origins)) if origin.op == "call_function"
        ]
        read, written = _traffic(nodes)
        return Kernel(
            name,
            language,
            text,
            links,
            tags.unplaced(sorted(every)),
            tuple(op for op in dict.fromkeys(ops) if op not in _VIEWS and op != "getitem"),
            self._backward,
            bytes_read=read,
            bytes_written=written,
        )

    def locate(self, wrapper: str) -> tuple[Stage, list[Kernel]]:
        """The wrapper with its calls linked, and the kernels in the order of their first call."""
        # What follows is a benchmark harness, which no caller runs.
        text = re.split(r"\n+def (?:get_args|benchmark_compiled_module)\(", wrapper)[0]
        lines = text.strip("\n").split("\n")
        links: dict[int, tuple[Origin, ...]] = {}
        kernels: dict[object, Kernel] = {}
        for number, line in enumerate(lines, 1):
            call = _CALL.match(line)
            if not call or not self._calls.get(call[1]):
                continue
            kernel = self._calls[call[1]].popleft()
            links[number] = kernel.origins
            if kernel.language == "library":
                linked = {1: kernel.origins}
                kernels[number] = dataclasses.replace(kernel, text=line.strip(), links=linked)
            else:
                kernels[kernel.name] = _merged(kernels.get(kernel.name), kernel)
        for kernel in kernels.values():
            if kernel.language != "library":
                links |= _embedded(kernel, lines)
        linked = {number: origins for number, origins in sorted(links.items()) if origins}
        return Stage("", "python", "\n".join(lines), linked), list(kernels.values())


def _merged(earlier: Kernel | None, kernel: Kernel) -> Kernel:
    """Inductor defines identical kernels once, so their lines stand for each call's operations."""
    if earlier is None:
        return kernel
    links = {
        line: tuple(dict.fromkeys([*earlier.links.get(line, ()), *kernel.links.get(line, ())]))
        for line in sorted({*earlier.links, *kernel.links})
    }
    origins = tuple(dict.fromkeys([*earlier.origins, *kernel.origins]))
    return dataclasses.replace(earlier, links=links, origins=origins, calls=earlier.calls + 1)


def _embedded(kernel: Kernel, wrapper: list[str]) -> dict[int, tuple[Origin, ...]]:
    """The links of a kernel's copy inside the wrapper."""
    start = next(
        (n for n, line in enumerate(wrapper) if line.startswith(f"{kernel.name} = ")), None
    )
    text = kernel.text.split("\n")
    pending, links = sorted(kernel.links, reverse=True), {}
    for index in (
        range(start, min(len(wrapper), start + len(text) + 50)) if start is not None else ()
    ):
        if pending and wrapper[index].strip() == text[pending[-1] - 1].strip():
            links[index + 1] = kernel.links[pending.pop()]
    return links


def _short_name(node: Any) -> str:
    target = node.meta.get("original_aten") if not hasattr(node.target, "_schema") else None
    target = target or node.target
    return str(getattr(target, "overloadpacket", target).__name__)


def _traffic(nodes: list[Any]) -> tuple[int, int]:
    """Bytes that enter and leave the kernel. What it writes and reads back counts as written."""
    made = {name for node in nodes for name in node.get_buffer_names()}
    touched: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for node in nodes:
        for kind in ("reads", "writes"):
            for access in set(getattr(node.read_writes, kind)):
                if type(access).__name__ != "WeakDep":  # which only orders two kernels
                    touched[kind][access.name] += _bytes(access)
    graph = V.graph
    gone = graph.removed_buffers - set(graph.inplaced_to_remove)
    read = sum(min(n, _size(name)) for name, n in touched["reads"].items() if name not in made)
    written = sum(min(n, _size(name)) for name, n in touched["writes"].items() if name not in gone)
    if isinstance(nodes[0].node, ir.ExternKernel) and not written:
        written = sum(_size(output.get_name()) for output in _results(nodes[0].node))
    return read, written


def _results(call: Any) -> list[Any]:
    from torch.utils._pytree import tree_leaves

    return [o for o in tree_leaves(getattr(call, "outputs", [])) if isinstance(o, ir.Buffer)]


def _bytes(access: Any) -> int:
    if not hasattr(access, "size"):
        return _size(access.name)
    used = access.index.free_symbols
    count = 1
    for variable, size in zip(access.var_names, access.size, strict=True):
        count *= _hint(size) if variable in used or access.is_indirect() else 1
    return count * int(V.graph.get_dtype(access.name).itemsize)


def _size(name: str) -> int:
    buffer = V.graph.try_get_buffer(name)
    if buffer is None or not buffer.has_tensor_output():
        return 0
    return _hint(buffer.get_numel()) * int(buffer.get_dtype().itemsize)


def _hint(size: Any) -> int:
    return int(V.graph.sizevars.optimization_hint(size))


@contextlib.contextmanager
def recording(backward: bool) -> Iterator[Launches]:
    launches = Launches(backward)

    def define(original: Any, backend: Any, source: str, nodes: Any, *args: Any, **kw: Any) -> Any:
        language = next(name for kind, name in _LANGUAGES.items() if isinstance(backend, kind))
        marks = provenance.lines_of(source)
        name = original(backend, source, nodes, *args, **kw)
        launches.generated(name, language, source, list(nodes), marks)
        return name

    def call(original: Any, schedule: Any, node: Any) -> Any:
        launches.library(node)
        return original(schedule, node)

    with contextlib.ExitStack() as stack:
        for kind in _LANGUAGES:
            stack.enter_context(provenance.patch(kind, "define_kernel", define))
        stack.enter_context(provenance.patch(scheduler.Scheduler, "codegen_extern_call", call))
        yield launches
