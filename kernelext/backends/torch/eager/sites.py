"""This module reads Python's stack, to tell where in the cell an operator or a graph is running."""

import re
import sys
import types
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from kernelext.backends.torch import hooks
from kernelext.cell.reach import Reach
from kernelext.cell.sources import Frame
from kernelext.model import Module
from kernelext.support.users_code import is_shown

_RESUMED = "torch_dynamo_resume_in_"  # Dynamo's name for the rest of a function starts so
GATHERING, REDUCING, SYNCING = "FSDP's weights", "FSDP's gradients", "DDP's buffers"
COERCING = "a graph's incoming gradient"
_SHARDING = {
    "as_traced": COERCING,
    **dict.fromkeys(("unshard", "wait_for_unshard", "reshard"), GATHERING),
    "post_backward": REDUCING,
    "_sync_buffers": SYNCING,
    "redistribute_local_tensor": "redistribute",
}


class Site(NamedTuple):
    frames: tuple[Frame, ...]  # the user's and their packages', outermost first
    group: tuple[str, ...] = ()  # the modules that are being called
    functions: frozenset[str] = frozenset()  # the `roles` of the functions that are running
    modules: tuple[Module, ...] = ()  # those of `group`, with their whole paths


class Sites:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self.root: types.FrameType | None = None  # the frame that calls the cell
        self._of_unit: dict[int, Site] = {}  # where each of FSDP's groups of weights was last used

    def here(self) -> Site:
        frames: list[Frame] = []
        modules: list[Module] = []
        functions: set[str] = set()
        callee: types.CodeType | None = None
        unit: int | None = None
        frame: types.FrameType | None = sys._getframe()
        while frame and frame is not self.root:
            code = frame.f_code
            if is_shown(code.co_filename):
                # The rest of a function is called by its first part, which is no caller of its own.
                if not (callee and callee.co_name.startswith(_RESUMED)):
                    frames.append((code.co_filename, frame.f_lineno))
                callee = code
            elif code.co_name == "_call_impl":
                module = frame.f_locals["self"]
                known = self._reach.objects.get(id(module))
                kind = type(module).__name__
                modules.append(Module(known.label if known else kind, kind))
            functions.update(found := roles(code.co_filename, code.co_name))
            if found in ((GATHERING,), (REDUCING,)) and unit is None:
                unit = id(frame.f_locals["self"])
            frame = frame.f_back
        group = _path(module.path for module in modules[::-1])
        site = Site(tuple(frames[::-1]), group, frozenset(functions), chained((), modules[::-1]))
        if unit is not None and hooks._current_graph_task_id() < 0:
            self._of_unit[unit] = site
        # FSDP's work in the backward pass belongs to the module that owns the weights.
        return self._of_unit.get(unit or 0, site)._replace(functions=site.functions)


def chained(outer: tuple[Module, ...], inner: Iterable[Module]) -> tuple[Module, ...]:
    """Put modules inside others. After a graph break, Dynamo calls the last of those `self`."""
    chain = list(outer)
    for path, kind in inner:
        if outer and re.match(r"self\b", path):
            path = outer[-1].path + path.removeprefix("self")
        elif chain and path == kind:  # one that no variable leads to
            path = f"{chain[-1].path}.{kind}"
        path = path.replace("._orig_mod", "").replace("._checkpoint_wrapped_module", "")
        if chain and chain[-1].path == path:  # a compiled module calls the one that it wraps
            chain.pop()
        chain.append(Module(path, kind))
    return tuple(chain)


def roles(filename: str, function: str) -> tuple[str, ...]:
    if function == "generate" or function.startswith(f"{_RESUMED}generate_at"):
        return ("generate",)
    if function in _SHARDING and re.search("/torch/(distributed|nn/parallel|sharding)/", filename):
        return (_SHARDING[function],)
    return ("optimizer",) * ("/torch/optim/" in filename)


def _path(labels: Iterable[str]) -> tuple[str, ...]:
    """Name each module as its parent names it: ("model", "h[0]", "attn")."""
    path, parent = [], ""
    for label in labels:
        if label != parent:  # a compiled module calls the one that it wraps
            path.append(label.removeprefix(parent).lstrip("."))
        parent = label
    return tuple(path)


class Phases:
    """This tells the phases of a cell apart. It must see all the work, in order.

    Inside a function named `generate`, each call of the model starts by looking up its tokens. So
    the prefill lasts until an embedding table is used for the second time, and decoding follows.
    """

    def __init__(self) -> None:
        self._tables: set[Hashable] = set()
        self._is_decoding = False

    def of(self, functions: frozenset[str], table: Hashable | None) -> str | None:
        if "generate" not in functions:
            self._tables, self._is_decoding = set(), False
            return "optimizer" if "optimizer" in functions else None
        if table is not None:
            self._is_decoding |= table in self._tables
            self._tables.add(table)
        return "decode" if self._is_decoding else "prefill"
