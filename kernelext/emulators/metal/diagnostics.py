"""This module finds the error that matters in a compiler's log, and its line of Metal."""

import re

from kernelext.emulators.fault import Fault
from kernelext.emulators.metal.translate import FILENAME
from kernelext.support.errors import Unavailable

_PLACE = re.compile(rf"^(?:In file included from |\s+from )?{FILENAME}:(\d+)[:,]", re.MULTILINE)
# Metal has these names, and the emulator's stdlib/ doesn't.
_LACKING = re.compile(
    r"'(quad_\w+|(?:un)?pack_\w+_to_\w+|texture(?:\dd|cube|_buffer)\w*|sampler|(?:mad|mul)24"
    r"|(?:add|sub|mad)sat|r?hadd|madhi|reflect|refract|faceforward|assert|os_log\w*"
    r"|atomic_thread_fence|thread_scope\w*)'"
)
_NAMES = {
    r" \[-fpermissive\]|, emu::Site": "",
    r" [{(]aka '[^']*'[})]": "",
    r"""^static.assert(?:ion)? failed(?: due to .*?'(?=:| "))?:? "?(.*?)"?$""": r"\1",
    r"(?:emu::|metal::)?[Vv]ec<(\w+), (\d)(?:, false)?>": r"\1\2",
    r"emu::Narrow<emu::BrainBits>": "bfloat",
    r"_Float16": "half",
}


def first_error(log: str, compiler: str) -> Fault | Unavailable:
    """Return the first error, as the rest mostly follow. One in a header is put at its caller."""
    before, *errors = re.split(r"(?m)^(?=\S.*\berror: )", log)
    error = errors[0] if errors else log
    message = error.partition("\n")[0].partition("error: ")[2] or log.strip()[-300:]
    if "poisoned" in message:
        message = "Metal has no double. Use float."
    # Take the error's own line, or g++'s "required from here" before it, or clang's note after it.
    lines = _PLACE.findall(error)[:1] if error.startswith(FILENAME) else []
    lines = lines or _PLACE.findall(before)[-1:] or _PLACE.findall(error)[:1]
    if not lines:
        return Unavailable(f"{compiler} can't build this Metal: {message}")
    is_unknown = re.search("declared|not a member|no (member|template) named|name a type", message)
    if is_unknown and (lacking := _LACKING.search(message.partition(";")[0])):
        return Fault("unsupported", f"The emulator doesn't have `{lacking[1]}`.", int(lines[0]))
    for cpp, metal in _NAMES.items():
        message = re.sub(cpp, metal, message)
    return Fault("invalid", message[:400], int(lines[0]))


def load_error(error: OSError) -> Fault | Unavailable:
    """Explain a failure to load, which is when a declared but undefined function is missed."""
    if mangled := re.search(r"symbol.*\b_+ZN?L?(\d+)(\w+)", str(error)):
        return Fault("invalid", f"`{mangled[2][: int(mangled[1])]}` is declared but not defined.")
    return Unavailable(f"The Metal emulator can't load what it built: {error}")
