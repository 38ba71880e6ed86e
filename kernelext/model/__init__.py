"""These modules define results as plain data. They import no framework, and no view."""

# ruff: noqa: F401 - the classes that most modules need are imported from here
from kernelext.model.access import Access, Product
from kernelext.model.check import Check, CheckRow, Mismatch
from kernelext.model.graph import Edge, Node, Value
from kernelext.model.run import Device, Devices, Run
from kernelext.model.source import Finding, Module, Origin, Place, Source
from kernelext.model.stage import Config, Kernel, Launch, Links, Resources, Stage, Stages
from kernelext.model.trace import Capture, Recipe, Trace
