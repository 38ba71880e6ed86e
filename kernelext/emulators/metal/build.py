"""This module compiles Metal text with the system's C++ compiler."""

import errno
import functools
import hashlib
import importlib.metadata
import os
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from kernelext.emulators.metal import cache, diagnostics, translate
from kernelext.emulators.metal.translate import FILENAME, Signature
from kernelext.support.errors import Unavailable

_GET_COMPILER = "xcode-select --install" if sys.platform == "darwin" else "apt install g++"
_HERE = Path(__file__).parent
_COMMON = ["-std=c++20", "-w", "-fPIC", "-fno-strict-aliasing", "-fdiagnostics-color=never"]
_KERNEL = [
    *("-O1", "-gdwarf-4", "-fwrapv", "-fsigned-char", "-ffp-contract=off", "-fno-math-errno"),
    *("-fno-exceptions", "-fno-rtti", "-fvisibility=hidden", "-fno-finite-loops"),
    *("-fno-optimize-sibling-calls", "-fno-stack-protector", "-fstack-clash-protection"),
    # The sanitizers are wanted only for the calls that they insert, which runtime/memory.h defines.
    "-fsanitize=thread,integer-divide-by-zero,return,alignment",
]
_GCC = ["-fsanitize=bounds-strict", "--param=tsan-instrument-func-entry-exit=0", "-fno-plt"]
_CLANG = ["-fsanitize=array-bounds", "-Wno-c++11-narrowing"]
_CLANG += ["-fno-strict-float-cast-overflow"]  # a NaN then converts to 0, as in Metal
_LLVM = ["-tsan-instrument-func-entry-exit=0", "-tsan-instrument-read-before-write"]
# These stop LLVM from merging code from two branches, which would lose its line.
_LLVM += ["-simplifycfg-sink-common=0", "-simplifycfg-hoist-common=0", "-enable-tail-merge=0"]
_CLANG += [word for option in _LLVM for word in ("-mllvm", option)]
_LINK = ["-shared", *["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")]
_STUBS = ["array", "atomic", "common", "compute", "geometric", "integer", "limits", "math"]
_STUBS += ["numeric", "relational", "simdgroup", "simdgroup_matrix", "stdlib", "type_traits"]
_NO_ROOM = {f": {os.strerror(code)}": code for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)}
_NO_ROOM[str(signal.strsignal(signal.SIGXFSZ)).partition(":")[0]] = errno.EFBIG  # `ulimit -f`
_STANDARD_HEADER = re.compile(r"^[ \t]*#\s*include\s*<(metal_\w+|simd/simd\.h)>", re.MULTILINE)


def toolchain() -> "Toolchain":
    """Find the compiler. Requests carry it, as the helper process's environment never changes."""
    named = os.environ.get("CXX", "").strip()  # as Inductor reads it
    for program, *flags in [shlex.split(named)] if named else [["g++"], ["clang++"], ["c++"]]:
        if found := shutil.which(program):
            return Toolchain((str(Path(found).absolute()), *flags), cache.location())
    raise Unavailable(
        f"Emulating Metal needs a C++ compiler, and there is no {named or 'g++ or clang++'} here. "
        f"Install one ({_GET_COMPILER}), or name it in $CXX."
    )


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    cache: Path

    def runtime(self) -> Path:
        def make(folder: Path) -> None:
            source = _HERE / "runtime" / "runtime.cpp"
            self.run("-O2", "-fcf-protection=none", source, *_LINK, "-pthread", "-ldl", cwd=folder)

        return cache.entry(self.cache, _identity(self), make, "a.out") / "a.out"

    def kernels(self, source: str) -> tuple[Path, list[Signature]]:
        def make(folder: Path) -> None:
            text = self._preprocessed(source, folder)
            found = translate.signatures(text)
            (folder / "kernel.cpp").write_text(translate.to_cpp(text, found), "utf-8")
            own = _own_flags(self)
            stdlib = _HERE / "stdlib" / "entry.h"
            self.run(*_KERNEL, *own, "-include", stdlib, "-c", "kernel.cpp", cwd=folder)
            self.run("kernel.o", *_LINK, cwd=folder)
            if sys.platform == "darwin":  # whose linker leaves the line tables in the object file
                subprocess.run(["dsymutil", "a.out"], cwd=folder, check=True, capture_output=True)
            for name in ("kernel.o", FILENAME):
                (folder / name).unlink()
            (folder / "signatures").write_bytes(pickle.dumps(found))

        files = "a.out", "kernel.cpp", "signatures"
        built = cache.entry(self.cache, f"{_identity(self)}\n{source}", make, *files)
        return built / "a.out", pickle.loads((built / "signatures").read_bytes())

    def line_at(self, library: Path, frames: list[int]) -> int | None:
        """Return the innermost line of the Metal text among these offsets into its library."""
        if sys.platform == "darwin":
            command = ["atos", "-i", "-l", "0", "-o", f"{library}.dSYM"]
        else:
            # In a conda environment addr2line has a prefix, which the compiler knows.
            own = self.run("-print-prog-name=addr2line").strip()
            command = [shutil.which(own) or "llvm-addr2line", "-i", "-e", str(library)]
        if not frames or not shutil.which(command[0]):
            return None
        found = subprocess.run([*command, *map(hex, frames)], capture_output=True, text=True).stdout
        return next((int(n) for n in re.findall(rf"{FILENAME}:([1-9]\d*)", found)), None)

    def run(self, *arguments: str | Path, cwd: Path | None = None) -> str:
        done = subprocess.run(
            [*self.compiler, *_COMMON, *arguments],
            cwd=cwd,
            # The compiler's scratch files go in the cache too, so only that disk can fill up.
            env=os.environ | {"LC_ALL": "C"} | ({"TMPDIR": str(cwd)} if cwd else {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if not done.returncode:
            return done.stdout
        for words, code in _NO_ROOM.items():
            if words in done.stderr:
                raise OSError(code, os.strerror(code))
        raise diagnostics.first_error(done.stderr, Path(self.compiler[0]).name)

    def _preprocessed(self, source: str, folder: Path) -> str:
        (folder / FILENAME).write_text(_STANDARD_HEADER.sub("", source), "utf-8")
        headers = importlib.metadata.distribution("torch").locate_file("torch/include")
        stubs = folder / "include"  # for torch's headers, which include Metal's
        stubs.mkdir()
        for name in _STUBS:
            (stubs / f"metal_{name}").touch()
        macros = _HERE / "stdlib" / "macros.h"
        search = ["-nostdinc", f"-I{stubs}", f"-I{headers}"]
        text = self.run("-E", "-xc++", *search, "-include", macros, FILENAME, cwd=folder)
        shutil.rmtree(stubs)
        # Remove the flags for entering and leaving a file, which the next pass would check.
        return re.sub(r'^(# \d+ ".*").*', r"\1", text, flags=re.MULTILINE)


@functools.cache
def _own_flags(tools: Toolchain) -> list[str]:
    # A local variable that is read before it is set is then NaN or huge, not zero by luck.
    poison = ["-ftrivial-auto-var-init=pattern"]
    if "clang version" in _identity(tools):
        # Clang 15 and later keep a `half` expression's intermediate values in float.
        exact = ["-Xclang", "-ffloat16-excess-precision=none"]
        probe = [*tools.compiler, *exact, "-fsyntax-only", "-xc++", os.devnull]
        has_option = not subprocess.run(probe, capture_output=True).returncode
        return _CLANG + poison + exact * has_option
    # From version 13, g++ would keep a `half` expression's intermediate values in float.
    newer = [*poison, "-fexcess-precision=16"]
    return _GCC + newer * (int(tools.run("-dumpversion").partition(".")[0]) >= 12)


@functools.cache
def _identity(tools: Toolchain) -> str:
    """Return a key for everything that a build depends on, apart from the Metal source."""
    files = sorted(p for p in _HERE.rglob("*") if p.suffix in (".h", ".cpp", ".py"))
    ours = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    machine, torch = os.uname().machine, importlib.metadata.version("torch")
    return f"{tools.compiler} {tools.run('--version')} {machine} {torch} {ours}"
