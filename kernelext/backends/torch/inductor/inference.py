"""This module has a `with torch.inference_mode()` inside a graph compiled as `no_grad`.

Compiled code keeps no more of the mode than that. With the rest, AOTAutograd fails on a slice of an
input, and leaves the thread's dispatcher broken.
"""

from typing import Any

import torch

from kernelext.backends.torch import hooks


def _enter_grad_mode(mode: bool) -> Any:
    return torch.set_grad_enabled(not mode)  # the graph calls its `__exit__`


def as_no_grad(module: Any) -> Any:
    """Edit Dynamo's graph in place, and return it."""
    for part in (each for each in module.modules() if isinstance(each, torch.fx.GraphModule)):
        entries = part.graph.find_nodes(op="call_function", target=hooks._enter_inference_mode)
        for node in entries:
            with part.graph.inserting_before(node):
                ours = part.graph.call_function(_enter_grad_mode, node.args)
            node.replace_all_uses_with(ours)
            part.graph.erase_node(node)
        if entries:
            part.recompile()
    return module
