"""Makes Inductor write wrong kernels, in the helper process."""

import contextlib

from spare import spare_helper

from kernelext.worker import helper


@contextlib.contextmanager
def miscompiling(operation, formula):
    """Each back end computes `formula(ops, *arguments)` in place of the operation."""
    with spare_helper():  # the shared one keeps what it has built
        helper.call(f"{__name__}:_patch", operation, formula)
        yield


def cosine(ops, x):
    return ops.cos(x)


def too_large_above_one(ops, x):
    import torch

    return ops.where(ops.gt(x, ops.constant(1, torch.float32)), x, ops.sin(x))


def _patch(operation, formula):
    from torch._inductor.codegen.common import CSEProxy
    from torch._inductor.virtualized import ops

    original, busy = CSEProxy._default, []

    def default(self, name, args, kwargs):
        if name != operation or busy:
            return original(self, name, args, kwargs)
        busy.append(name)
        try:
            return formula(ops, *args).value
        finally:
            busy.pop()

    CSEProxy._default = default
