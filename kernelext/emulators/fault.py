"""The emulators raise this module's error when they find something wrong with a kernel."""

from dataclasses import dataclass

from kernelext.support.errors import UsageError


@dataclass(eq=False)
class Fault(UsageError):
    """A Fault says what is wrong with a kernel, and on which line.

    Its `kind` is "undefined" for what a GPU would hide, "invalid" for what Metal would refuse,
    "assertion" for a kernel's own report, or "unsupported" for a limit of the emulator.
    """

    kind: str
    message: str
    line: int | None = None  # of the kernel's text
    kernel: str | None = None

    def __str__(self) -> str:
        return self.message
