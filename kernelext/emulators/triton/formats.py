"""This module converts number formats as a GPU does. Those that NumPy lacks are held as bits."""

from typing import Any

import numpy as np
import torch

FP8 = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}
_HELD_AS = {"int1": "bool", "bf16": "uint16", "fp16": "f2", "fp32": "f4", "fp64": "f8"}


def held_as(dtype: Any) -> np.dtype:
    """Return the NumPy type that holds a scalar of this Triton type."""
    if dtype.is_ptr():
        return np.dtype(np.uint64)
    return np.dtype("uint8" if dtype.name in FP8 else _HELD_AS.get(dtype.name, dtype.name))


def decode(data: np.ndarray, dtype: Any) -> np.ndarray:
    """Convert stored data to values that NumPy can compute with."""
    if dtype.name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    if dtype.name in FP8:
        return torch.from_numpy(data.copy()).view(FP8[dtype.name]).float().numpy()
    return data


def encode(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Convert values to a Triton type's storage, rounding floats to the nearest even."""
    if dtype.name == "bf16":
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        rounded = (bits + (((bits >> 16) & 1) + 0x7FFF)) >> 16
        rounded[np.isnan(values)] = 0x7FFF
        return rounded.astype(np.uint16)
    if dtype.name in FP8:
        largest = torch.finfo(FP8[dtype.name]).max  # a GPU saturates
        clamped = torch.from_numpy(values.astype(np.float32)).clamp(-largest, largest)
        return clamped.to(FP8[dtype.name]).view(torch.uint8).numpy()
    wanted = held_as(dtype)
    if values.dtype.kind == "f" and wanted.kind in "iu":
        return _saturate(values, wanted)
    return values.astype(wanted, copy=False)


def _saturate(values: np.ndarray, wanted: np.dtype) -> np.ndarray:
    # A GPU has no conversion to 8 bits: it converts to more, and drops the rest.
    wide = np.dtype(f"{wanted.kind}{max(wanted.itemsize, 2)}")
    limits = np.iinfo(wide)
    result = values.astype(wide)
    result[values >= float(limits.max)] = limits.max
    result[values <= float(limits.min)] = limits.min
    result[np.isnan(values)] = limits.min if wide.itemsize == 8 else 0
    return result.astype(wanted, copy=False)
