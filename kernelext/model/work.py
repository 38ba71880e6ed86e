"""This module describes what a kernel does, in the terms that decide its time on any card."""

from typing import Literal, NamedTuple

# What the multiplications are done in. "tf32" is float32 where the settings allow TF32.
Precision = Literal["float64", "float32", "tf32", "float16", "bfloat16", "float8", "int8"]
ITEM_BYTES = {"float64": 8, "float32": 4, "tf32": 4, "float16": 2, "bfloat16": 2}
ITEM_BYTES |= {"float8": 1, "int8": 1}


class Product(NamedTuple):
    """A Product multiplies `batch` pairs of matrices, each `m` by `k` and `k` by `n`."""

    batch: int
    m: int
    n: int
    k: int
    precision: Precision
    nbytes: int
    aligned: bool = True  # whether every row starts at a multiple of 16 bytes
    bias: bool = False  # whether a vector is added to each row of the result


class Convolution(NamedTuple):
    """A Convolution is one of a layer's three: its result, or one of its two gradients.

    The sizes are those of the forward convolution. A transposed layer's result is "data".
    """

    computes: Literal["result", "data", "weights"]
    batch: int
    channels_in: int
    channels_out: int
    groups: int
    image_in: tuple[int, ...]
    image_out: tuple[int, ...]
    window: tuple[int, ...]
    precision: Precision
    strided: bool = False
    channels_last: bool = False


class Attention(NamedTuple):
    """An Attention is one fused call, which never stores its scores."""

    kernel: Literal["flash", "efficient", "cudnn", "flex"]
    heads: int  # in the whole batch
    queries: int
    keys: int
    depth: int  # the size of a head
    precision: Precision
    nbytes: int
    causal: bool = False
    backward: bool = False


class Recurrence(NamedTuple):
    """A Recurrence is a chain of steps, each a product with the state and then the gates."""

    steps: int
    product: Product


class Sweep(NamedTuple):
    """A Sweep goes through arrays, and does little for each element."""

    nbytes: int  # the distinct bytes that it reads and writes
    pattern: Literal["pointwise", "rows", "windows"] = "pointwise"
    indexed: int = 0  # how often a library's kernel works out an element's place from its strides
    taps: int = 0  # how often it visits an element of a window
    operations: int = 0  # how many a generated kernel runs, in all of its threads
    rows: int = 0  # each has one block of threads
    threads: int = 0  # in that block
    trips: int = 0  # how often each thread waits for memory, one time after another
    reread: int = 0  # the bytes that the rows' later passes read again
    launches: int = 1


class Exchange(NamedTuple):
    """An Exchange is a collective, such as "all-reduce", on an array of `nbytes`."""

    collective: str
    nbytes: int
    devices: int
    per_machine: int | None = None  # how many of those are in this one's machine; None for all
    group: str = ""  # the name of the mesh's axis, if it is known
    cause: str = ""  # what it is for, if its origins don't say


Part = Product | Convolution | Attention | Recurrence | Sweep | Exchange


class Work(NamedTuple):
    """Work is all that one call makes the device do, in order."""

    parts: tuple[Part, ...]
    library: Literal["blas", "dnn"] | None = None  # the host takes longer to call one of these
    tensors: int = 0  # how many the host goes through, for a call that takes lists
    gap: str | None = None  # the call's name, if `parts` has only the bytes that it must move
    scratch: int = 0  # the bytes of the large arrays that a library makes and frees inside the call

    @property
    def exchange(self) -> Exchange | None:
        return next((part for part in self.parts if isinstance(part, Exchange)), None)


def precision_of(dtype: str, allows_tf32: bool) -> Precision | None:
    """Return what a dtype is multiplied in, or None if no card has a peak for it."""
    if dtype == "float32":
        return "tf32" if allows_tf32 else "float32"
    others: tuple[Precision, ...] = ("float64", "float16", "bfloat16", "float8", "int8")
    return next((each for each in others if dtype.startswith(each)), None)
