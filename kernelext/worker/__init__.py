"""The helper process, where work that could crash or patch a compiler is done."""

from kernelext.worker.client import Worker, helper

__all__ = ["Worker", "helper"]
