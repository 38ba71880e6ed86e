"""This table lists the devices that kernels can be generated for. A new device is a new row."""

from dataclasses import dataclass

from kernelext.support.errors import Unavailable, unknown
from kernelext.targets import devices
from kernelext.targets.card import Card

KIB, MIB, GIB = 2**10, 2**20, 2**30


@dataclass(frozen=True)
class Target:
    name: str
    kind: str  # "cpu", "metal", "cuda", "rocm" or "tpu"
    card: Card | None = None
    attached: bool = False

    @property
    def device_type(self) -> str:
        """Return the frameworks' name for this kind of device."""
        return {"metal": "mps", "rocm": "cuda"}.get(self.kind, self.kind)

    @property
    def title(self) -> str:
        return self.card.name if self.card else self.name.upper()


# The figures are from the makers' data sheets, for the SXM boards, in the order of Card's fields.
# fmt: off
_ROWS = (
    Target("cpu", "cpu", attached=True),
    Target("metal", "metal", Card("Apple GPU, 10 cores", "apple", 10)),
    Target("t4", "cuda", Card(
        "Tesla T4", "sm_75", 40, 1024, 32, 64 * KIB, 4 * MIB, 15 * GIB, 320, 1.59, 64)),
    Target("a100", "cuda", Card(
        "NVIDIA A100", "sm_80", 108, 2048, 32, 163 * KIB, 40 * MIB, 80 * GIB, 2039, 1.41, 64)),
    Target("h100", "cuda", Card(
        "NVIDIA H100", "sm_90", 132, 2048, 32, 227 * KIB, 50 * MIB, 80 * GIB, 3352, 1.98, 128)),
    Target("b200", "cuda", Card(
        "NVIDIA B200", "sm_100", 148, 2048, 32, 227 * KIB, 126 * MIB, 180 * GIB, 7700, 1.96, 128)),
    Target("mi300x", "rocm", Card(
        "AMD Instinct MI300X", "gfx942", 304, 2048, 64, 64 * KIB, 4 * MIB, 192 * GIB)),
    Target("tpu", "tpu"),
)
# fmt: on
TARGETS = {target.name: target for target in _ROWS}


def check(name: str) -> None:
    if name not in TARGETS and name != "cuda":
        raise unknown("target", name, ["metal"] if name == "mps" else [*TARGETS, "cuda"])


def names(framework: str) -> tuple[str, ...]:
    """Return the targets that this framework has kernels or IR for, on this machine."""
    known = [name for name in TARGETS if (framework, name) != ("torch", "tpu")]
    return (*known, *["cuda"] * ("cuda" in devices.kinds(framework)))


def resolve(name: str | None, framework: str) -> Target:
    """Return the named target, or by default that of the best attached device."""
    attached = devices.kinds(framework)
    name = name or ("cuda" if "cuda" in attached else "metal" if "mps" in attached else "cpu")
    check(name)
    if name == "cuda" and "cuda" not in attached:
        raise Unavailable("No GPU is attached. Name a card instead, such as -t h100.")
    if name == "cpu" and "cpu" not in attached:
        raise Unavailable("JAX started without its CPU. Add cpu to JAX_PLATFORMS, and restart.")
    if name == "cuda":
        card = devices.card("cuda:0", framework)
        return Target(name, "rocm" if card.arch.startswith("gfx") else "cuda", card, attached=True)
    if name == "metal" and "mps" in attached:
        return Target(name, "metal", devices.card("mps:0", framework), attached=True)
    return TARGETS[name]
