"""Compiles Metal text with the system's C++ compiler, and keeps what it built."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from kernelext.emulators.fault import Fault
from kernelext.emulators.metal import translate
from kernelext.emulators.metal.translate import FILENAME, Signature
from kernelext.errors import Unavailable

MOST_CACHED_BYTES = 256 * 2**20

_HERE = Path(__file__).parent
_COMMON = ["-std=c++20", "-w", "-fPIC", "-fno-strict-aliasing", "-fdiagnostics-color=never"]
_KERNEL = [
    *("-O1", "-g", "-fwrapv", "-fsigned-char", "-ffp-contract=off", "-fno-math-errno"),
    *("-fno-exceptions", "-fno-rtti", "-fvisibility=hidden", "-fno-finite-loops"),
    *("-fno-optimize-sibling-calls", "-fno-stack-protector"),
    # Only for the calls that they insert: `runtime/memory.h` answers them.
    "-fsanitize=thread,integer-divide-by-zero",
]
_GCC = ["-fsanitize=bounds-strict", "--param=tsan-instrument-func-entry-exit=0", "-fno-plt"]
_CLANG = ["-fsanitize=array-bounds", "-Wno-c++11-narrowing", "-gdwarf-4"]
_CLANG += ["-mllvm", "-tsan-instrument-func-entry-exit=0"]
_CLANG += ["-mllvm", "-tsan-instrument-read-before-write"]
_LINK = ["-shared", *["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")]
_STANDARD_HEADER = re.compile(r"^[ \t]*#\s*include\s*<(metal_\w+|simd/simd\.h)>", re.MULTILINE)


def compiler() -> tuple[str, ...]:
    """The one that Inductor would use."""
    named = os.environ.get("CXX")
    for command in [shlex.split(named)] if named else [["g++"], ["clang++"], ["c++"]]:
        if shutil.which(command[0]):
            return tuple(command)
    raise Unavailable(
        f"Emulating Metal needs a C++ compiler, and there is no {named or 'g++ or clang++'} here. "
        "Install one (apt install g++, or conda install cxx-compiler), or name it in $CXX."
    )


def cache() -> Path:
    folder = Path(os.environ.get("KERNELEXT_CACHE") or platformdirs.user_cache_dir("kernelext"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / "metal").mkdir(mode=0o700, exist_ok=True)
    return folder / "metal"


def runtime(*flags: str) -> Path:
    def make(folder: Path) -> None:
        source = _HERE / "runtime" / "runtime.cpp"
        _run("-O2", "-fcf-protection=none", *flags, source, *_LINK, "-pthread", "-ldl", cwd=folder)

    return _cached(repr(flags), make) / "a.out"


def kernels(source: str) -> tuple[Path, list[Signature]]:
    def make(folder: Path) -> None:
        text = _preprocessed(source, folder)
        found = translate.signatures(text)
        (folder / "kernel.cpp").write_text(translate.to_cpp(text, found), "utf-8")
        own = _CLANG if "clang" in _identity(compiler()) else _GCC
        stdlib = _HERE / "stdlib" / "entry.h"
        _run(*_KERNEL, *own, "-include", stdlib, "-c", "kernel.cpp", cwd=folder)
        _run("kernel.o", *_LINK, cwd=folder)
        if sys.platform == "darwin":  # whose linker leaves the line tables in the object file
            subprocess.run(["dsymutil", "a.out"], cwd=folder, check=True, capture_output=True)
        for name in ("kernel.cpp", "kernel.o", FILENAME):
            (folder / name).unlink()
        (folder / "signatures").write_bytes(pickle.dumps(found))

    built = _cached(source, make)
    return built / "a.out", pickle.loads((built / "signatures").read_bytes())


def line_at(library: Path, frames: list[int]) -> int | None:
    """The innermost line of the Metal text among these offsets into its library."""
    if sys.platform == "darwin":
        command = ["atos", "-i", "-l", "0", "-o", f"{library}.dSYM"]
    else:
        # A conda environment's has a prefix, which its compiler knows.
        tool = _run("-print-prog-name=addr2line").strip()
        command = [tool, "-i", "-e", str(library)]
    if not frames or not shutil.which(command[0]):
        return None
    found = subprocess.run([*command, *map(hex, frames)], capture_output=True, text=True).stdout
    return next((int(n) for n in re.findall(rf"{FILENAME}:([1-9]\d*)", found)), None)


def _preprocessed(source: str, folder: Path) -> str:
    (folder / FILENAME).write_text(_STANDARD_HEADER.sub("", source), "utf-8")
    headers = importlib.metadata.distribution("torch").locate_file("torch/include")
    stubs = folder / "include"  # for torch's headers, which include Metal's
    stubs.mkdir()
    for path in Path(str(headers), "c10", "metal").glob("*.h"):
        for name in _STANDARD_HEADER.findall(path.read_text("utf-8")):
            (stubs / name).touch()
    macros = _HERE / "stdlib" / "macros.h"
    search = ["-nostdinc", f"-I{stubs}", f"-I{headers}"]
    text = _run("-E", "-xc++", *search, "-include", macros, FILENAME, cwd=folder)
    shutil.rmtree(stubs)
    # Without the marks of entering and leaving a file, which the next pass would check.
    return re.sub(r'^(# \d+ ".*").*', r"\1", text, flags=re.MULTILINE)


def _run(*arguments: str | Path, cwd: Path | None = None) -> str:
    done = subprocess.run(
        [*compiler(), *_COMMON, *arguments],
        cwd=cwd,
        env=os.environ | {"LC_ALL": "C"},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        raise _first_error(done.stderr)
    return done.stdout


def _first_error(log: str) -> Exception:
    """Later errors mostly follow from the first. One inside a header is put at its caller."""
    first, *rest = re.split(r"(?m)^(?=\S.*\berror: )", log)
    error = rest[0] if rest else log
    message = error.partition("\n")[0].partition("error: ")[2] or log.strip()[-300:]
    if "poisoned" in message:
        message = "Metal has no double. Use float."
    # The error's own line, else g++'s "required from here" before it, else clang's note after it.
    place = rf"(?m)^{FILENAME}:(\d+):"
    lines = re.findall(place, error)[:1] if error.startswith(FILENAME) else []
    lines = lines or re.findall(place, first)[-1:] or re.findall(place, error)[:1]
    if not lines:
        return Unavailable(f"{compiler()[0]} can't build the Metal emulator: {message}")
    return Fault("invalid", _in_metal_words(message), int(lines[0]))


def _in_metal_words(message: str) -> str:
    message = re.sub(
        r" [{(]aka '[^']*'[})]|static.assert(ion)? failed:?( due to .*')? ", "", message
    )
    message = re.sub(r"(?:emu::)?Vec<(\w+), (\d), false>", r"\1\2", message)
    for cpp, metal in (("_Float16", "half"), ("emu::Narrow<emu::BrainBits>", "bfloat")):
        message = message.replace(cpp, metal)
    return message[:400]


@functools.cache
def _identity(command: tuple[str, ...]) -> str:
    """All but the source that a build depends on."""
    files = sorted(p for p in _HERE.rglob("*") if p.suffix in (".h", ".cpp", ".py"))
    ours = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return f"{command} {_run('--version')} {importlib.metadata.version('torch')} {ours}"


def _cached(key: str, make: Callable[[Path], None]) -> Path:
    name = hashlib.sha256(f"{_identity(compiler())}{key}".encode()).hexdigest()[:32]
    built = cache() / name
    if built.exists():
        built.touch()
        return built
    with tempfile.TemporaryDirectory(dir=built.parent, ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch, "build")
        folder.mkdir()
        make(folder)
        try:
            folder.rename(built)
        except OSError:
            if not built.exists():  # else another notebook has just built the same
                raise
    _prune(built.parent)
    return built


def _prune(root: Path) -> None:
    """The least recently used go first."""
    room = MOST_CACHED_BYTES
    with contextlib.suppress(FileNotFoundError):  # another notebook is pruning too
        for entry in sorted(root.iterdir(), key=lambda path: -path.stat().st_mtime):
            room -= sum(path.stat().st_size for path in entry.rglob("*"))
            if room < 0:
                shutil.rmtree(entry)
