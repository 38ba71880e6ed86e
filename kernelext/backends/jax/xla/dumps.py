"""This module reads the LLVM IR, PTX and object code that XLA dumps while it compiles."""

import collections
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from kernelext.model import Kernel, Origin, Stage
from kernelext.support.errors import Unavailable

_FILES = {"llvm": "*ir-with-opt*.ll", "ptx": "*.ptx"}
# The line that starts a function, with its name. Mach-O puts an underscore first.
# A pattern that starts with a word is found many times sooner than one that starts with `^`.
_FUNCTION = {
    "llvm": re.compile(r'define (?<=^define ).*?@"?([\w.\-$]+)"?\(', re.MULTILINE),
    "ptx": re.compile(r"^(?:\.visible )?\.entry ([\w$]+)\(", re.MULTILINE),
    "asm": re.compile(r"^[0-9a-f]+ <_?([\w.\-$]+)>:", re.MULTILINE),
}


def compiler_options(folder: str, users: Mapping[str, Any]) -> dict[str, Any]:
    # Unanchored, this also dumps each of Triton's passes, which can take minutes.
    emitters = {"xla_dump_emitter_re": "^(llvm|ptx)$"} if jax.__version_info__ >= (0, 11) else {}
    return {**users, "xla_dump_to": folder, **emitters}


def symbol_of(name: str) -> str:
    """Return a kernel's name as PTX and a profile spell it: `fusion.1` becomes `fusion_1`."""
    return re.sub(r"\W", "_", name)


class Dumps:
    """Dumps holds the files' contents, so that no temporary file outlives the compilation."""

    def __init__(self, folder: Path, stage_names: tuple[str, ...]) -> None:
        self.stage_names = stage_names
        self._texts = {
            stage: [path.read_text() for path in sorted(folder.rglob(pattern))]
            for stage, pattern in _FILES.items()
        }
        self._objects = [path.read_bytes() for path in sorted(folder.rglob("*.o"))]
        plans = "".join(path.read_text() for path in folder.rglob("*thunk_metadata.txt"))
        # On a GPU, this counts the launches of each instruction, by its name.
        self.launches = collections.Counter(re.findall(r'profile_annotation: "(.*)"', plans))
        # On an attached card, XLA also dumps the small programs that it times.
        assignments = folder.rglob("*-buffer-assignment.txt")
        main = max(assignments, key=lambda path: ("cell" in path.name, path.name), default=None)
        siblings = (
            [*folder.rglob(main.name.replace("buffer-assignment", "live-range"))] if main else []
        )
        self.memory = "".join(path.read_text() for path in [main, *siblings] if path)
        self._indexes: dict[str, dict[str, str]] = {}

    def defines(self, kernel: str) -> bool:
        return symbol_of(kernel) in self._index("ptx" if "ptx" in self.stage_names else "llvm")

    def whole(self, stage: str, kernels: Iterable[Kernel]) -> Stage:
        """Return a stage. With no line table, each function links to all its kernel's lines."""
        text = "\n".join(self._files(stage))
        if not text:
            raise Unavailable(f"There is no {stage}: XLA left all of this cell to libraries.")
        origins = {symbol_of(kernel.name): kernel.origins for kernel in kernels}
        links, current = {}, None
        for number, line in enumerate(text.split("\n"), 1):
            if start := _FUNCTION[stage].match(line):
                current = origins.get(symbol_of(start[1]))
            if current:
                links[number] = current
            if line == ("" if stage == "asm" else "}"):
                current = None
        return Stage(stage, stage, text, links)

    def of_kernel(self, name: str, origins: tuple[Origin, ...], stage: str) -> Stage:
        text = self._index(stage).get(symbol_of(name))
        if text is None:
            raise Unavailable(f"XLA wrote no {stage} for {name}.")
        return Stage(stage, stage, text, dict.fromkeys(range(1, text.count("\n") + 2), origins))

    def _index(self, stage: str) -> dict[str, str]:
        """Return each function's text, by its symbol."""
        if stage not in self._indexes:
            index = {}
            for text in self._files(stage):
                for start in _FUNCTION[stage].finditer(text):
                    end = text.find("\n\n" if stage == "asm" else "\n}", start.start())
                    stop = len(text) if end < 0 else end + 2
                    index[symbol_of(start[1])] = text[start.start() : stop].rstrip()
            self._indexes[stage] = index
        return self._indexes[stage]

    def _files(self, stage: str) -> list[str]:
        if stage == "asm" and "asm" not in self._texts:
            self._texts["asm"] = _disassemble(self._objects)
        return self._texts[stage]


def _disassemble(objects: list[bytes]) -> list[str]:
    # Homebrew's GNU objdump may not read Mach-O.
    tools = [path for name in ("objdump", "llvm-objdump") if (path := shutil.which(name))]
    if not tools:
        raise Unavailable(
            "Assembly needs objdump, which isn't on PATH. It comes with binutils "
            "(apt install binutils), or on a Mac with `xcode-select --install`."
        )
    if not objects:
        return []
    with tempfile.TemporaryDirectory(prefix="kernelext-") as folder:
        names = [f"{index}.o" for index in range(len(objects))]
        for name, data in zip(names, objects, strict=True):
            Path(folder, name).write_bytes(data)
        for tool in tools:
            command = [tool, "--syms", "--disassemble", "--no-show-raw-insn", *names]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if not done.returncode:
                return list(_functions(done.stdout))
    reason = done.stderr.strip().partition("\n")[0]
    raise Unavailable(f"objdump failed: {reason}")


def _functions(listing: str) -> Iterator[str]:
    """Yield each function's assembly. On Apple silicon the first bears its section's label."""
    for part in re.split(r"(?m)^\d+\.o:\s+file format .*", listing):
        symbols = re.findall(r"(?m)^0+ .* __TEXT,__text (?:\S+ )?(_\S+)$", part)
        text = part.replace("<ltmp0", f"<{symbols[0]}") if symbols else part
        for block in text.expandtabs().split("\n\n"):
            if _FUNCTION["asm"].match(block.lstrip("\n")):
                yield f"{block.strip()}\n"
