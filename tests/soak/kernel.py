"""A real Jupyter kernel, driven as JupyterLab drives one."""

import ast
import getpass
import os
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from jupyter_client import KernelManager

_PATIENCE = 280  # seconds of silence, after which a cell is taken to hang
_OPTIONS = ["--HistoryManager.hist_file=:memory:", "--InteractiveShell.colors=nocolor"]


@dataclass
class Outcome:
    error: str = ""  # as "Name: message"
    traceback: str = ""
    stderr: str = ""
    seconds: float = 0.0
    late: float | None = None  # how long it went on after a disturbance, if that came in time


class Kernel:
    """`temporary` is its $TMPDIR, and `cache` its $KERNELEXT_CACHE."""

    def __init__(self, temporary, cache):
        self.temporary, self.cache, self.comms = Path(temporary), Path(cache), set()
        self.temporary.mkdir(exist_ok=True)
        # Sharing Inductor's cache spares each kernel the seconds of precompiling torch's headers.
        shared = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        shared.mkdir(exist_ok=True)
        if not (self.temporary / shared.name).exists():
            (self.temporary / shared.name).symlink_to(shared)
        self.log = self.temporary.with_suffix(".log")
        # Without the tests' sitecustomize.py, the cycle collector runs as often as a user's does.
        folders = [each for each in sys.path if each and Path(each).name != "processes"]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(folders),
            "TMPDIR": str(temporary),
            "KERNELEXT_CACHE": str(cache),
            "KERNELEXT_KEEP_LOWERED": "1",
        }
        environment.pop("TORCHINDUCTOR_CACHE_DIR", None)  # torch sets it in any process of its own
        self._manager = KernelManager(shutdown_wait_time=60)
        with self.log.open("w") as log:
            self._manager.start_kernel(env=environment, stderr=log, extra_arguments=_OPTIONS)
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(_PATIENCE)
        self.interrupt = self._manager.interrupt_kernel  # SIGINT, to the kernel's process group

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.stop_channels()
        self._manager.shutdown_kernel()

    def run(self, code, cell="", disturb=None, after=0.0):
        """`disturb` is called `after` seconds into the cell, unless that has ended."""
        outcome, start, disturbed = Outcome(), time.monotonic(), []
        timer = threading.Timer(after, lambda: (disturbed.append(time.monotonic()), disturb()))
        for kind, content in self._messages(code, cell):
            if kind == "execute_input" and disturb:
                timer.start()
            elif kind == "error" and not outcome.error:
                outcome.error = f"{content['ename']}: {content['evalue']}"
                outcome.traceback = "\n".join(content["traceback"])
            elif kind == "stream" and content["name"] == "stderr":
                outcome.stderr += content["text"]
            elif kind == "execute_reply" and content["status"] == "error" and not outcome.error:
                outcome.error = f"{content['ename']}: {content['evalue']}"
        timer.cancel()
        if timer.ident:
            timer.join()
        outcome.seconds = time.monotonic() - start
        outcome.late = time.monotonic() - disturbed[0] if disturbed else None
        return outcome

    def __call__(self, code, cell=""):
        outcome = self.run(code, cell)
        assert not outcome.error, f"{code}\n{outcome.error}\n{outcome.traceback}"

    def value(self, expression):
        """It must be a literal."""
        *_, (_, reply) = self._messages("", wanted={"it": f"repr({expression})"})
        found = reply["user_expressions"]["it"]
        assert found["status"] == "ok", f"{expression}\n{found['ename']}: {found['evalue']}"
        return ast.literal_eval(ast.literal_eval(found["data"]["text/plain"]))

    def leftovers(self):
        """Inductor's own cache is torch.compile's, in the notebook, and no file of ours."""
        return [path for path in self.temporary.iterdir() if "torchinductor" not in path.name]

    def _messages(self, code, cell="", wanted=None):
        content = {"code": code, "silent": bool(wanted), "store_history": not wanted}
        content |= {"user_expressions": wanted or {}, "stop_on_error": False}
        request = self._client.session.msg("execute_request", content, metadata={"cellId": cell})
        self._client.shell_channel.send(request)
        while True:
            message = self._client.get_iopub_msg(timeout=_PATIENCE)
            kind, content = message["msg_type"], message["content"]
            if kind in ("comm_open", "comm_close"):
                (self.comms.add if kind == "comm_open" else self.comms.discard)(content["comm_id"])
            elif message["parent_header"].get("msg_id") == request["msg_id"]:
                if content.get("execution_state") == "idle":
                    break
                yield kind, content
        # An interrupt that lands in ipykernel's own code leaves a request without a reply.
        while self._client.shell_channel.socket.poll(_PATIENCE * 1000 if wanted else 1000):
            reply = self._client.get_shell_msg()
            if reply["parent_header"]["msg_id"] == request["msg_id"]:
                yield "execute_reply", reply["content"]
                return
