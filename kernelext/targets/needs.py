"""This module says what each target lacks here and how to get it, importing no framework."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kernelext.cell.framework import TITLES, is_installed
from kernelext.model import Device
from kernelext.model.run import Need, Support
from kernelext.targets.table import TARGETS

GET_PLUGIN = '%pip install "jax[cuda13]"'
_JAX_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin", "jax-rocm7-plugin")
_PACKAGES = ("jaxlib", *_JAX_PLUGINS, "triton", "kernelext")
_DRIVERS = {"NVIDIA": ("/dev/nvidiactl", "/dev/dxg"), "AMD": ("/dev/kfd",)}  # dxg is WSL's
_COMPILERS = ("g++", "clang++")
_ALL, _HLO = "everything", "hlo and below"


def targets(devices: Sequence[Device]) -> Iterator[Support]:
    for framework, title in TITLES.items():
        attached = {row.name.partition(":")[0] for row in devices if row.framework == framework}
        for name in (*TARGETS, "cuda"):
            needs: Iterable[Need] = [Need(_ALL, f"no {title}", f"%pip install {framework}")]
            if is_installed(framework):
                needs = (_of_jax if framework == "jax" else _of_torch)(name, attached)
            if (framework, name) != ("torch", "tpu"):
                yield Support(framework, name, tuple(needs))


def versions() -> Iterator[tuple[str, str]]:
    """Yield the version of each related package and program here, apart from the frameworks."""
    for package in _PACKAGES:
        if found := next(iter(importlib.metadata.distributions(name=package)), None):
            yield package, found.version
    for title, version in {"C++": _version(_compiler()), "objdump": _objdump()}.items():
        if version:
            yield title, version


def has_plugin() -> bool:
    return is_installed("jax_cuda12_plugin") or is_installed("jax_cuda13_plugin")


def _is_apple(name: str) -> bool:
    return name in TARGETS and TARGETS[name].kind == "metal"


def _of_torch(name: str, attached: set[str]) -> Iterator[Need]:
    if name == "cpu":
        if not _version(_compiler()):
            yield _a_compiler("kernels")
        yield from _headers()
    elif _is_apple(name):
        compilers = os.environ.get("CXX", "").split()[:1] or _COMPILERS
        if "mps" not in attached and not any(map(_version, compilers)):
            yield _a_compiler("emulation")
    elif name == "cuda" and "cuda" not in attached:
        yield _a_card("torch")
    elif not is_installed("triton"):
        yield _for_linux(
            "running" if name == "cuda" else "ttir and below", "Triton", "%pip install triton"
        )
    elif name == "cuda":  # Triton compiles a launcher in C
        if not any(map(_version, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
            yield Need("running", "no C compiler", _install("gcc"))
        yield from _headers()


def _of_jax(name: str, attached: set[str]) -> Iterator[Need]:
    if name == "cuda":
        if "cuda" not in attached:
            yield _a_card("jax")
    elif name == "cpu":
        if attached and "cpu" not in attached:
            yield Need(_ALL, "JAX_PLATFORMS lacks cpu")
        elif not _objdump():
            yield Need("asm", "no objdump", _install("binutils"))
    elif _is_apple(name):
        yield Need(_HLO, "no JAX plugin for Apple GPUs shows them")
    elif TARGETS[name].kind == "rocm":
        yield Need(_HLO, "they need the card itself, as the target cuda")
    elif name == "tpu":
        yield Need(_HLO, "kernelext doesn't run the TPU's compiler")
    elif not has_plugin():
        yield _for_linux(_HLO, "CUDA plugin", GET_PLUGIN)


def _a_card(framework: str) -> Need:
    """Say why the framework has no GPU: there is none, or this build can't use it."""
    make = next((m for m, files in _DRIVERS.items() if any(Path(f).exists() for f in files)), None)
    version = importlib.metadata.version(framework)
    if make is None:
        return Need(_ALL, "no NVIDIA or AMD card")
    if make == "AMD":
        command = '%pip install "jax[rocm7-local]"' if framework == "jax" else None
        return Need(_ALL, "no ROCm build that can start the card", command)
    if framework == "jax" and not has_plugin():
        return Need(_ALL, "no CUDA plugin", GET_PLUGIN)
    if version.endswith("+cpu"):
        command = f"%pip install --force-reinstall torch=={version.removesuffix('+cpu')}"
        return Need(_ALL, "a build without CUDA", command)
    return Need(_ALL, "the card is hidden from it, or the driver is too old")


def _a_compiler(part: str) -> Need:
    if found := next(filter(_version, _COMPILERS), None):
        return Need(part, "$CXX must name a compiler", f"CXX={found} jupyter lab")
    return Need(part, "no C++ compiler", _install("g++"))


def _headers() -> Iterator[Need]:
    """Check for Python.h, since Inductor and Triton load their kernels as Python extensions."""
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        yield Need("running", "no Python.h", _install(package))


def _for_linux(part: str, what: str, command: str) -> Need:
    if sys.platform == "linux":
        return Need(part, f"no {what}", command)
    return Need(part, f"no {what} for this system")


def _install(package: str) -> str:
    return "xcode-select --install" if sys.platform == "darwin" else f"apt install {package}"


def _compiler() -> str:
    """Return the C++ compiler that Inductor would use. Inductor allows no flags in $CXX."""
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def _objdump() -> str:
    return _version("objdump") or _version("llvm-objdump")


def _version(program: str) -> str:
    """Return a program's version, or "" if it doesn't run, as a Mac's stub for a tool won't."""
    if not shutil.which(program):
        return ""
    done = subprocess.run([program, "--version"], capture_output=True, text=True)
    return "" if done.returncode else done.stdout.strip().partition("\n")[0]
