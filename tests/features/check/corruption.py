"""Makes Inductor write wrong kernels, in the helper process."""

import contextlib
from unittest import mock

from spare import same_helper

from kernelext.worker import helper

_patches = contextlib.ExitStack()  # in the helper process


@contextlib.contextmanager
def miscompiling(operation, formula):
    """Each back end computes `formula(ops, *arguments)` in place of the operation."""
    with same_helper():
        helper.call(f"{__name__}:_patch", operation, formula)
        try:
            yield
        finally:
            helper.call(f"{__name__}:_patches.close")


def cosine(ops, x):
    return ops.cos(x)


def too_large_above_one(ops, x):
    import torch

    return ops.where(ops.gt(x, ops.constant(1, torch.float32)), x, ops.sin(x))


def _patch(operation, formula):
    from torch._inductor.codegen.common import CSEProxy
    from torch._inductor.virtualized import ops

    from kernelext.features.check.torch.helper import kernels

    original, busy = CSEProxy._default, []

    def default(self, name, args, kwargs):
        if name != operation or busy:
            return original(self, name, args, kwargs)
        busy.append(name)
        try:
            return formula(ops, *args).value
        finally:
            busy.pop()

    _patches.enter_context(mock.patch.object(CSEProxy, "_default", default))
    kernels._kept.cache_clear()
    _patches.callback(kernels._kept.cache_clear)
