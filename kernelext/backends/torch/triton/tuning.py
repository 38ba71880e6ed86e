"""This module gives a Triton kernel its stages, configurations and accesses, compiled on demand."""

import dataclasses
import difflib
import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernelext.backends.torch.triton import how_to_get
from kernelext.backends.torch.triton.candidates import Compiled, Lister, Template
from kernelext.model import Access, Config, Finding, Kernel, Launch, Resources, Stage, Stages
from kernelext.model.stage import Configs, Tuning
from kernelext.support import progress
from kernelext.support.errors import Unavailable
from kernelext.support.wording import clip
from kernelext.targets.table import Target
from kernelext.worker import helper

_HELPER = "kernelext.backends.torch.helper.compile_triton"
_INDUCTOR = "kernelext.backends.torch.triton.source:candidates"
_NO_TRITON = "The stages below a Triton kernel's source need Triton. {}"
_ADVICE = {
    True: "Index neighbouring elements along the block's `tl.arange`, or move a two-dimensional "
    "tile and transpose it.",
    False: "If you can, keep that tensor in the order in which this line goes through it.",
}
_ON_SPILLS = {
    True: "Use smaller blocks, or more warps.",
    False: "Its `configs` show whether a GPU could choose block sizes that don't spill.",
}
_MINOR = 0.1  # An access with a smaller share of its kernel's traffic isn't worth a finding.
_SMALL = 2**20  # A generated kernel that moves fewer bytes takes about as long as its launch.


def attach(
    kernel: Kernel,
    target: Target,
    lister: Lister,
    report: Callable[[Finding], None],
    is_written: bool = True,
) -> Kernel:
    """Return the kernel, able to compile the candidates that `lister` finds. This compiles none.

    `report` is given each finding about the candidate that is shown, once that is compiled.
    """
    return _Tuner(kernel, target, lister, report, is_written).attached()


def attach_generated(kernel: Kernel, target: Target, report: Callable[[Finding], None]) -> Kernel:
    """Do the same for a kernel whose text Inductor wrote, around the user's code or its own."""
    launch, templates = kernel.launch, [c for c in kernel.choices if isinstance(c, Template)]
    scalars = getattr(launch, "scalars", {})
    plain = launch and Launch(launch.grid, launch.group, launch.shared_bytes, launch.candidates)
    kernel = dataclasses.replace(kernel, launch=plain, choices=tuple(map(str, kernel.choices)))
    # Only the first call's arguments are known, and another call may pass other strides.
    lister = Lister(_INDUCTOR, (kernel.text, scalars, kernel.calls == 1))
    is_written = "user_autotune(" in kernel.text
    return _Tuner(kernel, target, lister, report, is_written, templates).attached()


@dataclasses.dataclass
class _Tuner:
    kernel: Kernel
    target: Target
    lister: Lister
    report: Callable[[Finding], None]
    is_written: bool
    templates: Sequence[Template] = ()

    def attached(self) -> Kernel:
        self._tuning = Tuning(lambda name: self._shown() if name == "config" else self._all())
        self._built: dict[int, tuple[Config, Compiled]] = {}
        stages = Stages(self._stage_names(), self._shown_stage)
        return dataclasses.replace(self.kernel, stages=stages, _tuning=self._tuning)

    def _stage_names(self) -> list[str]:
        last = ["amdgcn"] if self.target.kind == "rocm" else ["ptx", "sass"]
        return ["ttir", "ttgir", "llvm", *last]

    @functools.cached_property
    def _values(self) -> list[dict[str, Any]]:
        if not importlib.util.find_spec("triton"):
            raise Unavailable(_NO_TRITON.format(how_to_get()))
        progress.step(f"Compiling {self.kernel.name} with Triton")
        return list(helper.cached(f"{_HELPER}:list_values", self.lister, self.target))

    def _all(self) -> Configs:
        self._tuning["config"]  # so that its findings are made
        count = len(self.templates or self._values)
        configs = (
            self._template(at) if self.templates else self._own(at)[0] for at in range(count)
        )
        return Configs(configs).titled(self.kernel.name, self.target.name)

    def _shown(self) -> Config:
        """Return the first candidate that can launch, or else the first that compiles."""
        candidates = range(len(self._values))
        self._index = next((at for at in candidates if self._own(at)[0].fits), -1)
        if self._index < 0:
            self._index = next((at for at in candidates if self._own(at)[1].stages), 0)
        config, compiled = self._own(self._index)
        if config.spills:
            message = (
                f"`{self.kernel.name}` needs more registers than a thread has, so it spills "
                f"{config.spills} of them to memory, which is slow. {_ON_SPILLS[self.is_written]}"
            )
            self._find("spill", message)
        if config.problem and self.kernel.choices:
            message = f"{config.problem} So the card would take another of this kernel's `configs`."
            self._find("approximate", message)
        elif config.problem:
            self._find("unsupported", config.problem)
        if config.unread:
            self._find("unavailable", config.unread)
        if (access := _worst(config, compiled)) and (self.is_written or self._matters()):
            self.report(self._uncoalesced(access))
        return config

    def _find(self, kind: str, message: str) -> None:
        """Report at a hand-written kernel's launch, or at the line that made most of another."""
        origins = self.kernel.origins if self.is_written else self.kernel.main
        self.report(Finding.about(kind, origins, message))

    def _matters(self) -> bool:
        """Say whether a generated kernel is large, and uncoalesced whichever candidate wins."""
        if (self.kernel.bytes_read or 0) + (self.kernel.bytes_written or 0) < _SMALL:
            return False
        candidates = map(self._own, range(len(self._values)))
        return all(_worst(config, compiled) for config, compiled in candidates if config.fits)

    def _shown_stage(self, name: str) -> Stage:
        config = self._tuning["config"]
        if not config.stages:
            raise Unavailable(config.problem)
        return self._stage(self._own(self._index)[1], None, name)

    def _own(self, index: int) -> tuple[Config, Compiled]:
        if index not in self._built:
            compiled = self._compile(self.lister, index, self._values[index], index, self._values)
            if self.templates:  # its block sizes are in its text, and not in its autotuner
                values = self.templates[0].values
                compiled = compiled._replace(
                    config=dataclasses.replace(compiled.config, values=values)
                )
            self._built[index] = self._linked(compiled, None), compiled
        return self._built[index]

    def _template(self, index: int) -> Config:
        template = self.templates[index]
        lister = Lister(_INDUCTOR, (template.text, {}, False, template.grid))
        compiled = self._compile(lister, 0, template.values, index, self.templates)
        lines = _matching_lines(template.text, self.kernel.text)
        return dataclasses.replace(self._linked(compiled, lines), values=template.values)

    def _compile(
        self, lister: Lister, index: int, values: dict[str, Any], at: int, among: Sequence[object]
    ) -> Compiled:
        name = self.kernel.name
        which = f" (candidate {at + 1} of {len(among)})" * (len(among) > 1)
        progress.step(f"Compiling {name} with Triton{which}")
        try:
            found: Compiled = helper.cached(
                f"{_HELPER}:compile_one", name, lister, index, self.target
            )
        except Unavailable as error:  # Triton's compiler can end the helper process
            if len(among) == 1:
                raise
            return Compiled(Config(values, problem=f"Triton can't compile `{name}`. {error}"), {})
        return found

    def _linked(self, compiled: Compiled, lines: Mapping[int, int] | None) -> Config:
        """Give a candidate its origins and stages. `lines` maps its text to the kernel's."""

        def moved(line: int | None) -> int | None:
            return line if lines is None else lines.get(line or 0)

        config, links = compiled.config, self.kernel.links
        accesses = (dataclasses.replace(each, line=moved(each.line)) for each in config.accesses)
        return dataclasses.replace(
            config,
            accesses=tuple(
                dataclasses.replace(a, origins=links.get(a.line or 0, ())) for a in accesses
            ),
            products=tuple(dataclasses.replace(p, line=moved(p.line)) for p in config.products),
            stages=Stages(compiled.stages, functools.partial(self._stage, compiled, lines)),
        )

    def _stage(self, compiled: Compiled, lines: Mapping[int, int] | None, name: str) -> Stage:
        text, found = compiled.stages[name]
        if lines is not None:
            found = {n: lines[line] for n, line in found.items() if line in lines}
        links = {
            n: self.kernel.links[line] for n, line in found.items() if line in self.kernel.links
        }
        config = compiled.config
        used = Resources(config.registers or 0, config.spills or 0, config.shared_bytes or 0)
        return Stage(name, "mlir" if name.startswith("tt") else name, text, links, resources=used)

    def _uncoalesced(self, access: Access) -> Finding:
        text = self.kernel.text.split("\n")[access.line - 1].strip() if access.line else ""
        what = f"{access.kind} {'from' if access.kind == 'load' else 'to'} `{access.buffer or '?'}`"
        where = f", at `{clip(text, 70)}`" * bool(text)
        message = f"In `{self.kernel.name}`, the {what} isn't coalesced{where}. {access.reason}"
        origins = access.origins or self.kernel.origins
        return Finding.about("uncoalesced", origins, f"{message} {_ADVICE[self.is_written]}")


def _worst(config: Config, compiled: Compiled) -> Access | None:
    """Return the uncoalesced access that fetches the most, if any is worth a finding."""
    accesses, sectors, found = config.accesses, compiled.sectors, []
    for access, taken in zip(accesses, sectors, strict=True):
        # Accesses that take turns through one buffer, as x[::2] and x[1::2] do, share a cache line.
        same = (a for a in accesses if (a.buffer, a.kind) == (access.buffer, access.kind))
        together = sum(each.efficiency or 0 for each in same if each.coalesced is False)
        if access.coalesced is False and together <= 0.5 and taken >= _MINOR * sum(sectors):
            found.append((taken, access))
    return max(found, key=lambda each: each[0])[1] if found else None


def _matching_lines(text: str, other: str) -> dict[int, int]:
    """Map the lines of one text to the same lines of another."""
    matcher = difflib.SequenceMatcher(None, text.split("\n"), other.split("\n"), autojunk=False)
    blocks = matcher.get_matching_blocks()
    return {a + at: b + at for a, b, size in blocks for at in range(1, size + 1)}
