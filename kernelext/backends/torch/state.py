"""This module saves and restores PyTorch's tensors, gradients, random streams and settings."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.cell import mapped_files
from kernelext.cell.reach import Found, Reach
from kernelext.support.garbage import instances

_CPU = torch.device("cpu")
Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and how to write it


@dataclass(frozen=True)
class _Saved:
    tensor: Any
    kind: type  # a lazy module changes its parameters' class
    data: Any  # an alias, which keeps the storage, shape and strides of that moment
    grad: Any
    is_leaf: bool
    requires_grad: bool
    version: int | None
    has_hooks: tuple[bool, ...]  # for each of `_hook_tables`


class Tensors:
    def __init__(self, reach: Reach) -> None:
        self.left_out: set[int] = set()  # the ids of those whose values the cell can't reach
        hooks.TENSORS.require()
        tensors: dict[int, Any] = {}
        reach.add([Found("a global hook", table) for table in global_hook_tables()])
        while new := [f.value for key, f in reach.arrays["torch"].items() if key not in tensors]:
            # A backward pass from a tensor made earlier writes gradients that no name leads to.
            behind = (t for each in _receivers_behind(new) for t in (each, each.grad))
            new += [tensor for tensor in behind if tensor is not None]
            tensors |= {id(tensor): tensor for tensor in new}
            # A hook may lead to more tensors, such as those of an optimizer that it steps.
            tables = (table for t in new for table in _hook_tables(t) if table is not None)
            reach.add([Found("a tensor's hook", table) for table in tables])
        with hooks.DisableTorchFunction():
            self._saved = [_remember(tensor) for tensor in tensors.values()]
        self._copies: list[tuple[Any, Any]] = []

    @functools.cached_property
    def _contents(self) -> list[Any]:
        with hooks._disable_current_modes():  # this is no work of the cell's
            return self._storages()

    def _storages(self) -> list[Any]:
        """List each storage once, so that views and tied weights aren't copied twice."""
        contents = {}
        reached = (saved for saved in self._saved if id(saved.tensor) not in self.left_out)
        for part in (part for saved in reached for part in _parts(saved.data)):
            if part.is_meta or part.numel() == 0:
                continue
            if part.layout == torch.strided and part.device.type != "lazy":
                storage = part.untyped_storage()
                as_bytes = torch.empty(0, dtype=torch.uint8, device=part.device).set_(storage)
                contents[storage._cdata] = as_bytes
            else:
                contents[id(part)] = part
        return list(contents.values())

    @functools.cached_property
    def _in_files(self) -> dict[int, Any]:
        """Return a file's bytes for each of the contents that equals them, by its id."""
        large = [t for t in self._contents if _is_bytes(t) and t.nbytes >= mapped_files.LEAST]
        if not large:
            return {}
        files = mapped_files.MappedFiles()
        with hooks._disable_current_modes():
            behind = ((t, files.behind(t.data_ptr(), t.nbytes)) for t in large)
            pairs = ((t, torch.from_numpy(found)) for t, found in behind if found is not None)
            return {id(t): found for t, found in pairs if _equal(t, found)}

    @property
    def nbytes(self) -> int:
        """Return the memory that `save_values` needs."""
        copied = (t for t in self._contents if id(t) not in self._in_files)
        return sum(t.nbytes for t in copied if t.layout == torch.strided)

    def save_values(self) -> None:
        with hooks._disable_current_modes():
            self._copies = [
                (t, self._in_files[id(t)] if id(t) in self._in_files else t.to("cpu", copy=True))
                for t in self._contents
            ]

    def changed(self) -> set[int]:
        """Return the ids of the tensors whose values aren't the saved ones.

        Versions don't tell all: neither `.data` nor batch norm's statistics moves them.
        """
        with hooks._disable_current_modes(), hooks.DisableTorchFunction():
            dense = ((now, saved) for now, saved in self._copies if now.layout == torch.strided)
            written = {_memory(now) for now, saved in dense if not _equal(now, saved)}
            return {
                id(each.tensor)
                for each in self._saved
                if not written.isdisjoint(map(_memory, _parts(each.data)))
                or _geometry_differs(each)
            }

    def restore(self, sparing: set[int]) -> None:
        entries = [entry for entry in self._saved if id(entry.tensor) not in sparing]
        with torch.inference_mode(False), torch.no_grad(), hooks.DisableTorchFunction():
            for contents, saved in self._copies:
                # Memory that the cell only read may be a read-only mapping of a weights file.
                if not (_is_bytes(contents) and _equal(contents, saved)):
                    contents.copy_(saved)
            for entry in entries:
                _restore(entry)
            for entry in entries:  # last, when every gradient has its shape back
                has_grad = entry.tensor.is_leaf or entry.tensor.retains_grad
                if has_grad and entry.tensor.grad is not entry.grad:
                    entry.tensor.grad = entry.grad


def version(tensor: Any) -> int | None:
    """Return the count of writes to a tensor, or None for an inference tensor, which has none."""
    return None if tensor.is_inference() else int(tensor._version)


def _is_bytes(contents: Any) -> bool:
    return bool(contents.is_cpu and contents.layout == torch.strided)


def _equal(now: Any, saved: Any) -> bool:
    """Compare two storages' bytes. Taking eight at a time is four times as quick."""
    if not _is_bytes(now) or now.shape != saved.shape:
        return bool(torch.equal(now.cpu(), saved))
    whole = len(now) // 8 * 8
    words = (each[:whole].view(torch.int64) for each in (now, saved))
    return bool(torch.equal(*words) and torch.equal(now[whole:], saved[whole:]))


def _remember(tensor: Any) -> _Saved:
    return _Saved(
        tensor,
        type(tensor),
        tensor.data,
        tensor.grad if tensor.is_leaf or tensor.retains_grad else None,
        tensor.is_leaf,
        tensor.requires_grad,
        version(tensor),
        tuple(table is not None for table in _hook_tables(tensor)),
    )


def _hook_tables(tensor: Any) -> tuple[Any, ...]:
    with hooks.DisableTorchFunction():
        return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def global_hook_tables() -> list[Any]:
    """Return the dictionaries of the hooks that every module or optimizer calls."""
    modules = (torch.nn.modules.module, sys.modules["torch.optim.optimizer"])
    named = (pair for module in modules for pair in vars(module).items())
    return [
        table for name, table in named if name.startswith("_global_") and isinstance(table, dict)
    ]


def _restore(saved: _Saved) -> None:
    tensor = saved.tensor
    tensor.__class__ = torch.Tensor if torch.nn.parameter.is_lazy(tensor) else type(tensor)
    if saved.is_leaf and not tensor.is_leaf and not tensor._is_view():
        tensor.detach_()
    if tensor.layout != torch.strided or _geometry_differs(saved):
        tensor.data = saved.data
    if tensor.is_leaf and tensor.requires_grad != saved.requires_grad:
        tensor.requires_grad_(saved.requires_grad)
    for had_table, table in zip(saved.has_hooks, _hook_tables(tensor), strict=True):
        if table and not had_table:  # the Reach restores the others
            table.clear()
    # With a changed version, a `backward()` that the user has yet to call would refuse to run.
    if saved.version is not None and tensor._version != saved.version:
        hooks._unsafe_set_version_counter([tensor], [saved.version])
    tensor.__class__ = saved.kind


def _memory(tensor: Any) -> int:
    is_dense = tensor.layout == torch.strided and tensor.device.type != "lazy"
    return int(tensor.untyped_storage()._cdata) if is_dense else id(tensor)


def _geometry_differs(saved: _Saved) -> bool:
    is_dense = saved.tensor.layout == torch.strided
    return is_dense and _geometry(saved.tensor) != _geometry(saved.data)


def _geometry(tensor: Any) -> tuple[Any, ...]:
    if tensor.is_nested or tensor.device.type == "lazy":
        return ()
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _parts(tensor: Any) -> Iterator[Any]:
    """Yield the plain tensors that hold a tensor subclass's data."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from _parts(inner)
    else:
        yield tensor


def _receivers_behind(tensors: Iterable[Any]) -> Iterator[Any]:
    pending = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            yield node.variable
        new = {parent for parent, _ in node.next_functions if parent is not None} - seen
        seen |= new
        pending += new
    # The graph doesn't say which of its tensors were asked to retain their gradients.
    for value in instances(torch.Tensor) if seen else ():
        if value.retains_grad and value.grad_fn in seen:
            yield value


def settings(reach: Reach) -> Iterator[Callable[[], object]]:
    """Yield a function for each setting and random stream, which puts it back if it changed."""
    for read, write in _settings():
        yield functools.partial(_put_back, read, write, read())
    generators = [torch.default_generator]
    generators += [f.value for f in reach.objects.values() if type(f.value) is torch.Generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    elif hooks.SEEDS:
        yield _before_cuda_starts()
    for generator in generators:
        yield functools.partial(generator.set_state, generator.get_state())
    if torch.backends.mps.is_available():
        yield functools.partial(torch.mps.set_rng_state, torch.mps.get_rng_state())


def _before_cuda_starts() -> Callable[[], None]:
    """Save CUDA's random state while it is only notes, which `manual_seed` leaves for its start."""
    tracker, queue = hooks._lazy_seed_tracker, hooks._queued_calls
    seeds, queued = dict(vars(tracker)), list(queue)
    # Of the queue's calls only `set_rng_state` is about random numbers. Seeds run after them.
    notes = [call for call, _ in queued if "rng_state" in repr(call)]
    notes += [note[0] for note in tracker.get_calls() if note]

    def restore() -> None:
        vars(tracker).update(seeds)
        if torch.cuda.is_initialized():  # the cell has started it, so do as that start would have
            for generator in torch.cuda.default_generators:
                generator.seed()
            for call in notes:
                call()
        else:
            added = queue[len(queued) :]
            queue[len(queued) :] = [each for each in added if "rng_state" not in repr(each[0])]

    return restore


def _put_back(read: Callable[[], Any], write: Callable[[Any], object], saved: Any) -> None:
    if read() != saved:
        write(saved)


def attribute(owner: Any, name: str) -> Setting:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def switches() -> dict[str, Setting]:
    """Return PyTorch's global settings by name, in an order in which they can be written."""
    backends, cudnn, cuda = torch.backends, torch.backends.cudnn, torch.backends.cuda
    found: dict[str, Setting] = {
        "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "default device": (
            torch.get_default_device,
            lambda d: torch.set_default_device(None if d == _CPU else d),
        ),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled,
            torch.use_deterministic_algorithms,
        ),
        "matmul": (matmul_precision, lambda p: p and torch.set_float32_matmul_precision(p)),
        "cudnn tf32": (_cudnn_tf32, _set_cudnn_tf32),
        "mkldnn": attribute(backends.mkldnn, "enabled"),
    }
    for name in ("benchmark", "deterministic", "enabled"):
        found[f"cudnn {name}"] = attribute(cudnn, name)
    owners = (backends, cuda.matmul, backends.mkldnn.matmul, cudnn, cudnn.conv, cudnn.rnn)
    for number, owner in enumerate(owners):
        found[f"precision {number}"] = attribute(owner, "fp32_precision")
    for name in ("flash", "mem_efficient", "math", "cudnn"):
        found[name] = getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")
    for name in ("fp16", "bf16"):
        found[name] = attribute(cuda.matmul, f"allow_{name}_reduced_precision_reduction")
    found["accumulation"] = attribute(cuda.matmul, "allow_fp16_accumulation")
    if torch.cuda.is_initialized():
        found["cuda device"] = torch.cuda.current_device, torch.cuda.set_device
    if hooks.PRINTING:
        printing = vars(hooks.PRINT_OPTS)
        found["printing"] = printing.copy, lambda saved: (printing.clear(), printing.update(saved))
    for device in ("cpu", "cuda", "mps"):
        found[f"{device} autocast"] = (
            functools.partial(torch.is_autocast_enabled, device),
            functools.partial(torch.set_autocast_enabled, device),
        )
        found[f"{device} autocast dtype"] = (
            functools.partial(torch.get_autocast_dtype, device),
            functools.partial(torch.set_autocast_dtype, device),
        )
    return found


def _settings() -> Iterator[Setting]:
    yield from switches().values()
    for name in ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config"):
        if (config := sys.modules.get(name)) and hooks.OPTIONS:
            yield functools.partial(overrides, config), functools.partial(_set_overrides, config)


def matmul_precision() -> str | None:
    try:
        return str(torch.get_float32_matmul_precision())
    except RuntimeError:  # torch won't say once the newer `fp32_precision` settings are in use
        return None


def _cudnn_tf32() -> bool | None:
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # as above
        return None


def _set_cudnn_tf32(allowed: bool | None) -> None:
    if allowed is not None:
        torch.backends.cudnn.allow_tf32 = allowed


def overrides(config: Any) -> dict[str, Any]:
    """Return the values that were assigned in one of the compiler's configuration modules."""
    return {name: getattr(config, name) for name in config._config if not config._is_default(name)}


def _set_overrides(config: Any, saved: dict[str, Any]) -> None:
    for name in overrides(config).keys() - saved.keys():
        setattr(config, name, config._config[name].default)
    for name, value in saved.items():
        setattr(config, name, value)
