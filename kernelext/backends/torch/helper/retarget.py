"""This module finishes moving to a GPU an ATen graph that the notebook traced for the CPU."""

from typing import Any

import torch


def upload_constants(module: Any, device: Any) -> None:
    """Keep each literal such as `torch.tensor([1, 2])` on the host, and move it to the device."""
    for part in module.modules():
        for node in part.graph.find_nodes(op="get_attr"):
            if isinstance(getattr(part, node.target), torch.Tensor):
                with part.graph.inserting_after(node):
                    put = part.graph.call_function(
                        torch.ops.prims.device_put.default, (node, device)
                    )
                put.meta["val"] = node.meta.pop("val", None)
                node.replace_all_uses_with(put, lambda user, put=put: user is not put)
        part.recompile()
