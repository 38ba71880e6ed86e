"""What the tracing magics' flags ask for."""

from collections.abc import Iterable
from dataclasses import dataclass

from kernelext.cell.reach import Found
from kernelext.errors import unknown


@dataclass(frozen=True)
class Request:
    framework: str | None = None
    target: str | None = None
    returns: tuple[str, ...] = ()
    grad: bool = False
    wrt: tuple[str, ...] = ()
    wants_kernels: bool = False

    def chosen(self, floating: Iterable[Found]) -> list[Found]:
        """The inputs that `--wrt` names. A pytree's or module's name stands for all within it."""
        floating = list(floating)

        def within(label: str, name: str) -> bool:
            label, name = label.replace('"', "'"), name.replace('"', "'")
            return label == name or label.startswith((f"{name}[", f"{name}."))

        for name in self.wrt:
            if not any(within(found.label, name) for found in floating):
                raise unknown("floating-point input", name, [found.label for found in floating])
        return [f for f in floating if any(within(f.label, name) for name in self.wrt)]
