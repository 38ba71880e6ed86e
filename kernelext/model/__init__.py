"""Results as plain data. Nothing here imports a framework."""

from kernelext.model.graph import Edge, Node, Value
from kernelext.model.run import Device, Devices, Run
from kernelext.model.source import Finding, Origin, Place, Source
from kernelext.model.stage import Kernel, Links, Stage, Stages
from kernelext.model.trace import Recipe, Trace

__all__ = [
    "Device",
    "Devices",
    "Edge",
    "Finding",
    "Kernel",
    "Links",
    "Node",
    "Origin",
    "Place",
    "Recipe",
    "Run",
    "Source",
    "Stage",
    "Stages",
    "Trace",
    "Value",
]
