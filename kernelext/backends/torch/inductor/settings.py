"""This module carries the settings that decide what Inductor generates to the helper process."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import attention

from kernelext.backends.torch import hooks, work
from kernelext.backends.torch.on_target.attention_rules import has_users_order
from kernelext.backends.torch.state import matmul_precision, overrides

_PLAIN = (bool, int, float, str, type(None))
# These run or time real kernels, or need the weights' values.
_NEED_A_RUN = (
    *("benchmark_fusion", "benchmark_kernel", "freezing", "cpp_wrapper"),
    "triton.autotune_at_compile_time",
)
AUTOTUNING = ("max_autotune", "max_autotune_gemm", "max_autotune_pointwise")
_FOR_SHOWING = {
    "fx_graph_cache": False,  # a hit would skip code generation
    "fx_graph_remote_cache": False,
    "compile_threads": 1,
    "trace.enabled": False,
    "triton.cudagraphs": False,
    "cpp.vec_isa_ok": True,  # skips seconds of test compilations
}


@dataclass(frozen=True)
class Settings:
    grad_enabled: bool
    autocast: dict[str, Any]  # the dtype, by device type
    default_dtype: Any
    deterministic: bool
    threads: int
    matmul_precision: str | None
    tf32: tuple[str, ...]  # the kinds of operator that may use it
    attention: tuple[str, ...]
    is_attention_ordered: bool
    inductor: dict[str, Any]
    functorch: dict[str, Any]
    left_out: tuple[str, ...]  # Inductor's options that can't be honoured
    headers: str  # torch's precompiled ones, which hold nothing of a cell and take seconds to make

    @classmethod
    def now(cls) -> "Settings":
        config = hooks.inductor_config
        left_out = [name for name in _NEED_A_RUN if getattr(config, name, False)]
        assigned = overrides(config) if hooks.OPTIONS else {}
        left_out += [name for name, value in assigned.items() if not _is_data(value)]
        devices = [d for d in ("cpu", "cuda", "mps") if torch.is_autocast_enabled(d)]
        is_ordered = has_users_order()
        return cls(
            torch.is_grad_enabled(),
            {device: torch.get_autocast_dtype(device) for device in devices},
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            torch.get_num_threads(),
            matmul_precision(),
            work.with_tf32(),
            tuple(backend.name for backend in hooks._cur_sdpa_kernel_backends(is_ordered)),
            is_ordered,
            _values(config) | dict.fromkeys(_NEED_A_RUN, False),
            _values(hooks.functorch_config),
            tuple(left_out),
            f"{hooks.default_cache_dir()}/precompiled_headers",
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Apply all but `modes` in the helper process. Some stay set until the next request."""
        headers = {"_HEADER_DIR": self.headers, "_HEADER_LOCK_DIR": f"{self.headers}/locks"}
        torch.set_default_dtype(self.default_dtype)
        torch.set_num_threads(self.threads)
        implied = "high" if "matmul" in self.tf32 else "highest"
        torch.set_float32_matmul_precision(self.matmul_precision or implied)
        if self.deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(self.deterministic)
        with (
            work.assuming_tf32(self.tf32),
            hooks.HEADERS.replacing(headers),
            hooks.HEADERS.wrapping({"VecISA.check_build": self._can_build}),
            _patched(hooks.inductor_config, self.inductor),
            _patched(hooks.functorch_config, self.functorch),
        ):
            yield

    def _can_build(self, try_building: Any, instructions: Any, code: str) -> bool:
        """Remember the vector instructions that the compiler knows, as asking takes seconds."""
        tools = hooks._get_isa_dry_compile_fingerprint(instructions.build_arch_flags())
        mark = Path(self.headers, "builds", hashlib.sha256((tools + code).encode()).hexdigest())
        if os.path.exists(mark):  # noqa: PTH110 - Path's raises if the folder is another user's
            return True
        if built := bool(try_building(instructions, code)):
            with contextlib.suppress(OSError):  # the next helper process then asks again
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        return built

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Apply the settings that a `with` statement sets, which eager PyTorch follows too."""
        backends = [getattr(attention.SDPBackend, name) for name in self.attention]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            stack.enter_context(attention.sdpa_kernel(backends, self.is_attention_ordered))
            for device, dtype in self.autocast.items():  # which `autocast.applied_to` redirects
                stack.enter_context(torch.autocast(device, dtype))
            yield


@contextlib.contextmanager
def for_showing(backward: bool) -> Iterator[None]:
    """Turn off the caches, and have the backward graph lowered at once instead of on first use."""
    with (
        hooks.inductor_config.patch(_FOR_SHOWING),
        hooks.functorch_config.patch(
            enable_autograd_cache=False, force_non_lazy_backward_lowering=backward
        ),
    ):
        yield


def _values(config: Any) -> dict[str, Any]:
    # Not just the overrides: defaults come from environment variables, as they were at import.
    values = {name: value for name, value in config.get_config_copy().items() if _is_data(value)}
    return dict(sorted(values.items()))


def _is_data(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_data, value.items()))
    return all(map(_is_data, value)) if type(value) in (list, tuple) else type(value) in _PLAIN


def _patched(config: Any, values: dict[str, Any]) -> Any:
    now = config.get_config_copy()
    return config.patch({name: v for name, v in values.items() if name in now and now[name] != v})
