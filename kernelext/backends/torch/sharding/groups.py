"""This module describes process groups, also to the helper process, which belongs to none."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kernelext.backends.torch import hooks
from kernelext.model.collectives import CARDS_PER_MACHINE

_described: dict[str, "Group"] = {}  # by name, in the helper process


class Group(NamedTuple):
    label: str  # the name of the mesh's axis, or "world"
    rank: int  # this process's place in the group
    machines: tuple[int, ...]  # the machine that each member is taken to be in

    @property
    def size(self) -> int:
        return len(self.machines)


def of(given: Any) -> Group:
    """Describe an operator's argument, which is a process group or the name of one."""
    if isinstance(given, str) and given in _described:
        return _described[given]
    group = hooks._resolve_process_group(given) if isinstance(given, str) else given
    if isinstance(group, torch.ScriptObject):
        group = torch.distributed.ProcessGroup.unbox(group)
    label = {"default_pg": "world", "undefined": ""}.get(group.group_desc, group.group_desc)
    # torchrun says how many ranks a machine has. It numbers them machine by machine.
    per_machine = int(os.environ.get("LOCAL_WORLD_SIZE", CARDS_PER_MACHINE))
    ranks = torch.distributed.get_process_group_ranks(group)
    machines = tuple(rank // per_machine for rank in ranks)
    return Group(label.removeprefix("mesh_"), group.rank(), machines)


@contextlib.contextmanager
def defined(groups: dict[str, Group]) -> Iterator[None]:
    """Let Inductor look these groups up by name. They have no back end, and can send nothing."""
    with contextlib.ExitStack() as stack:
        if groups:  # this also imports the rules for the collectives' shapes
            ranks = {"get_rank": lambda: 0, "get_group_rank": lambda group, _: group.rank()}
            stack.enter_context(hooks.MESHES.replacing(ranks))
        stack.callback(_described.clear)
        _described.update(groups)
        for name, group in groups.items():
            bare = torch.distributed.ProcessGroup(group.rank, group.size)
            hooks._register_process_group(name, bare)
            stack.callback(hooks._unregister_process_group, name)
            stack.callback(lambda _: None, bare)  # torch's table doesn't keep it alive
        yield
