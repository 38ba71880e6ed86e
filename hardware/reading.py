"""This module reads launches and code from the compilers' output, without kernelext's help."""

import re

_CALL = re.compile(
    r"\s+(?:\w+ = )?((?:triton|cpp_fused|generated_kernel|mps_lib|extern_kernels|torch\.ops|aten)"
    r"[\w.]*)\("
)
_NO_LAUNCH = ("triton_helpers", "triton_heuristics", "triton_meta")
_COMPUTES = re.compile(r"\btmp_?(acc_?)?\d|(in|out)_ptr\d+ ?[+\[]")
_INSTRUCTION = re.compile(r' (fusion|sort|dot)\(|custom_call_target="([^"]+)"')


def of_wrappers(wrappers):
    """Return what Inductor's wrappers launch, in order, and the lines of code that compute."""
    # What follows the calls is a harness for benchmarks.
    lines = [line for text in wrappers for line in text.split("def get_args(")[0].split("\n")]
    calls = (match[1] for match in map(_CALL.match, lines) if match)
    return {
        "launches": [
            call.removesuffix(".run") for call in calls if not call.startswith(_NO_LAUNCH)
        ],
        "code": [line.strip() for line in lines if _COMPUTES.search(line)],
    }


def of_hlo(text):
    found = _INSTRUCTION.finditer(text[text.index("ENTRY") :])
    return {"launches": [match[1] or match[2] for match in found]}
