"""This module lists the settings and random state of PyTorch's that follow a cell to an engine."""

import contextlib
import hashlib
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch import state as torch_state
from kernelext.features.engine.settings import Setting

# These describe a machine, so each keeps its own.
_LOCAL = ("threads", "default device", "cuda device")


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Prepare the engine for a cell whose modules stand in `sys.modules` only for a while."""
    # The notebook has no state for this machine's GPUs, so their seed follows from its CPU's.
    state = torch.get_rng_state()
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(int.from_bytes(hashlib.sha256(state.numpy()).digest()[:7]))
    _forget_imports()
    try:
        yield
    finally:
        _forget_imports()
        torch.clear_autocast_cache()  # The notebook's `autocast` block never ends here.
    generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    if any(each.get_offset() for each in generators):
        torch.rand((), device="cpu")  # so that the next cell gets another seed


def _forget_imports() -> None:
    if "torch._dynamo" in sys.modules and hooks.IMPORTED_MODULES:
        hooks.forget_imported_modules()


def _set_hooks(tables: list[dict[Any, Any]]) -> None:
    for table, wanted in zip(torch_state.global_hook_tables(), tables, strict=True):
        table.clear()
        table.update(wanted)


def _options(module: str) -> Setting:
    """Return the setting for a compiler's options. Only those that are plain values travel."""

    def read() -> dict[str, Any]:
        config = sys.modules.get(module)
        chosen = torch_state.overrides(config) if config and hooks.OPTIONS else {}
        plain = {k: v for k, v in chosen.items() if isinstance(v, bool | int | float | str)}
        return {name: value for name, value in plain.items() if not name.endswith("threads")}

    def write(chosen: dict[str, Any]) -> None:
        for name, value in chosen.items():
            setattr(pkgutil.resolve_name(module), name, value)

    return read, write


SETTINGS: dict[str, Setting] = {
    **{name: each for name, each in torch_state.switches().items() if name not in _LOCAL},
    "random": (
        lambda: torch.get_rng_state().numpy().tobytes(),
        lambda state: torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    ),
    "hooks": (lambda: [dict(table) for table in torch_state.global_hook_tables()], _set_hooks),
    # A new hook would replace an older one that has the same number.
    "next hook": torch_state.attribute(torch.utils.hooks.RemovableHandle, "next_id"),
}
ONE_WAY = {name: _options(f"torch._{name}.config") for name in ("dynamo", "inductor", "functorch")}
