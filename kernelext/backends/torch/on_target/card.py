"""This module answers what code asks of `torch.cuda` and `torch.mps`, as the target would."""

import contextlib
import functools
import importlib.util
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target.values import NoValues
from kernelext.support.users_code import is_users
from kernelext.targets.card import Card
from kernelext.targets.table import Target

Asked = Callable[[str], None]  # it is told whether an answer follows the "card" or only its "kind"

# These parts of PyTorch ask on behalf of the cell or of a code generator. The others would go on
# to use the driver, so they are told the truth.
_TOLD = re.compile(
    r"torch\.(amp|nn|utils\._triton|_dynamo\.variables\.(torch|functions)$"
    r"|_inductor(?!\.(fx_passes|compile_fx|runtime\.bench)))"
)
_RELAYS = re.compile(r"torch\.(cuda|mps|accelerator|backends)\b|kernelext\.")
_DEVICE_WORDS = re.compile(r"cuda|hip|mps|gpu|rocm|DeviceProperties|interface_for_device", re.I)
_PREDICATE = re.compile(r"_?(is|has)_")
_INDUCTORS = re.compile(
    r"torch\._inductor\.(utils|runtime\.(hints|triton_heuristics)|codegen\.triton|kernel\.conv)$"
)

IS_ROCM_BUILD = bool(torch.version.hip)

_scanned: set[str] = set()
_caches: list[Any] = []


@contextlib.contextmanager
def answering(target: Target, asked: Asked = lambda scope: None) -> Iterator[None]:
    """Answer this thread's questions about devices for the length of a `with` block."""
    threads = [threading.get_ident()]

    def answer(name: str, scope: str, value: Any) -> Any:
        honest = getattr(hooks, name)

        def answered(*args: Any, **kwargs: Any) -> Any:
            asker = _asker()
            is_fooled = not name.endswith("available") or _is_told(asker)
            if threading.get_ident() not in threads or asker is None or not is_fooled:
                return honest(*args, **kwargs)
            if scope and not re.match(r"torch\.(?!_dynamo\.variables)", asker):
                asked(scope)
            return value(*args, **kwargs) if callable(value) else value

        answered.cache_clear = lambda: None  # type: ignore[attr-defined]
        answered._dynamo_marked_constant = True  # type: ignore[attr-defined]
        return answered

    hooks.CARD.require()
    hooks.get_torch_obj_rule_map()  # Dynamo must learn the real functions, as it keeps them
    answers = {name: answer(name, *entry) for name, entry in _answers(target).items()}
    with contextlib.ExitStack() as stack:
        stack.callback(_forget)
        stack.callback(threads.clear)  # a module that was imported meanwhile may keep an answer
        _forget()
        stack.enter_context(hooks.CARD.replacing(answers | _without_streams()))
        if target.device_type == "cuda" and target.card:
            for patch in _build(target.card):
                stack.enter_context(patch)
        yield


def _asker() -> str | None:
    """Return the module whose code asks, or None during an import, whose answer would be kept."""
    frame, name = sys._getframe(1), None
    while frame.f_back:
        frame = frame.f_back
        module = frame.f_globals.get("__name__", "")
        if module.startswith("importlib."):
            return None
        name = name or (None if _RELAYS.match(module) else module)
        if module.startswith("kernelext.") and name:
            break
    return name or ""


def _is_told(asker: str | None) -> bool:
    return asker is not None and (not asker.startswith("torch.") or bool(_TOLD.match(asker)))


def _answers(target: Target) -> dict[str, tuple[str, Any]]:
    """Return each function's answer, and whether that depends on the card or only on its kind."""
    card, is_cuda, is_mps = target.card, target.device_type == "cuda", target.kind == "metal"
    state = functools.partial(torch.zeros, 16, dtype=torch.uint8, device="cpu")
    answers: dict[str, tuple[str, Any]] = {
        "cuda_available": ("kind", is_cuda),
        "mps_available": ("kind", is_mps),
        "mps_module_available": ("kind", is_mps),
        "mps_built": ("kind", is_mps),
        "device_count": ("kind", int(is_cuda)),
        "mps_count": ("kind", int(is_mps)),
        "current_device": ("", 0),
        "_exchange_device": ("", 0),
        "_maybe_exchange_device": ("", 0),
        "is_current_stream_capturing": ("", False),
        "get_rng_state": ("", lambda *args, **kwargs: state()),
        "mps_get_rng_state": ("", lambda *args, **kwargs: state()),
    }
    idle = "set_device synchronize set_rng_state reset_peak_memory_stats range_push range_pop"
    idle += " mps_synchronize mps_empty_cache mps_set_rng_state"
    answers |= dict.fromkeys(idle.split(), ("", None))
    answers["mem_get_info"] = "", _needs("the card's free memory")
    if card and is_cuda:
        has_bfloat16 = card.capability >= (8, 0)
        answers |= {
            "get_device_properties": ("card", properties(card)),
            "get_device_capability": ("card", card.capability),
            "get_device_name": ("card", card.name),
            # An older card emulates it, which torch counts unless it is told not to.
            "is_bf16_supported": (
                "card",
                lambda including_emulation=True: has_bfloat16 or including_emulation,
            ),
        }
    elif card:
        answers |= {"get_core_count": ("card", card.cores), "is_macos_or_newer": ("", True)}
    return answers


def properties(card: Card) -> Any:
    major, minor = card.capability
    is_amd = card.arch.startswith("gfx")
    transfers = 4 if is_amd else 2  # in each cycle of the memory's clock, as the driver reports it
    return types.SimpleNamespace(
        clock_rate=round(card.gigahertz * 1e6),  # both clocks are in kHz
        memory_clock_rate=card.gigabytes_per_second * 8 * 10**6 // (transfers * card.bus_bits or 1),
        memory_bus_width=card.bus_bits,
        name=card.name,
        major=major,
        minor=minor,
        gcnArchName=card.arch if is_amd else card.name,
        multi_processor_count=card.cores,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=card.threads_per_core,
        max_threads_per_block=1024,
        warp_size=card.warp_size,
        shared_memory_per_block=card.shared_bytes if is_amd else 48 * 1024,
        shared_memory_per_block_optin=card.shared_bytes,
        shared_memory_per_multiprocessor=card.shared_bytes,
        L2_cache_size=card.l2_bytes,
        total_memory=card.memory_bytes,
    )


def _needs(what: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NoValues(f"this needs {what}, which only the real device has")

    return refuse


class _Stream:
    """This stands for a stream or an event. They only order work, so it does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> "_Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        return event or _Stream()

    def query(self) -> bool:
        return True

    record = wait = wait_event = wait_stream = synchronize = __init__
    elapsed_time = _needs("the time between two events")


def _without_streams() -> dict[str, Any]:
    return dict.fromkeys(("Stream", "Event", "stream", "current_stream", "default_stream"), _Stream)


def _build(card: Card) -> Iterator[Any]:
    """Yield the patches that make this look like PyTorch's build for the card's maker."""
    is_amd = card.arch.startswith("gfx")
    if is_amd != IS_ROCM_BUILD:
        hooks.INDUCTOR.require()  # its modules note the build when they are imported
    yield hooks.CARD.replacing(
        {
            "hip": (torch.version.hip or "7.0.0") if is_amd else None,
            "cuda": None if is_amd else torch.version.cuda or "13.0",
        }
    )
    if importlib.util.find_spec("triton"):
        import triton
        from triton.backends.compiler import GPUTarget

        # torch asks Triton's driver, to learn which arguments a hand-written kernel writes to.
        gpu = GPUTarget(*card.for_triton)
        driver = types.SimpleNamespace(
            get_current_target=lambda: gpu,
            get_benchmarker=lambda: None,
            get_current_device=lambda: 0,
            get_active_torch_device=lambda: torch.device("cuda", 0),
        )
        yield mock.patch.object(triton.runtime.driver, "_active", driver)


def _forget() -> None:
    """Clear what libraries remember about the device, such as `is_torch_cuda_available()`."""
    for name in sys.modules.keys() - _scanned:
        _scanned.add(name)
        module = sys.modules.get(name)
        for value in list(vars(module).values()) if type(module) is types.ModuleType else ():
            if type(value) is functools._lru_cache_wrapper and _is_about_devices(value, name):
                _caches.append(value)
    if hints := sys.modules.get("torch._inductor.runtime.hints"):
        hints.DeviceProperties.create.cache_clear()
    for cache in _caches:
        cache.cache_clear()


def _is_about_devices(cache: Any, module: str) -> bool:
    code = getattr(cache.__wrapped__, "__code__", None)
    if code is None or is_users(code.co_filename):
        return False
    is_question = _PREDICATE.match(code.co_name) or _INDUCTORS.match(module)
    return bool(is_question and any(map(_DEVICE_WORDS.search, code.co_names)))
