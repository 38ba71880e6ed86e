"""How many generated kernels pass their own check unedited, and fail it after a wrong edit.

Arguments choose targets and programs: `python benchmarks/editing.py metal ResNet`. It exits with 1
if an unedited kernel fails, or a wrong edit passes.
"""

import collections
import sys
from pathlib import Path

from quiet_shell import run, shell

from kernelext.support.errors import Unavailable

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from editable import PROGRAMS, spoiled

TARGETS = ("h100", "metal")
# Inductor's own Metal kernel for a batch norm has every thread update the running statistics.
STOPS = {"These buffers take": "too large", "updates out_ptr": "has a race"}
GOOD = ("against ATen", "against a copy", "refused", *STOPS.values())


def outcome(kernel):
    """Return what became of one kernel, and any error."""
    try:
        source, check = kernel.cells()
    except Unavailable as error:
        return "refused", error
    try:
        run(source)
        run(check)
    except Exception as error:
        return next((STOPS[words] for words in STOPS if words in str(error)), "failed"), error
    run(spoiled(source))
    try:
        run(check)
    except AssertionError:
        return "against a copy" if "_unedited" in source else "against ATen", None
    return "missed the wrong edit", None


def main(words):
    run("%load_ext kernelext\n%xmode Minimal")
    names = [name for name in PROGRAMS if any(word in name for word in words)] or PROGRAMS
    total = collections.Counter()
    for target in [each for each in TARGETS if each in words] or TARGETS:
        for name in names:
            setup, flags, cell = PROGRAMS[name]
            run(setup)
            run(f"%%kernels -t {target} {flags} -o traced\n{cell.strip()};")
            counts = collections.Counter()
            for kernel in shell.user_ns["traced"].kernels:
                if kernel.language in ("triton", "metal"):
                    result, error = outcome(kernel)
                    counts[result] += 1
                    if result != "against ATen":
                        print(f"    {kernel.name}: {result}. {str(error or '')[:300]}")
            print(f"{target:6}{name:26}{dict(counts)}", flush=True)
            total += counts
    print(dict(total))
    return any(result not in GOOD for result in total)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
