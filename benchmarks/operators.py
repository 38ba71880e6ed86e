"""Runs torch's own operator database through `%%check -t metal`.

Each float32 operator is called with its first sample that is neither empty nor scalar. Results are
appended to a file, so a run that is stopped goes on where it was. It exits with 1 if fewer than
97% of the operators for which Inductor writes a Metal kernel match.
"""

import argparse
import collections
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

TARGET = 0.97
CALL = "op(x, *args, **kwargs)"
OPERATORS = {
    op.full_name: op for op in database.op_db if torch.float32 in op.supported_dtypes("cpu")
}
# Dynamo can't trace the wrapper that seeds a random operator, and a check matches streams itself.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def sample_of(op):
    for sample in op.sample_inputs("cpu", torch.float32):
        tensors = [x for x in pytree.tree_leaves(sample.input) if torch.is_tensor(x)]
        if all(x.numel() and x.dim() for x in tensors):
            return sample
    return None


def check(shell, op):
    if not (sample := sample_of(op)):
        return {"status": "no sample", "metal": False}
    shell.user_ns.update(torch=torch, op=op.op, x=sample.input)
    shell.user_ns.update(args=sample.args, kwargs=sample.kwargs)
    with capture_output(), warnings.catch_warnings(action="ignore"):
        if not shell.run_cell(CALL).success:
            return {"status": "not on the CPU", "metal": False}
        shell.user_ns.update(x=sample_of(op).input)  # it may have been changed in place
        # Naming torch tells the magic the framework, for an operator that takes no tensor.
        checked = shell.run_cell(f"%%check -t metal --text\ntorch\n{CALL}")
        if not checked.success:
            return {"status": "error", "metal": True, "message": repr(checked.error_in_exec)}
        (row,) = checked.result.rows
        metal = bool(row.kernels_run)
        if not (metal or row.library_calls):  # it may have stopped before its first launch
            trace = shell.run_cell(f"%%kernels -t metal --text\ntorch\n{CALL}").result
            written = not any(finding.kind == "unavailable" for finding in trace.findings)
            metal = written and any(kernel.language == "metal" for kernel in trace.kernels)
    return {"status": row.status, "metal": metal, "message": row.message}


def run_batch(names, results):
    shell = InteractiveShell.instance(cache_size=0)
    shell.run_cell("%load_ext kernelext").raise_error()
    for name in names:
        start = time.perf_counter()
        result = {"name": name, **check(shell, OPERATORS[name])}
        print(f"{name:48} {result['status']:12} {time.perf_counter() - start:5.1f} s", flush=True)
        with results.open("a") as file:
            print(json.dumps(result), file=file)


def read(results):
    lines = results.read_text().splitlines() if results.exists() else []
    return {result["name"]: result for result in map(json.loads, lines)}


def report(done):
    metal = [result for result in done.values() if result["metal"]]
    others = collections.Counter(r["status"] for r in done.values() if not r["metal"])
    for result in sorted(metal, key=lambda result: result["status"]):
        if result["status"] != "match":
            print(f"{result['name']:40} {result['status']:12} {result['message'][:160]}")
    matches = sum(result["status"] == "match" for result in metal)
    print(f"\ntorch {torch.__version__}: {len(done)} operators")
    print(f"With no Metal kernel: {dict(others)}")
    print(f"With one: {matches} of {len(metal)} match, {matches / max(len(metal), 1):.1%}")
    return matches >= TARGET * len(metal)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="check just these operators, again")
    default = Path("build", f"operators-{torch.__version__}.jsonl")
    parser.add_argument("--results", type=Path, default=default, help="default: %(default)s")
    parser.add_argument("--batch", type=int, default=100, help="operators for each process")
    options = parser.parse_args()
    options.results.parent.mkdir(exist_ok=True)
    if options.names:
        run_batch(options.names, options.results)
        return True
    left = [name for name in OPERATORS if name not in read(options.results)]
    for start in range(0, len(left), options.batch):
        batch = left[start : start + options.batch]
        subprocess.run([sys.executable, __file__, "--results", options.results, *batch], check=True)
    return report(read(options.results))


if __name__ == "__main__":
    sys.exit(not main())
