"""These modules run the helper process, which does work that could crash or patch a compiler."""

from kernelext.worker.client import Worker, helper

__all__ = ["Worker", "helper"]
