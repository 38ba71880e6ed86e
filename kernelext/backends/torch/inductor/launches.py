"""This module records each kernel and library call that Inductor writes into a wrapper."""

import ast
import collections
import contextlib
import dataclasses
import functools
import itertools
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import arithmetic, dialects, provenance, tags
from kernelext.backends.torch.inductor.kernel_graph import KernelGraph
from kernelext.backends.torch.inductor.traffic import accesses, loop_nodes, traffic
from kernelext.backends.torch.inductor.work import of_leaves
from kernelext.backends.torch.sharding import collectives
from kernelext.model import Kernel, Origin, Stage

CHOICES = "kernelext_choices"  # an attribute of the function that renders a template
_BACK_ENDS = {"Cpp": hooks.CPP, "Triton": hooks.TRITON, "Metal": hooks.METAL}
_CALL = re.compile(r"\s+(?:\w+ = )?([\w.]+?)(?:\.run|\.generated_kernel)?\(")
_FUNCTION = re.compile(r"^ *def (\w+)\(", re.MULTILINE)
_LAYOUT_COPY = ("layout copy",)
_VIEWS = {"view", "_unsafe_view", "reshape", "permute", "t", "expand", "unsqueeze", "squeeze"}
_VIEWS |= {"getitem"}


class Fused(NamedTuple):
    """These are Inductor's own objects for one generated kernel."""

    graph: Any
    leaves: list[Any]  # the scheduler's nodes
    code: Any


class Step(NamedTuple):
    """A Step is one call in the wrapper, the Python function that launches a graph's kernels."""

    kernel: Kernel
    buffers: list[tuple[str, Any]]  # each that it writes, and the FX node that has its value if any
    work: arithmetic.Work | None = None  # of a generated kernel
    fused: Fused | None = None


class Launches:
    def __init__(self, backward: bool, graph: KernelGraph) -> None:
        self._backward, self.graph = backward, graph
        self._launching: Any = None  # the node of a hand-written kernel
        self._views: set[str] = set()  # library calls that launch nothing
        self._definitions: dict[str, str] = {}
        # One for each call, in order, by its graph's name and the name that the wrapper calls.
        self._calls: dict[tuple[str | None, str], list[Step]] = collections.defaultdict(list)
        self.operators: list[tuple[Any, list[Any], tags.Tags]] = []  # with their arguments' dtypes
        self.steps: dict[int, Step] = {}  # by the wrapper's line, once they are located

    def generated(
        self,
        name: str,
        language: str,
        source: str,
        nodes: list[Any],
        found: dict[int, tags.Tags],
        code: Any,
    ) -> None:
        if hasattr(code, "sub_kernels"):  # a long `foreach` is split, and each part is told of all
            stored = {name for each in code.sub_kernels for name in each.store_buffer_names}
            parts = (part for node in nodes for part in node.get_subkernel_nodes())
            nodes = [part for part in parts if not stored.isdisjoint(part.get_buffer_names())]
        leaves = [leaf for n in nodes if hasattr(n, "get_nodes") for leaf in n.get_nodes()]
        text, dropped = dialects.source(language, name, source)
        links = {line - dropped: tags.unplaced(these) for line, these in found.items()}
        tagged = found.values() or [provenance.of_step(leaf) for leaf in leaves]
        origins = tags.unplaced(sorted(tag for these in tagged for tag in these))
        renders = (getattr(leaf.node, "make_kernel_render", None) for leaf in leaves)
        choices = tuple(each for render in renders for each in getattr(render, CHOICES, ()))
        kernel = Kernel(name, language, text, links, origins, choices=choices)
        self._add(name, kernel, leaves, code)

    def library(self, node: Any) -> None:
        call = node.node
        if isinstance(call, hooks.UserDefinedTritonKernel):
            self._launching = node
            return
        if isinstance(call, hooks.MultiOutput) or not (name := call.python_kernel_name):
            return
        if collectives.is_wait(call.op_overload):
            self.graph.pass_through(node)
            return
        short = re.sub(r"^(extern_kernels|torch\.ops)\.|\.default$", "", name)
        if short.endswith("_rng_state"):  # a checkpoint repeats the random operator inside this
            inside = (each for each in call.fx_node.args if isinstance(each, hooks.OpOverload))
            short = str(next(inside).overloadpacket)
        origins = tags.unplaced(provenance.of_buffer(call))
        self._add(name, Kernel(short, "library", "", {}, origins), [node])
        self._views |= {short} if getattr(call.op_overload, "is_view", False) else set()
        if getattr(op := call.op_overload, "namespace", None) == "aten":
            dtypes = [each.get_dtype() for each in call.inputs if hasattr(each, "get_dtype")]
            self.operators.append((op, dtypes, provenance.of_buffer(call)))

    def written(self, name: str, definition: str | None) -> None:
        """Record a hand-written Triton kernel. Its lines are linked later, from its source."""
        text = self._definitions.setdefault(name, definition or "")
        if text.startswith("async_compile"):  # before torch 2.16, it's a string in that call
            text = ast.literal_eval(text[text.index("'''") : text.rindex("'''") + 3])
        origins = tags.unplaced(provenance.of_buffer(self._launching.node))
        kernel = Kernel(name, "triton", textwrap.dedent(text).strip("\n"), {}, origins)
        self._add(name, kernel, [self._launching])

    def _add(self, called: str, kernel: Kernel, leaves: list[Any], code: Any = None) -> None:
        present = {origin.id for origin in kernel.origins}
        ops = [_LAYOUT_COPY if _is_layout_copy(x) else _operations(x, present) for x in leaves]
        read, written = traffic(leaves, code)
        is_call = isinstance(leaves[0].node, hooks.ExternKernel)
        self.graph.add(kernel, leaves, ops)
        kernel = dataclasses.replace(
            kernel,
            ops=tuple(dict.fromkeys(op for each in ops for op in each)),
            backward=self._backward,
            bytes_read=read,
            bytes_written=written,
            flops=arithmetic.of_library(leaves[0].node) if is_call else None,
            work=of_leaves(leaves, code, read + written),
        )
        buffers = [_value_of(output) for leaf in leaves for output in leaf.get_outputs()]
        work = None if is_call else arithmetic.work(leaves)
        fused = None if is_call else Fused(hooks.V.graph, leaves, code)
        self._calls[hooks.V.graph.name, called].append(Step(kernel, buffers, work, fused))

    def count_flops(self, aten: Stage) -> None:
        """Give each generated kernel its share of the graph's FLOPs."""
        steps = [(own, at) for own in self._calls.values() for at in range(len(own))]
        calls = (own[at].kernel for own, at in steps if own[at].work is None)
        library = [(tuple(o.id for o in call.origins), call.flops or 0) for call in calls]
        generated = [(own, at) for own, at in steps if own[at].work is not None]
        counts = arithmetic.shared(aten, [own[at].work or {} for own, at in generated], library)
        for (own, at), flops in zip(generated, counts, strict=True):
            own[at] = own[at]._replace(kernel=dataclasses.replace(own[at].kernel, flops=flops))

    def locate(self, wrapper: str, sizes: dict[str, int]) -> tuple[Stage, list[Kernel]]:
        """Return the wrapper with its calls linked, and the kernels in order of first call.

        `sizes` has the present value of each symbolic size.
        """
        # What follows is a benchmark harness, which no caller runs.
        text = re.split(r"\n+def (?:get_args|benchmark_compiled_module)\(", wrapper)[0]
        # These count the graphs that the helper has seen, and name files that it never writes.
        noise = ("# AOT ID", "# kernel path: ")
        lines = [line for line in text.strip("\n").split("\n") if not line.startswith(noise)]
        links: dict[int, tuple[Origin, ...]] = {}
        kernels: dict[object, Kernel] = {}
        # A branch or a loop's body is a function of its own, written above the code that led to it.
        functions = set(_FUNCTION.findall(text))
        calls: dict[tuple[str | None, str], list[Step]] = collections.defaultdict(list)
        for (graph, called), steps in self._calls.items():
            calls[graph if graph in functions else None, called] += steps
        graphs = {graph for graph, _ in calls}
        for number, function, call in _in_order_of_running(lines, graphs):
            if not calls.get((function, call[1])):
                continue
            line = lines[number - 1]
            kernel, buffers, *_ = self.steps[number] = calls[function, call[1]].pop(0)
            links[number] = kernel.origins
            if kernel.language == "library":
                linked = {1: kernel.origins}
                kernels[number] = dataclasses.replace(kernel, text=line.strip(), links=linked)
                self.steps[number] = Step(kernels[number], buffers)
            elif (key := (kernel.name, kernel.text)) in kernels:  # Metal's branches reuse names
                kernels[key] = _merged(kernels[key], kernel)
            else:
                launch = dialects.launch(kernel, lines[:number], sizes)
                kernels[key] = dataclasses.replace(kernel, launch=launch)
        for missed, *_ in itertools.chain(*calls.values()):
            if missed.language != "library":
                raise LookupError(f"kernelext can't find the call of {missed.name} in the wrapper.")
        for kernel in kernels.values():
            if kernel.language != "library":
                links |= _embedded(kernel, lines)
        linked = {number: origins for number, origins in sorted(links.items()) if origins}
        return Stage("", "python", "\n".join(lines), linked), [
            k for k in kernels.values() if k.name not in self._views
        ]


def _in_order_of_running(
    lines: list[str], graphs: set[str | None]
) -> list[tuple[int, str | None, re.Match[str]]]:
    """List each call's line and graph, with a branch's calls where the branch is called."""
    bodies = collections.defaultdict(list)
    function = None
    for number, line in enumerate(lines, 1):
        if start := _FUNCTION.match(line):
            function = start[1] if start[1] in graphs else None
        elif call := _CALL.match(line):
            bodies[function].append((number, function, call))

    def unfolded(name: str | None) -> Iterator[tuple[int, str | None, re.Match[str]]]:
        for entry in bodies.pop(name, ()):
            yield entry
            yield from unfolded(entry[2][1])

    return [entry for name in (None, *list(bodies)) for entry in unfolded(name)]


def _is_layout_copy(leaf: Any) -> bool:
    """Say whether this only puts a buffer's elements in another order, as for a convolution."""
    if [node.target for node in loop_nodes(leaf) if node.op == "call_method"] != ["load", "store"]:
        return False
    source = hooks.V.graph.try_get_buffer(next(iter(accesses(leaf, "reads"))).name)
    if not (source and source.has_tensor_output()) or leaf.get_outputs()[0].get_mutations():
        return False
    before, after = source.get_layout(), leaf.node.get_layout()
    return list(before.size) == list(after.size) and list(before.stride) != list(after.stride)


def _value_of(output: Any) -> tuple[str, Any]:
    """Return a buffer's name, and the node whose value it holds unless it is written again."""
    name = output.get_name()
    if mutated := output.get_mutations():
        return hooks.V.graph.scheduler.mutation_real_name.get(name, mutated[0]), None
    return name, None if name in hooks.V.graph.mutated_buffers else output.node.get_origin_node()


def _merged(earlier: Kernel, kernel: Kernel) -> Kernel:
    """Merge two calls of one kernel. Its lines then stand for the operations of both."""
    links = {
        line: tuple(dict.fromkeys([*earlier.links.get(line, ()), *kernel.links.get(line, ())]))
        for line in sorted({*earlier.links, *kernel.links})
    }
    origins = tuple(dict.fromkeys([*earlier.origins, *kernel.origins]))
    return dataclasses.replace(earlier, links=links, origins=origins, calls=earlier.calls + 1)


def _embedded(kernel: Kernel, wrapper: list[str]) -> dict[int, tuple[Origin, ...]]:
    """Return the links for the copy of a kernel's text that stands inside the wrapper."""
    heads = (f"{kernel.name} = ", f"def {kernel.name}(")
    start = next((n for n, line in enumerate(wrapper) if line.startswith(heads)), len(wrapper))
    text = kernel.text.split("\n")
    pending, links = sorted(kernel.links, reverse=True), {}
    for number, line in enumerate(wrapper[start : start + len(text) + 50], start + 1):
        if pending and line.strip() == text[pending[-1] - 1].strip():
            links[number] = kernel.links[pending.pop()]
    return links


def _operations(leaf: Any, present: set[int]) -> tuple[str, ...]:
    """Name the operations that left a line of code. Inductor's list reaches further upstream."""
    nodes = [node for node in sorted(leaf.node.origins) if present & set(tags.of(node))]
    targets = [node.target for node in nodes if node.op == "call_function"]
    names = (getattr(getattr(t, "overloadpacket", t), "__name__", "") for t in targets)
    names = ("hand-written Triton" if "triton_kernel_wrapper" in name else name for name in names)
    return tuple(name for name in dict.fromkeys(names) if name and name not in _VIEWS)


@contextlib.contextmanager
def recording(backward: bool, positions: dict[str, int]) -> Iterator[Launches]:
    launches = Launches(backward, KernelGraph(positions))

    def define(
        language: str, original: Any, backend: Any, source: str, nodes: Any, *args: Any, **kw: Any
    ) -> Any:
        marks = provenance.lines_of(source)
        name = original(backend, source, nodes, *args, **kw)
        # The kernel's own object comes next, but a C++ function is a group of several.
        code = backend.kernel_group if language == "cpp" else next(iter((*args, *kw.values())))
        launches.generated(name, language, source, list(nodes), marks, code)
        return name

    def define_written(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        texts: list[str] = []

        def keep(read: Any, buffer: Any) -> Any:
            texts.append(read(buffer))
            return texts[-1]

        with hooks.INDUCTOR.wrapping({"IndentedBuffer.getvalue": keep}):
            result = original(wrapper, *args, **kwargs)
        launches.written(result[0], next((t for t in texts if "user_autotune(" in t), None))
        return result

    def call(original: Any, schedule: Any, node: Any) -> Any:
        launches.library(node)
        return original(schedule, node)

    wrappers = {
        "Scheduler.codegen_extern_call": call,
        "PythonWrapperCodegen.define_user_defined_triton_kernel": define_written,
    }
    with hooks.INDUCTOR.wrapping(wrappers), contextlib.ExitStack() as stack:
        for name, group in _BACK_ENDS.items():
            if group:  # `Lowering` has required the one that its target needs
                wrapper = functools.partial(define, name.lower())
                stack.enter_context(group.wrapping({f"{name}Scheduling.define_kernel": wrapper}))
        yield launches
