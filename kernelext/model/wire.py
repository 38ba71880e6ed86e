"""The JSON form of a trace: all that the browser ever reads. Making it computes no stage."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from kernelext.model.graph import Node
from kernelext.model.source import Origin
from kernelext.model.stage import Kernel, Listing, Stage, Stages
from kernelext.model.trace import Trace

Json = dict[str, Any]


def trace_json(trace: Trace) -> Json:
    return {
        "framework": trace.framework,
        "target": trace.target,
        "target_title": trace.target_title,
        "attached": trace.attached,
        "targets": trace.targets,
        "inputs": trace.inputs,
        "sources": [asdict(source) for source in trace.sources],
        "origins": [origin.places for origin in trace.origins],  # indexed by id
        "findings": [asdict(finding) for finding in trace.findings],
        "stages": _stages_json(trace.stages),
        "kernels": [kernel_json(k) for k in trace.kernels] if trace.has_kernels else None,
    }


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
        "launch": kernel.launch and asdict(kernel.launch),
        "stages": _stages_json(kernel.stages),
    }


def _stages_json(stages: Stages) -> Json:
    """In order, with null for a stage that isn't computed yet."""
    return {name: stage_json(stages[name]) if name in stages.computed else None for name in stages}


def _listing_json(listing: Listing) -> Json:
    return {
        "name": listing.name,
        "language": listing.language,
        "text": listing.text,
        "links": {str(line): _ids(origins) for line, origins in listing.links.items()},
    }


def _node_json(node: Node) -> Json:
    fields = {**vars(node), "origins": _ids(node.origins)}
    return {name: value for name, value in fields.items() if value not in (None, "", (), [])}


def _ids(origins: Iterable[Origin]) -> list[int]:
    return [origin.id for origin in origins]
