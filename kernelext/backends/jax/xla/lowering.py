"""This module takes one program through XLA for one target. Equal programs share the work."""

import dataclasses
import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

import jax

from kernelext.backends.jax import devices as jax_devices
from kernelext.backends.jax import hooks
from kernelext.backends.jax.xla import apart, custom_calls, fusion, stablehlo
from kernelext.backends.jax.xla.direct import Compiled, compile_on, dumping, output_specs
from kernelext.backends.jax.xla.dumps import Dumps
from kernelext.backends.jax.xla.program import AbstractProgram
from kernelext.support import lowered as kept_on_disk
from kernelext.support import progress
from kernelext.support.caches import Recent
from kernelext.support.errors import Unavailable, first_line
from kernelext.targets import needs
from kernelext.targets.table import Target
from kernelext.worker import helper
from kernelext.worker.client import digest

T = TypeVar("T")

CODE_STAGES = {"cpu": ("llvm", "asm"), "cuda": ("llvm", "ptx")}
_PLUGIN = f"the CUDA plugin: {needs.GET_PLUGIN}"
_FILE = re.compile(r'(?<=loc\()"[^"]*"(?=:\d)')
_kept: "Recent[Lowering]" = Recent(8)


def lowering(program: AbstractProgram, target: Target) -> "Lowering":
    return _kept.get((program.key([]), target), lambda: Lowering(program, target))


def platform_of(target: Target) -> str:
    return "mps" if target.kind == "metal" else target.kind


def can_donate(target: Target) -> bool:
    return target.kind != "metal"


def obstacle(target: Target) -> str | None:
    """Return why there can be no optimized HLO for this target, or None."""
    if target.kind == "metal":
        return "JAX's Apple plugins compile StableHLO without showing their Metal source."
    if target.attached:
        return None
    if target.kind != "cuda":
        return f"XLA compiles for {target.name} only on that device, so its fusions aren't known."
    return f"XLA's fusions for {target.name} need {_PLUGIN}" if _lacks_plugin(target) else None


def _lacks_plugin(target: Target) -> bool:
    return target.kind == "cuda" and not needs.has_plugin()


class Lowering:
    def __init__(self, program: AbstractProgram, target: Target) -> None:
        self._program, self._target = program, target
        self._axes = program.placement.mesh.shape_tuple if program.placement else ()
        self._stages = CODE_STAGES.get(target.kind, ())
        name = f"{target.device_type}:0"
        self._attached = jax_devices.attached()[name] if target.attached else None

    def compile(self, lowered: Any) -> Any:
        """Compile for an attached device, set `stablehlo` and `compiled`, and return the result.

        Only text is kept, because `Out` keeps each trace, and JAX keeps an executable for as long
        as its lowered module lives.
        """
        if "stablehlo" not in vars(self):
            self.stablehlo = str(lowered.as_text(debug_info=True))
        vars(self).pop("_lowered", None)
        executable, self.compiled = self._compile_here(lowered, with_passes=False)
        return executable

    def _compile_here(self, lowered: Any, with_passes: bool) -> tuple[Any, Compiled]:
        with (
            self._program.as_traced(),
            dumping(self._program.options, self._stages, with_passes) as (folder, options, history),
            apart.compiling(),
        ):
            executable = lowered.compile(compiler_options=options)
            # `output_shardings` raises for a program that takes a Ref.
            specs = output_specs(executable.runtime_executable(), self._axes)
            dumps, log = Dumps(folder, self._stages), fusion.Log.read(folder)
        return executable, Compiled(executable.as_text(), dumps, specs, (), log, history)

    @cached_property
    def stablehlo(self) -> str:
        """Return StableHLO's text, with the locations that hold the tags."""
        return str(self._lowered.as_text(debug_info=True))

    @cached_property
    def custom_calls(self) -> list[custom_calls.Call]:
        text = self.stablehlo
        return self._slowly("Reading Pallas kernels", lambda: custom_calls.read(text))

    @cached_property
    def compiled(self) -> Compiled:
        """Return the optimized HLO, and the code that XLA generated from it."""
        run = partial(self.run_xla, with_passes=False)
        if obstacle(self._target) or (self._attached and self._target.card):
            return run()  # a real GPU picks its kernels by timing them, so they may vary
        program = self._program
        devices = [device.id for device in program.placement.devices] if program.placement else ()
        # A cell's file gets a new name after each restart, and no stage shows that name.
        text = _FILE.sub("", self.stablehlo)
        settings = repr((program.settings, program.options, self._axes, devices))
        # XLA reads `XLA_FLAGS` only once, so ask it which flags it has.
        flags = hooks.get_compile_options(1, 1).SerializeAsString()
        key = digest(text, self._target, settings, flags)
        return kept_on_disk.get(key, helper.environment, run)

    def run_xla(self, with_passes: bool) -> Compiled:
        """Compile the program anew. Dumping each pass is slow, so that is done only if asked."""
        if reason := obstacle(self._target):
            raise Unavailable(reason)
        placement, axes, options = self._program.placement, self._axes, self._program.options
        text = partial(self._slowly, "Lowering", partial(stablehlo.static, self.stablehlo))
        if not self._attached:
            progress.step(f"Compiling with XLA for {self._target.name}")
            result: Compiled = helper.call(
                "kernelext.backends.jax.helper.absent_device:compile_for",
                text(),
                self._target,
                axes,
                options,
                with_passes,
            )
            return result
        client = self._attached.device.client
        if placement and not any(device.client is client for device in placement.devices):
            count, devices = placement.mesh.size, client.devices()
            if len(devices) < count:
                fix = f" Before JAX starts, set `jax_num_cpu_devices` to {count}."
                raise Unavailable(
                    f"The cell is sharded over {count} devices, and JAX has {len(devices)} for "
                    f"{self._target.name}." + fix * (self._target.kind == "cpu")
                )
            work = partial(
                compile_on, text(), devices[:count], axes, self._stages, options, True, with_passes
            )
            return self._slowly("Compiling with XLA", work)
        lowered = self._lowered
        vars(self).pop("_lowered", None)  # JAX keeps an executable while this lives
        return self._slowly(
            "Compiling with XLA", partial(self._compile_here, lowered, with_passes)
        )[1]

    @cached_property
    def _lowered(self) -> Any:
        target = self._target
        platform, device_kind = platform_of(target), None
        if self._attached:
            platform = self._attached.platform
        elif target.card and target.kind != "metal":
            device_kind = target.card.arch if target.kind == "rocm" else target.card.name
        program = self._program
        if not (self._attached or can_donate(target)):
            program = dataclasses.replace(program, donated=())
        lower = partial(program.lower, platform, device_kind)
        return self._slowly(f"Lowering for {target.name}", lower)

    def _slowly(self, step: str, work: Callable[[], T]) -> T:
        """Do slow work as a step that can be interrupted, and explain a failure as Unavailable."""
        device = self._attached.device if self._attached else None

        def as_traced() -> T:
            with self._program.as_traced(), jax.default_device(device):
                return work()

        progress.step(step)
        try:
            return progress.interruptibly(as_traced)
        except Unavailable:
            raise
        except Exception as error:
            # Without the plugin, the module that JAX asks for a cuSPARSE call is None.
            module_is_none = isinstance(error, AttributeError) and error.obj is None
            if module_is_none and _lacks_plugin(self._target):
                message = f"A library call for {self._target.name} needs {_PLUGIN}"
                raise Unavailable(message) from error
            if "EmitPythonCallback" in str(error):
                raise Unavailable(
                    f"JAX has no host callbacks on {self._target.name}. Equinox's and Diffrax's "
                    "checks make some, unless EQX_ON_ERROR=nan is set before they are imported."
                ) from error
            raise Unavailable(f"{step} failed: {first_line(error)}") from error
