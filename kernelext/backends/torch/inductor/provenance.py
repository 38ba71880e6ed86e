"""This module carries tags from FX nodes, through loop bodies, to lines of generated code.

While a tagged operation is at work, each line that goes into one of Inductor's buffers gets a
mark. Marks are taken out whenever a buffer is read, so Inductor only ever sees its own text.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import tags
from kernelext.backends.torch.inductor.tags import Tags

_MARK = re.compile("\ue000([\\d,]*)\ue001")  # private-use characters, which no kernel holds
_KEY = "kernelext_tags"

_tracking: list[bool] = []  # not empty while the hooks are in place
_current: list[Tags] = []  # of the operations at work, innermost last
_marked: dict[str, str] = {}  # by the clean text that was read from a buffer, oldest first


def of_loop_node(node: Any) -> Tags:
    """Return the tags of one operation in a loop body."""
    return tuple(node.meta.get(_KEY, ()))


def of_buffer(operation: Any) -> Tags:
    """Return the tags of the operation whose result an IR node stores, not of those fused in."""
    function = getattr(getattr(operation, "data", None), "inner_fn", None)
    own = getattr(function, _KEY, None) or getattr(operation, _KEY, None)
    return own or tuple(dict.fromkeys(t for node in operation.origins for t in tags.of(node)))


def of_step(node: Any) -> Tags:
    """Return a scheduler node's tags. A copy that Inductor has added takes its neighbours'."""
    users = (user.node for output in node.get_outputs() for user in output.users)
    readers = (getattr(user, "node", None) for user in users)
    sources = (hooks.V.graph.try_get_buffer(read.name) for read in node.read_writes.reads)
    for operations in ([node.node], readers, sources):
        if found := [tag for each in operations if each is not None for tag in of_buffer(each)]:
            return tuple(dict.fromkeys(found))
    return ()


def lines_of(source: str) -> dict[int, Tags]:
    """Return the tags of each line of a kernel that Inductor has just written."""
    marked = _marked.get(source) or next(reversed(_marked.values()), "")
    pending = [line for line in marked.split("\n") if _MARK.search(line)][::-1]
    if source in _marked:
        return {n: _tags(line) for n, line in enumerate(marked.split("\n"), 1) if _tags(line)}
    found = {}
    for number, line in enumerate(source.split("\n"), 1):
        if pending and line.strip() == _MARK.sub("", pending[-1]).strip():
            found[number] = _tags(pending.pop())
    return found


def _tags(line: str) -> Tags:
    mark = _MARK.search(line)
    return tuple(map(int, mark[1].split(","))) if mark else ()


def inherit(module: Any) -> None:
    """Give every node its tags. A node that a pass made from nothing takes its neighbours'."""
    nodes = list(tags.operations(module))
    for node in nodes:
        tags.assign(node, of_loop_node(node) or tags.of(node))
    for order, neighbours in ((nodes[::-1], "users"), (nodes, "all_input_nodes")):
        for node in order:
            if not tags.of(node):
                tags.assign(node, next(filter(None, map(tags.of, getattr(node, neighbours))), ()))
    for node in nodes:  # a second copy, as some passes overwrite the stack trace of an input
        node.meta[_KEY] = tags.of(node)


@contextlib.contextmanager
def tracking() -> Iterator[None]:
    """Carry tags through Inductor for the length of a `with` block. Such blocks may nest."""
    if _tracking:
        yield
        return
    wrappers = {
        "Graph.create_node": _create_node,
        "Node.replace_all_uses_with": _succeed,
        "GraphLowering.run": _lower_graph,
        "Loops.__post_init__": _new_loops,
        "ExternKernel.__post_init__": _new_call,
        "InterpreterShim.run_node": _run_loop_node,
        "SchedulerNode.codegen": _write_buffer,
        "CppKernel._gen_reduction_prefix": _declare_later,
        "IndentedBuffer.writeline": _write_line,
        "IndentedBuffer.splice": _splice,
        "IndentedBuffer.getvaluewithlinemap": _read_with_line_map,
        "IndentedBuffer.getrawvalue": lambda read, buffer: _clean(read(buffer)),
        **{f"{kind}PatternEntry.apply": _replace for kind in ("Lowering", "Graph", "Replacement")},
    }
    try:
        _tracking.append(True)
        with hooks.LINKS.wrapping(wrappers):
            yield
    finally:
        _tracking.clear()
        _marked.clear()


def _within(these: Tags, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not these:
        return function(*args, **kwargs)
    _current.append(these)
    try:
        return function(*args, **kwargs)
    finally:
        _current.pop()


def _create_node(create: Any, *args: Any, **kwargs: Any) -> Any:
    node = create(*args, **kwargs)
    if _current:
        node.meta[_KEY] = _current[-1]
    return node


def _replace(apply: Any, entry: Any, match: Any, graph: Any, node: Any) -> Any:
    """Give what a pattern puts in the tags of all the nodes that it matched."""
    matched = tuple(dict.fromkeys(tag for old in match.nodes for tag in tags.of(old)))
    return _within(matched, apply, entry, match, graph, node)


def _succeed(replace: Any, old: Any, new: Any, *args: Any, **kwargs: Any) -> Any:
    """Give a node that takes another's place the other's tags, if it has none yet."""
    if isinstance(new, torch.fx.Node) and new.op.startswith("call") and not of_loop_node(new):
        new.meta[_KEY] = tags.of(new) or of_loop_node(old) or tags.of(old)
    return replace(old, new, *args, **kwargs)


def _lower_graph(run: Any, graph: Any, *args: Any) -> Any:
    inherit(graph.module)
    return run(graph, *args)


def _being_lowered() -> Tags:
    node = getattr(hooks.V.graph, "current_node", None)
    return tags.of(node) if node is not None else ()


def _new_loops(initialise: Any, loops: Any) -> None:
    initialise(loops)
    function, these = loops.inner_fn, _being_lowered()
    if these and not hasattr(function, _KEY):

        def tagged(*index: Any) -> Any:
            return _within(these, function, *index)

        setattr(tagged, _KEY, these)
        object.__setattr__(loops, "inner_fn", tagged)


def _new_call(initialise: Any, call: Any) -> None:
    initialise(call)
    object.__setattr__(call, _KEY, _being_lowered())


def _run_loop_node(run: Any, interpreter: Any, node: Any) -> Any:
    return _within(of_loop_node(node), run, interpreter, node)


def _write_buffer(write: Any, node: Any, *args: Any) -> Any:
    return _within(of_step(node), write, node, *args)


def _declare_later(make: Any, *args: Any, **kwargs: Any) -> Any:
    """Tag a reduction's accumulator, which C++ declares only once the loops are known."""
    declare, these = make(*args, **kwargs), _current[-1] if _current else ()

    def marked(*size: Any) -> Any:
        code = declare(*size)
        return _mark(code) if isinstance(code, str) else code

    return lambda *size: _within(these, marked, *size)


def _mark(text: str) -> str:
    text = _marked.get(text, text)
    if not _current:
        return text
    mark = f"\ue000{','.join(map(str, _current[-1]))}\ue001"
    lines = text.split("\n")
    return "\n".join(f"{s}{mark}" if s.strip() and not _MARK.search(s) else s for s in lines)


def _write_line(write: Any, buffer: Any, line: Any) -> None:
    if isinstance(line, str):
        line = _mark(line)
    elif isinstance(line, hooks.DeferredLineBase):
        line = line._new_line(_mark(line.line))
    write(buffer, line)


def _splice(splice: Any, buffer: Any, code: Any, *args: Any, **kwargs: Any) -> None:
    splice(buffer, _marked.get(code, code) if isinstance(code, str) else code, *args, **kwargs)


def _clean(text: str) -> str:
    clean, count = _MARK.subn("", text)
    if count:
        _marked.pop(clean, None)
        _marked[clean] = text
    return clean


def _read_with_line_map(read: Any, buffer: Any) -> Any:
    result = read(buffer)
    return type(result)(_clean(result.value), result.line_map)
