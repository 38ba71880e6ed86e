"""This module corrects Triton's interpreted operations where NumPy and a GPU differ."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from kernelext.emulators.fault import Fault
from kernelext.emulators.triton import formats, libdevice

# Inductor writes `atan` with these instructions of inline assembly.
_ASSEMBLY: dict[str, libdevice.Function] = {
    "fma.rn.f32 $0, $1, $2, $3;": libdevice.fma,
    "rcp.approx.ftz.f32 $0, $1;": np.reciprocal,
}


def values(handle: Any) -> np.ndarray:
    return formats.decode(handle.data, handle.dtype.scalar)


def handle(result: np.ndarray, dtype: Any) -> Any:
    return TensorHandle(formats.encode(result, dtype.scalar), dtype.scalar)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Divide, rounding towards zero. Indices, the usual operands, take a faster path."""
    if a.min() >= 0 and b.flat[0] > 0 and not any(b.strides):
        return a // b
    return (a - np.fmod(a, b)) // b


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a - _divide(a, b) * b


def _binary(op: Callable[..., np.ndarray]) -> Callable[..., Any]:
    return lambda self, lhs, rhs: self.binary_op(lhs, rhs, op)


class Arithmetic(InterpreterBuilder):
    def binary_op(self, lhs: Any, rhs: Any, op: Callable[..., np.ndarray]) -> Any:
        a, b = values(lhs), values(rhs)
        if a.dtype == bool and op in (np.add, np.subtract):
            op = np.bitwise_xor  # one bit wraps around
        result = op(a, b)
        return handle(result, tl.int1 if result.dtype == bool else lhs.dtype)

    def unary_op(self, arg: Any, op: Callable[..., np.ndarray]) -> Any:
        return handle(op(values(arg)), arg.dtype)

    def cast_impl(self, src: Any, dst_type: Any) -> Any:
        return handle(values(src), dst_type)

    create_sdiv = create_udiv = _binary(_divide)
    create_srem = create_urem = _binary(_remainder)
    create_minnumf = _binary(np.fmin)
    create_maxnumf = _binary(np.fmax)

    def get_bf16(self, value: float) -> Any:
        return handle(np.array([value]), tl.bfloat16)

    def create_fp_to_fp(self, src: Any, dst_type: Any, rounding: Any) -> Any:
        if rounding is not None and rounding.name != "RTNE":
            raise NotImplementedError("rounding towards zero")
        return self.cast_impl(src, dst_type)

    def create_clampf(self, arg: Any, low: Any, high: Any, nans: Any) -> Any:
        if nans == tl.PropagateNan.ALL:
            return self.create_minimumf(self.create_maximumf(arg, low), high)
        return self.create_minnumf(self.create_maxnumf(arg, low), high)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return handle(libdevice.fma(values(x), values(y), values(z)), z.dtype)

    def create_erf(self, arg: Any) -> Any:
        return self.unary_op(arg, libdevice.by_torch(torch.erf))

    def create_dot(self, a: Any, b: Any, total: Any, *precision: Any) -> Any:
        wide = np.promote_types(values(total).dtype, np.float32)
        product = values(a).astype(wide, copy=False) @ values(b).astype(wide, copy=False)
        return handle(product + values(total), total.dtype)

    def create_splat(self, block_type: Any, arg: Any) -> Any:
        shape = [int(size) for size in block_type.shape]
        return TensorHandle(np.broadcast_to(arg.data.reshape(()), shape), arg.dtype.scalar)

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise Fault("assertion", message or "an assertion failed")

    def create_assume(self, condition: Any) -> None:
        if not condition.data.all():
            raise Fault("undefined", "assumes what is not so")

    def create_inline_asm(self, text: str, constraints: str, args: list[Any], *_: Any) -> Any:
        if text not in _ASSEMBLY:
            raise NotImplementedError("inline assembly")
        result = handle(_ASSEMBLY[text](*map(values, args)), tl.float32)
        return types.SimpleNamespace(get_result=lambda index: result)
