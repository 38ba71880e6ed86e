"""The JSON form of stages and kernels, which is all of them that the browser reads."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from kernelext.model.graph import Node
from kernelext.model.source import Origin
from kernelext.model.stage import Kernel, Listing, Stage

Json = dict[str, Any]


def stage_json(stage: Stage) -> Json:
    return {
        **_listing_json(stage),
        "nodes": [_node_json(node) for node in stage.nodes],
        "terminals": [_node_json(node) for node in stage.terminals],
        "resources": stage.resources and asdict(stage.resources),
    }


def kernel_json(kernel: Kernel) -> Json:
    return {
        **_listing_json(kernel),
        "origins": _ids(kernel.origins),
        "ops": kernel.ops,
        "backward": kernel.backward,
        "calls": kernel.calls,
        "bytes_read": kernel.bytes_read,
        "bytes_written": kernel.bytes_written,
        "flops": kernel.flops,
        "launch": kernel.launch and asdict(kernel.launch),
    }


def _listing_json(listing: Listing) -> Json:
    return {
        "name": listing.name,
        "language": listing.language,
        "text": listing.text,
        "links": {str(line): _ids(origins) for line, origins in listing.links.items()},
    }


def _node_json(node: Node) -> Json:
    fields = {**vars(node), "origins": _ids(node.origins), "runs": node.runs != 1 and node.runs}
    return {name: value for name, value in fields.items() if value or name == "id"}


def _ids(origins: Iterable[Origin]) -> list[int]:
    return [origin.id for origin in origins]
