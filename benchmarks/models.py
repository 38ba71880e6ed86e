"""Other people's models through the magics: time, kernels and peak memory.

Each model gets a new process. Name some to measure only those. It exits with 1 if a magic fails,
a value differs from the plain cell's, or the Llama takes 2.5 GB.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from IPython.core.interactiveshell import InteractiveShell

import kernelext

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import real_programs

PROGRAMS = {
    name: getattr(real_programs, name.upper())
    for name in ("resnet", "bert", "whisper", "llama", "flax", "equinox", "diffrax")
}
TARGETS = ("cpu", "metal", "h100")
COLUMNS = ("operations", "%%trace", *TARGETS, "%%run_on", "error", "%%bench", "eager, compiled")
COLUMNS += ("peak", "holds")
ERROR = 1e-3
LLAMA_BYTES = 2.5e9  # the notebook and the helper each take 0.8 GB once a CUDA build is imported


class Peak(threading.Thread):
    """The most that this process and its children held at once."""

    def __init__(self):
        super().__init__(daemon=True)
        self.bytes = 0

    def run(self):
        me = psutil.Process()
        while True:
            with contextlib.suppress(psutil.Error):  # a child ended meanwhile
                held = sum(each.memory_info().rss for each in (me, *me.children(recursive=True)))
                self.bytes = max(self.bytes, held)
            time.sleep(0.1)


def stablehlo(trace):
    try:
        return trace.stages["stablehlo"].text and "StableHLO only"
    except kernelext.Unavailable as error:
        if "no host callbacks" not in str(error):
            raise
        return "refused: a host callback"


def measure(name):
    program, shell, peak = PROGRAMS[name], InteractiveShell.instance(), Peak()
    peak.start()
    names, row = shell.user_ns, {}

    def run(cell):
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell(cell).raise_error()
        return time.perf_counter() - start

    run(f"%load_ext kernelext\nfull = True{program.setup}")
    row["%%trace"] = f"{run(f'%%trace -o trace{program.cell}'):.1f} s"
    row["operations"] = len(next(iter(names["trace"].stages.values())).nodes)
    for target in TARGETS:
        seconds = run(f"%%kernels -o trace -t {target}{program.cell}")
        try:
            row[target] = f"{len(names['trace'].kernels)} in {seconds:.1f} s"
        except kernelext.Unavailable:
            if names["trace"].framework == "torch" or target == "cpu":
                raise
            row[target] = stablehlo(names["trace"])
    error = 0.0
    if program.computed:
        row["%%run_on"] = f"{run(f'%%run_on cpu{program.cell}'):.1f} s"
        ours = program.values(names)
        run(program.setup + program.cell)
        error = real_programs.error(ours, program.values(names))
        row["error"] = f"{error:.0e}"
        seconds = run(f"%%bench -o bench -d cpu{program.cell}")
        eager, compiled = (each.median * 1e3 for each in names["bench"].rows)
        row["%%bench"] = f"{seconds:.1f} s"
        row["eager, compiled"] = f"{eager:.3g}, {compiled:.3g} ms"
    row["peak"] = f"{peak.bytes / 1e9:.2f} GB"
    is_lean = program is not real_programs.LLAMA or peak.bytes < LLAMA_BYTES
    return row | {"holds": "yes" if error <= ERROR and is_lean else "NO"}


def in_new_process(name):
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, __file__, "--one", name],
            env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "KERNELEXT_CACHE": cache},
            stdout=subprocess.PIPE,
            text=True,
        )
    return {"holds": "NO"} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def main(names):
    if unknown := set(names) - PROGRAMS.keys():
        return f"No model {min(unknown)}. There are: {', '.join(PROGRAMS)}."
    print(f"| model | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 1)}")
    holds = True
    for name in names or PROGRAMS:
        row = in_new_process(name)
        print(f"| {name} | {' | '.join(str(row.get(c, '')) for c in COLUMNS)} |", flush=True)
        holds &= row["holds"] == "yes"
    return not holds


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        sys.exit(main(sys.argv[1:]))
