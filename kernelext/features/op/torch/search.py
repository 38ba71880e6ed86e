"""This module runs in the helper process, and finds a call that an operator accepts."""

import itertools
import re
import warnings
from typing import Any

import torch

from kernelext.features.op.search import likeliest_first
from kernelext.features.op.torch.sample import Sample, Tensor

_MOST_TRIES = 1500
_INDEX = re.compile(r"index|indices|offsets|target$|pivots|lengths")
_PER_CHANNEL = re.compile(r"bias|running_|mean|rstd|invstd|scale|zero_point")
_INTEGERS = {"dim": -1, "dim0": 0, "k": 4, "padding_idx": -1, "normalization": 0, "index": 1}
_FLOATS = {"eps": 1e-5, "p": 0.5, "momentum": 0.1}


def find(operator: str) -> Sample | None:
    op = Sample(operator, (), {}).op
    arguments = [a for a in op._schema.arguments if _is_needed(a)]
    spatial = int(match[1]) if (match := re.search(r"([123])d", operator)) else 0
    ranks = [spatial + 2, spatial + 1] if spatial else [2, 1, 3, 4]
    ranks = [4, *ranks] if "conv" in operator and not spatial else ranks
    families = [
        [_candidates(operator, a, rank, spatial or rank - 2 or 1, dtype) for a in arguments]
        for dtype in (torch.float32, torch.int64, torch.complex64)
        for rank in ranks
    ]
    tries = (likeliest_first(families[: len(ranks)]), likeliest_first(families[len(ranks) :], 1))
    for values in itertools.chain(*(itertools.islice(each, _MOST_TRIES) for each in tries)):
        given = list(zip(arguments, values, strict=True))
        by_name = {a.name: v for a, v in given if a.kwarg_only or a.has_default_value()}
        sample = Sample(operator, tuple(v for a, v in given if a.name not in by_name), by_name)
        if _is_accepted(sample):
            return sample
    return None


def _is_needed(argument: Any) -> bool:
    """Say whether to pass an argument. `clamp(x)` is an error, and `slice(x)` does nothing."""
    telling = argument.name in ("min", "end") and "Optional" in str(argument.real_type)
    return telling or not argument.has_default_value()


def _is_accepted(sample: Sample) -> bool:
    """Try a call, on `meta` first, because some private kernels trust their caller's shapes."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        try:
            sample.run("meta")
        except NotImplementedError:
            pass  # its output's shape depends on values, so only a real run can tell
        except Exception as error:
            if "meta" not in str(error).lower():
                return False
        try:
            sample.run("cpu")
        except Exception:  # PyTorch rejects these arguments, so try the next
            return False
    return True


def _candidates(operator: str, argument: Any, rank: int, spatial: int, dtype: Any) -> list[Any]:
    """List values to try. All dimensions have one size, so that any two tensors agree."""
    name, kind = argument.name, str(argument.real_type)
    size = 32 if rank < 4 else 8
    optional = kind.startswith("Optional[")
    kind = kind.removeprefix("Optional[").removesuffix("]") if optional else kind
    if "Tensor" in kind:
        found: list[Any] = _tensors(name, size, rank, dtype)
        if name == "weight" and "conv" in operator:
            found.insert(0, Tensor((size, size, *[3] * (rank - 2)), dtype))
        if kind.startswith("List"):
            found = [[tensor] * (1 if "Optional" in kind else 2) for tensor in found]
    elif kind in ("List[int]", "List[SymInt]"):
        found = _lists(name, size, rank, argument.N or spatial)
        if name in ("size", "shape") and re.search("view|reshape", operator):
            found.insert(0, [-1])
    elif kind in ("int", "SymInt"):
        sized = re.search(r"^[nNC]$|num_|size|steps|high", name)
        first = _INTEGERS.get(name, size if sized else 0 if "mode" in name else 1)
        found = [first, *(n for n in (0, 1, 2, size) if n != first)]
    else:
        by_type: dict[str, list[Any]] = {
            "bool": [True, False] if name.startswith("train") else [False, True],
            "float": [_FLOATS.get(name, 0.5), 2.0],
            "number": [0 if name in ("start", "min") else 2, 1, 0.5],
            "str": ["sum", "floor", "none", "add"] * (name != "filename"),
            "ScalarType": [torch.float32, torch.int64],
            "List[bool]": [[True] * (argument.N or 3), [True] * 2],
            "List[float]": [[2.0] * spatial],
            "List[number]": [[2, 2]],
        }
        found = by_type.get(kind, [])
    is_extra = kind == "List[float]" or name in ("dtype", "compute_mode", "divisor_override")
    return [None, *found] if optional and is_extra else [*found, *[None] * (optional or not found)]


def _tensors(name: str, size: int, rank: int, dtype: Any) -> list[Tensor]:
    full, row = (size,) * rank, (size,)
    if _INDEX.search(name):
        return [Tensor(row, torch.int64), Tensor(full, torch.int64), Tensor(full)]
    if name in ("mask", "condition"):
        return [Tensor(full, torch.bool), Tensor(full)]
    shapes = [row, full, (*full[1:], 1)] if _PER_CHANNEL.search(name) else [full, row, ()]
    shapes = [(*full[1:], rank - 2)] if name == "grid" else shapes
    return [Tensor(shape, dtype) for shape in dict.fromkeys(shapes)]


def _lists(name: str, size: int, rank: int, spatial: int) -> list[list[int]]:
    if name.startswith("dim"):
        return [[-1], list(range(rank))[::-1]]
    usual = {
        "kernel_size": [2] * spatial,
        "output_size": [size // 2] * spatial,
        "normalized_shape": [size],
        "size": [size] * rank,
        "shape": [size] * rank,
        "repeats": [2] * rank,
        "split_sizes": [size // 4, size - size // 4],
        "pad": [1, 1],
        "padding": [1] * spatial,
        "output_padding": [0] * spatial,
    }.get(name, [1] * spatial)
    others = [[1] * spatial, [size] * spatial, [size] * rank, [1] * rank, [size]]
    return [list(each) for each in dict.fromkeys(map(tuple, [usual, *others]))]
