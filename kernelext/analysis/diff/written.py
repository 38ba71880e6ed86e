"""This module picks out the lines of a hand-written kernel that its author has a say in."""

import re

from kernelext.model import Kernel
from kernelext.model.diff import Line
from kernelext.model.stage import Listing

_COMMENT = {"metal": re.compile(r"\s*//.*"), "triton": re.compile(r"(^\s*|\s+)#.*")}
_IMPORT = re.compile(r"(import|from) |#include|triton_helpers\.set_driver_to_gpu\(")
_SETTINGS = re.compile(r"(?<=^    )configs=.*(?=,$)|'(?:signature|constants)': \{[^}]*\}")


def is_written(listing: Listing) -> bool:
    """Say whether a person wrote this, as a `@triton.jit` function or in a `%%metal` cell."""
    if not isinstance(listing, Kernel):
        return listing.name == "metal"
    if listing.language == "metal":
        return listing.launch is None and not listing.ops
    return listing.language == "triton" and (listing.eager or "user_autotune(" in listing.text)


def lines(listing: Listing, with_settings: bool) -> list[Line]:
    """Return the code, without what Inductor wraps it in. Settings are what it is compiled for."""
    comment = _COMMENT.get(listing.language, _COMMENT["triton"])
    found: list[Line] = []
    start, is_decorator = 0, False
    for number, text in enumerate(listing.text.split("\n"), 1):
        if text.startswith("@triton_heuristics."):
            start, is_decorator = len(found), True
        elif is_decorator and not text.startswith("@triton.jit"):
            found += [Line(number, each) for each in _SETTINGS.findall(text) if with_settings]
        else:
            is_decorator = False
            is_import = isinstance(listing, Kernel) and _IMPORT.match(text)
            if not is_import and (code := comment.sub("", text).rstrip()):
                found.append(Line(number, code))
    # Inductor puts its own helper functions before a kernel, and a person's after it.
    return found[start:] + found[:start]


def bare(text: str, name: str) -> str:
    """Return a line without its kernel's name, which Inductor and `Kernel.cells` change."""
    names = "|".join(map(re.escape, (name, name.rpartition("_")[0], "generated_kernel")))
    own = rf"(?:(?<=def )|(?<=void ))(?:{names})(?=\()"
    return re.sub(own, "_", text)
