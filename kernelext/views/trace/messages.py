"""What travels to the browser: stages and kernels as JSON, and any JSON compressed."""

import gzip
import json
from dataclasses import asdict
from typing import Any

from kernelext.model.graph import Node
from kernelext.model.source import origin_ids
from kernelext.model.stage import Kernel, Listing, Stage

Json = dict[str, Any]


def pack(payload: Any) -> bytes:
    """Compiler output shrinks about tenfold, which counts when the kernel is far away."""
    text = json.dumps(payload, separators=(",", ":"), check_circular=False)
    return gzip.compress(text.encode(), compresslevel=3, mtime=0)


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
        "origins": origin_ids(kernel.origins),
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
        "links": {str(line): list(origin_ids(origins)) for line, origins in listing.links.items()},
    }


def _node_json(node: Node) -> Json:
    fields = {
        **vars(node),
        "origins": origin_ids(node.origins),
        "runs": node.runs != 1 and node.runs,
    }
    return {name: value for name, value in fields.items() if value or name == "id"}
