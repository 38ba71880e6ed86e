"""This module answers a cell's questions about its device as the target would.

JAX's default devices stay in use, so that `device_put` and meshes work. While the cell is staged,
they describe themselves as the target to all but JAX's own code.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from kernelext.backends.jax import devices, hooks, pallas
from kernelext.cell.program import Program
from kernelext.model import Finding
from kernelext.support.errors import at_line
from kernelext.targets.table import Target

_PLATFORMS = {"cuda": "gpu", "rocm": "gpu", "metal": "mps"}
_NAMES = {"cuda": ("gpu", "cuda"), "rocm": ("gpu", "rocm"), "metal": ("gpu", "mps", "metal")}
_TPU_GENERATION = "TPU v5 lite"  # Pallas refuses a TPU of no generation, so it is told a common one
_CUDNN_VERSION = 91200  # the oldest that JAX's CUDA 13 plugin runs with


def answer(question: str, target: Target) -> Any:
    """Return the target's value of an attribute, or None. "has NAME" asks for a back end."""
    kind, card = target.kind, target.card
    if question.startswith("has "):
        return question.removeprefix("has ").lower() in _NAMES.get(kind, (kind,))
    answers: dict[str, Any] = {
        "platform": _PLATFORMS.get(kind, kind),
        "platform_version": "mps" if kind == "metal" else kind,
        "device_kind": "cpu" if kind == "cpu" else target.title,
    }
    if kind == "tpu":
        answers["num_cores"] = 1
    if card and kind in ("cuda", "rocm"):
        capability = "{}.{}".format(*card.capability) if kind == "cuda" else card.arch
        answers |= {"compute_capability": capability, "core_count": card.cores}
    return answers.get(question)


class Questions:
    """Questions holds what a cell asked about its device, each with the first line that did."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: dict[str, int | None] = {}
        self.findings: list[Finding] = []

    def differing(self, other: Target) -> list[int | None]:
        """Return the lines at which another target would have answered otherwise."""
        asked = self.lines.items()
        return [line for q, line in asked if answer(q, other) != answer(q, self.target)]


class _Answering:
    def __init__(self, questions: Questions, program: Program) -> None:
        self._questions, self._target, self._program = questions, questions.target, program
        self._thread, self._client = threading.get_ident(), hooks.get_backend()
        self._kind = devices.kind_of(self._client.platform)
        self._pretends = not (self._target.attached and self._kind == self._target.device_type)

    def _line(self, anyone: bool = False) -> tuple[bool, int | None]:
        """Return whether the cell is asking, and from which line. JAX needs the truth itself."""
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__") in (__name__, *hooks.RELAYS):
            frame = frame.f_back
        caller = str(frame.f_globals.get("__name__"))
        is_jax = caller.startswith(hooks.INSIDE) and not caller.startswith(hooks.ASKS_FOR_THE_CELL)
        is_jax |= caller == pallas.__name__  # it runs the cell's kernels, on the real CPU
        if threading.get_ident() != self._thread or (is_jax and not anyone):
            return False, None
        while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
            if frame.f_code.co_filename == self._program.filename:
                return True, frame.f_lineno
            frame = frame.f_back
        # A module that is being imported would keep the answer for the rest of the notebook's life.
        return frame is None, None

    def _is_told(self, question: str, anyone: bool = False) -> bool:
        """Note the cell's question, and say whether it is to get the target's answer."""
        is_asking, line = self._line(anyone)
        if is_asking:
            self._questions.lines.setdefault(question, line)
        return is_asking and self._pretends

    def _is_ours(self, thing: Any) -> bool:
        return getattr(thing, "client", thing) is self._client

    def attribute(self, name: str, original: Any) -> property:
        def get(thing: Any) -> Any:
            if not (self._is_ours(thing) and self._is_told(name)):
                value = original and original.__get__(thing)
            else:
                value = answer(name, self._target)
                asker = str(sys._getframe(1).f_globals.get("__name__"))
                if value == "TPU" and asker.startswith(hooks.NEEDS_A_GENERATION):
                    value = _TPU_GENERATION
            if value is None:  # a device then looks among its optional attributes
                raise AttributeError(name)
            return value

        return property(get)

    def text(self, original: Any, device: Any) -> str:
        if not (self._is_ours(device) and self._is_told("platform_version")):
            return str(original(device))
        name = answer("platform_version", self._target)
        is_repr = original.__name__ == "__repr__"
        return f"{name.title()}Device(id={device.id})" if is_repr else f"{name}:{device.id}"

    def memory_stats(self, original: Any, device: Any) -> Any:
        is_asking, line = self._line()
        if is_asking and self._pretends and self._is_ours(device):
            raise at_line(line, f"memory_stats() needs the real {self._target.name}.")
        return original(device)

    def backend(self, original: Any, platform: Any = None) -> Any:
        if platform == "cpu" and self._pretends and self._kind == "cpu":
            is_asking, line = self._line()
            message = (
                f"JAX's CPU stands in for {self._target.name} here, so the cell can't tell them "
                f"apart, and work that it puts on the CPU is shown as {self._target.name}'s."
            )
            self._questions.findings += [Finding("approximate", line, message)] * is_asking
        elif isinstance(platform, str) and platform != "cpu":
            is_told = self._is_told(
                f"has {platform}", anyone=True
            )  # JAX asks for jit(backend="gpu")
            if is_told and answer(f"has {platform}", self._target):
                return self._client
        return original(platform)

    def export_platform(self, original: Any) -> Any:
        is_told = self._is_told("platform_version", anyone=True)
        return answer("platform_version", self._target) if is_told else original()

    def cudnn_version(self, original: Any) -> Any:
        """Stand in for the library. A target without cuDNN refuses the call when it is lowered."""
        return _CUDNN_VERSION if self._pretends and not hooks.cuda_versions else original()


@contextlib.contextmanager
def answering(questions: Questions, program: Program) -> Iterator[None]:
    """Let the cell see the target for the length of the block, and note what it asks."""
    group = hooks.AS_TARGET
    if missing := group.findings():
        questions.findings += missing
        yield
        return
    cell = _Answering(questions, program)
    properties = {name: getattr(hooks, name) for name in hooks.DEVICE_PROPERTIES}
    with contextlib.ExitStack() as stack:
        for cached in (hooks.get_backend, hooks.local_devices):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        answers = {name: cell.attribute(name.split(".")[1], p) for name, p in properties.items()}
        stack.enter_context(group.replacing(answers))
        for name in ("compute_capability", "core_count", "num_cores"):
            stack.enter_context(group.adding("Device", name, cell.attribute(name, None)))
        wrappers = {
            "Device.__repr__": cell.text,
            "Device.__str__": cell.text,
            "Device.memory_stats": cell.memory_stats,
            "get_backend": cell.backend,
            "_get_backend_uncached": cell.backend,  # for whoever has imported `get_backend`
            "default_export_platform": cell.export_platform,
            "check_cudnn_version": cell.cudnn_version,
        }
        stack.enter_context(group.wrapping(wrappers))
        yield
