"""How long `%%kernels` takes, against the first torch.compile call of the same three lines.

Each measurement is a new process with empty caches. It exits with 1 if a target is missed.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 3
SETUP = """
import torch, torch.nn.functional as F
x, g, w = torch.randn(64, 256), torch.randn(256), torch.randn(256, 512)
def f():
    v = x.pow(2).mean(-1, keepdim=True)
    h = x * torch.rsqrt(v + 1e-6) * g
    return F.gelu(h @ w)
%load_ext kernelext
"""
CELL = """
v = x.pow(2).mean(-1, keepdim=True)
h = x * torch.rsqrt(v + 1e-6) * g
F.gelu(h @ w);"""
# The most seconds for each further target. Before PyTorch can seem to be built for AMD, the
# notebook must import Inductor, whose modules note the real build for the user's own compiling.
FURTHER = dict.fromkeys(("metal", "h100", "t4", "a100", "b200"), 1) | {"mi300x": 2.5}


def measure(what):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()

    def seconds(cell):
        start = time.perf_counter()
        shell.run_cell(cell).raise_error()
        return time.perf_counter() - start

    def kernels(target):
        taken = seconds(f"%%kernels -o t -t {target}{CELL}")
        assert len(shell.user_ns["t"].kernels) == 3
        return taken

    seconds(SETUP)
    if what == "compile":
        return {"compile": seconds("torch.compile(f)();")}
    times = {target: kernels(target) for target in ("cpu", *FURTHER)}
    from kernelext.worker import helper

    helper.stop()
    times["again"] = kernels("cpu")
    shell.run_cell(f"%%trace -o t -t h100{CELL}\n").raise_error()
    helper.stop()
    assert shell.user_ns["t"].kernels
    return times | {"lowered again": float(helper.pid is not None)}


def in_new_process(what):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {
            "TORCHINDUCTOR_CACHE_DIR": cache,
            "TRITON_CACHE_DIR": cache,
            "TMPDIR": cache,
            "KERNELEXT_CACHE": cache,
        }
        printed = subprocess.check_output(
            [sys.executable, __file__, what], env=environment, text=True
        )
    return json.loads(printed.splitlines()[-1])


def main():
    rounds = [in_new_process("compile") | in_new_process("kernels") for _ in range(ROUNDS)]
    median = {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}
    ratio = median["cpu"] / median["compile"]
    print(f"first torch.compile call       {median['compile']:5.2f} s")
    print(
        f"%%kernels -t cpu, all cold     {median['cpu']:5.2f} s   ratio {ratio:.2f} (at most 0.5)"
    )
    for target, most in FURTHER.items():
        print(f"then %%kernels -t {target:12} {median[target]:5.2f} s   (at most {most} s)")
    print(f"an unchanged cell again        {median['again']:5.2f} s")
    print(f"lowered again                  {'yes' if median['lowered again'] else 'no'}")
    return (
        ratio > 0.5
        or any(median[target] > most for target, most in FURTHER.items())
        or bool(median["lowered again"])
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1])))
    else:
        sys.exit(main())
