"""Compare hardware reports with the kernels that kernelext generates without the device.

python hardware/compare.py [REPORT]...    by default, those kept for the installed torch release

It fails on a difference that the report doesn't list as `known`.
"""

import difflib
import json
import os
import sys
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["JAX_PLATFORMS"] = "cpu"

import programs
import reading
import torch

import kernelext
from kernelext.backends.torch.on_target import attention_rules
from kernelext.targets.table import TARGETS

REPORTS = Path(__file__).with_name("reports")


def release(version):
    return ".".join(version.split(".")[:2])


def ours(name, entry, target):
    if name not in programs.CASES:
        trace = kernelext.kernels(*programs.jax_cases()[name], target=target)
        return reading.of_hlo(trace.stages["hlo"].text)
    trace = kernelext.kernels(*programs.CASES[name](), target=target, grad=entry["grad"])
    eager = kernelext.trace(*programs.CASES[name](), target=target, eager=True)
    operators = [node.op for node in eager.stages["aten"].nodes]
    return {"eager": operators, **reading.of_wrappers([trace.stages["wrapper"].text])}


def attention(target):
    card, letters = TARGETS[target].card, []
    with attention_rules.ordered_for(card), torch.device("meta"):
        for row in programs.ATTENTION:
            args, options = programs.attention_call(*row)
            call = attention_rules.Call(*args, options["enable_gqa"])
            letters.append(attention_rules.choose(card, call)[0].name[0])
    return letters


def differences(report):
    """Yield a label for each part that differs, with the first lines of the difference."""
    import jax

    target = report["target"]
    for name, entry in report["programs"].items():
        if "error" in entry or (name not in programs.CASES and report["jax"] != jax.__version__):
            continue
        try:
            generated = ours(name, entry, target)
        except kernelext.Unavailable as error:
            yield name, [str(error)]
            continue
        # The CPU's code follows the processor's vector width and its number of cores.
        for part in generated.keys() - ({"code"} if target == "cpu" else set()):
            lines = difflib.unified_diff(entry[part], generated[part], n=0, lineterm="")
            if shown := [line for line in lines if not line.startswith(("---", "+++", "@@"))]:
                yield f"{name}: {part}", shown[:6]
    if "attention" in report:
        rows = zip(programs.ATTENTION, report["attention"], attention(target), strict=True)
        if wrong := [f"{row}: {real}, not {given}" for row, real, given in rows if real != given]:
            yield "attention", [f"{len(wrong)} calls", *wrong[:5]]


def main(paths):
    reports = {path: json.loads(path.read_text()) for path in paths or REPORTS.glob("*.json")}
    failed = False
    for path, report in reports.items():
        if release(report["torch"]) != release(torch.__version__):
            print(f"{path.name}: left for torch {release(report['torch'])}")
            continue
        found = dict(differences(report))
        new = found.keys() - set(report["known"])
        print(f"{path.name}: {len(found)} parts differ, of which {len(new)} are new")
        for label in sorted(new):
            print(f"  {label} (- on the device, + without it)", *found[label], sep="\n    ")
        failed |= bool(new)
    return failed


if __name__ == "__main__":
    sys.exit(main([Path(path) for path in sys.argv[1:]]))
