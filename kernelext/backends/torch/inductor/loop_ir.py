"""This module makes the `inductor` stage, which prints the scheduler's nodes after fusion."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import provenance, tags
from kernelext.model import Origin, Stage

NOTHING = Stage("", "python", "# This graph computes nothing.", {})

_BODY = re.compile(r"\s*class (\w+)_loop_body:")
_BLOCK = re.compile(r"\s*def (\w+)\(self, ops\)")
_ASSIGNED = re.compile(r"\s*(\w+) = ")


class Loops:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._links: dict[int, tuple[Origin, ...]] = {}

    def stage(self) -> Stage:
        return Stage("", "python", "\n".join(self._lines).rstrip(), self._links)

    def add(self, node: Any) -> None:
        leaves = {leaf.get_name(): leaf for leaf in node.get_nodes()}
        whole = [tag for leaf in leaves.values() for tag in provenance.of_buffer(leaf.node)]
        self._links[len(self._lines) + 1] = tags.unplaced(whole)
        leaf: Any = None
        operations: dict[str, Any] = {}
        for line in [*node.debug_str().rstrip().split("\n"), ""]:
            self._lines.append(line)
            if body := _BODY.match(line):
                leaf, operations = leaves[body[1]], {}
            elif leaf and (block := _BLOCK.match(line)):
                graph = leaf._body.subblocks.get(block[1], leaf._body.root_block).graph
                operations = {operation.name: operation for operation in graph.nodes}
            elif (assigned := _ASSIGNED.match(line)) and assigned[1] in operations:
                own = provenance.of_loop_node(operations[assigned[1]])
                self._links[len(self._lines)] = tags.unplaced(
                    own or provenance.of_buffer(leaf.node)
                )


@contextlib.contextmanager
def reading() -> Iterator[Loops]:
    loops = Loops()

    def before_writing(write: Any, schedule: Any) -> Any:
        # For a GPU node the printout would generate the kernel too.
        with hooks.INDUCTOR.replacing({"BaseSchedulerNode._debug_str_for_device": lambda _: []}):
            for node in schedule.nodes:
                loops.add(node)
        return write(schedule)

    with hooks.INDUCTOR.wrapping({"Scheduler.codegen": before_writing}):
        yield loops
