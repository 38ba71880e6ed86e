"""A Process is one helper process, with the temporary folder that takes all that it writes."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import psutil

from kernelext.support.errors import Unavailable
from kernelext.worker.channel import Channel

# Compilers keep something of every graph until they exit, so a process this large is replaced.
MOST_MEMORY, MOST_ON_DISK = 2 * 2**30, 256 * 2**20


class Process:
    def __init__(self, environment: dict[str, str]) -> None:
        if sys.platform == "win32":
            raise Unavailable("This needs Linux or macOS. On Windows, run Jupyter in WSL.")
        self.environment = {**os.environ, **environment}
        with contextlib.ExitStack() as stack:
            try:
                self.folder = Path(tempfile.mkdtemp(prefix="kernelext-"))
                stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
                self._log = stack.enter_context(tempfile.TemporaryFile(dir=self.folder))
                ours, theirs = map(stack.enter_context, socket.socketpair())
                with theirs:
                    self._child = self._spawn(theirs.fileno())
            except OSError as error:
                raise Unavailable(f"The helper process can't start: {error}") from None
            self._resources = stack.pop_all()
        self.pid, self.channel = self._child.pid, Channel(ours)

    def _spawn(self, end: int) -> subprocess.Popen[bytes]:
        # It gets its own caches: a file cut short by a kill would break the user's next compile.
        places = {
            "TMPDIR": str(self.folder),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "inductor"),
            "TRITON_CACHE_DIR": str(self.folder / "triton"),
            "PYTHONPATH": os.pathsep.join(_search_path()),
        }
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "kernelext.worker.server", str(end), self.folder],
            stdin=subprocess.PIPE,  # its closing tells the process that the notebook is gone
            stdout=self._log,
            stderr=self._log,
            pass_fds=[end],
            cwd=self.folder,  # the notebook's may be deleted at any time
            env=self.environment | places,
            start_new_session=True,  # a terminal's Ctrl-C is for the notebook to handle
        )

    def is_usable(self) -> bool:
        return self._child.poll() is None and self.folder.exists()  # a disk cleaner may delete it

    def has_outgrown(self) -> bool:
        on_disk = sum(path.lstat().st_size for path in self.folder.rglob("*"))
        return on_disk > MOST_ON_DISK or psutil.Process(self.pid).memory_info().rss > MOST_MEMORY

    def end(self) -> None:
        with self._resources:
            if self._child.poll() is None:
                # On this signal, a compiler that it has started deletes its unfinished files.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGTERM)
                self._child.kill()
            self._child.communicate()

    def describe_exit(self) -> str:
        code, log = self._child.wait(), self._log
        killed = code < 0 and f"was killed by {signal.Signals(-code).name}"
        how = killed or f"exited with code {code}"
        log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
        last = log.read().decode(errors="replace").strip().splitlines()[-1:]
        said = f" Its last words: {last[0][:200]}" if last and code != -signal.SIGKILL else ""
        return f"The helper process {how}. Your notebook is unharmed: try again.{said}"


def _search_path() -> list[str]:
    """Return `sys.path`, ordered so that no file of the user's hides a module that is needed.

    The notebook may have imported `random` before a `random.py` came to the front.
    """
    modules = (sys.modules.get(name) for name in ("kernelext", "numpy", "torch", "triton", "jax"))
    homes = {Path(module.__file__).parents[1] for module in modules if module and module.__file__}
    standard = Path(sysconfig.get_path("stdlib"))
    folders = [Path(entry).absolute() for entry in sys.path if entry and Path(entry).exists()]

    def rank(folder: Path) -> int:
        is_standard = folder in (standard, standard / "lib-dynload")
        return 0 if is_standard else 1 if folder in homes else 2

    return list(map(str, sorted(folders, key=rank)))
