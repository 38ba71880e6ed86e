"""This module gets the code of each of a cell's parts for one target."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from functools import cached_property

from kernelext.analysis import boundaries, saved
from kernelext.backends.torch import editing, joining
from kernelext.backends.torch.inductor import handovers, listing, notes
from kernelext.backends.torch.inductor.settings import AUTOTUNING
from kernelext.backends.torch.parts import Generated, Graph, Part, Stretch, Tracing
from kernelext.backends.torch.sharding import listing as exchanged
from kernelext.backends.torch.triton import tuning
from kernelext.backends.torch.triton.candidates import Lister
from kernelext.model import Finding, Kernel, Origin, Stage, Stages
from kernelext.model.boundary import Boundary
from kernelext.model.passes import Pass, numbered
from kernelext.support import progress
from kernelext.support.errors import Unavailable
from kernelext.targets.table import Target, resolve
from kernelext.worker import Worker, helper
from kernelext.worker.lanes import Job

_GENERATE = "kernelext.backends.torch.helper.generate:generate"
_PASSES = "kernelext.backends.torch.helper.passes:record"
_WRITTEN = "kernelext.emulators.triton.candidates:candidates"
_TRACED_ELSEWHERE = (
    "The cell was traced for {}, and {}, so {} could get other kernels. Run it with -t {}."
)


class InductorRecipe:
    def __init__(self, tracings: Sequence[Tracing], target: Target) -> None:
        """Of the tracings, it takes the one that is nearest to the target."""
        self._tracings, self.target = tracings, target
        self.tracing = tracing = min(
            tracings, key=lambda t: (t.target.kind != target.kind, len(t.differences(target)))
        )
        self._graphs = tracing.graphs
        self.findings = list(tracing.findings)
        for each in tracing.differences(target)[:1]:
            # What the traced device would refuse says nothing about this one.
            self.findings = [f for f in self.findings if f.kind != "unsupported"]
            names = tracing.target.name, each.what, target.name, target.name
            self.findings.append(
                Finding("approximate", each.line, _TRACED_ELSEWHERE.format(*names))
            )
        to_generate = [graph for graph in self._graphs if target.name not in graph.running]
        self.findings += [
            Finding("approximate", None, note) for note in _caveats(to_generate, target)
        ]
        has_backward = any(backward for _, backward in tracing.order)
        has_both = any(part.backward_tags for part, _ in tracing.order)
        later = ("aten", *["aten_backward", "saved"] * has_backward, "inductor", "wrapper")
        self.stage_names = ("saved",) * has_both + (() if tracing.is_eager else later)
        self.stage_names += ("collectives",) * bool(tracing.shards)
        self.first_stage = tracing.first_stage

    @cached_property
    def parts(self) -> list[tuple[Part, Generated]]:
        """Return each part's code, in the order in which the cell first runs it."""
        if self.target.kind == "tpu":
            raise Unavailable("Inductor has no TPU back end. JAX cells can be lowered for tpu.")
        made: dict[Part, list[Generated]] = {}
        for number, graph in enumerate(self._graphs, 1):
            which = f" (graph {number} of {len(self._graphs)})" * (len(self._graphs) > 1)
            progress.step(f"Generating code with Inductor{which}")
            made[graph] = self._generated(graph)
        parts = [
            (part, each)
            for part, backward in self.tracing.order
            for each in ([part.recorded] if isinstance(part, Stretch) else made[part])
            if each.backward == backward
        ]
        for part, generated in parts:
            self.findings += [each for each in generated.missing if each not in self.findings]
            for kind, said in (
                ("unsupported", generated.refusals),
                ("approximate", generated.notes),
            ):
                for note in said:
                    self._add(part.finding(kind, note, generated))
        self.findings += exchanged.findings(parts)
        return parts

    @property
    def job(self) -> Job | None:
        """Return the helper process's share of `parts`, for another process to do beforehand."""

        def run(worker: Worker) -> None:
            for graph in self._graphs:
                self._generated(graph, worker)

        size = sum({id(graph.fx): len(graph.fx.nodes) for graph in self._graphs}.values())
        title = f"Generating code with Inductor for {self.target.name}"
        return None if self.target.kind == "tpu" else Job(title, size, run)

    def _generated(self, graph: Graph, by: Worker | None = None) -> list[Generated]:
        request = (_GENERATE, graph.package, self.target, graph.backward)
        return graph.running.get(self.target.name) or helper.kept(_is_whole, *request, by=by)

    @cached_property
    def rows(self) -> list[list[int]]:
        """Return, for each of `parts`, where each of its kernels is in `kernels()`."""
        placed = [part.with_origins(k) for part, made in self.parts for k in made.kernels]
        rows = iter(joining.rows_of(placed))
        return [list(itertools.islice(rows, len(made.kernels))) for _, made in self.parts]

    def stage(self, name: str) -> Stage:
        if name == "saved":
            is_whole = self.stage_names[0] == "saved"  # then the first stage has both passes
            return saved.within(self.first_stage if is_whole else self.whole(), listing.is_view)
        parts = self.parts
        if name.startswith("aten"):
            parts = [part for part in parts if part[1].backward == (name == "aten_backward")]
        else:
            self._require_code()
        if name == "collectives":
            return exchanged.stage(parts, self.tracing.shards, self.target)
        key, order = name.removesuffix("_backward"), self.tracing.order
        parts = [(part, generated) for part, generated in parts if key in generated.stages]
        stages = self._graphs_with_rows() if key == "kernels" else [m.stages[key] for _, m in parts]
        stages = [
            joining.as_backward(stage) if made.backward else stage
            for stage, (_, made) in zip(stages, parts, strict=True)
        ]
        titles = [joining.title(order, part, made.backward and key == name) for part, made in parts]
        return joining.join(name, [part for part, _ in parts], stages, titles)

    def kernels(self) -> tuple[Kernel, ...]:
        self._require_code()
        placed = [
            editing.with_cells(self._placed(k, part, made), k, part, made, self.target)
            for part, made in self.parts
            for k in made.kernels
        ]
        kernels = joining.with_repeats_merged(placed)
        for kernel in (kernel for kernel in kernels if kernel.eager):
            _ = kernel.config  # as in a graph, this finds a hand-written kernel that can't launch
        return kernels

    def whole(self) -> Stage:
        """Return the ATen graphs, forward and backward, as one stage."""
        forward = self.first_stage if self.tracing.is_eager else self.stage("aten")
        has_backward = "aten_backward" in self.stage_names
        return joining.both(forward, self.stage("aten_backward")) if has_backward else forward

    def kernel_graph(self) -> Stage:
        return self.stage("kernels")

    def boundaries(self, kernels: Sequence[Kernel], graph: Stage) -> tuple[Boundary, ...]:
        return boundaries.gather(handovers.of(self.parts, self.tracing.ledger), kernels, graph)

    def passes(self) -> Stages:
        self._require_code()
        found: dict[str, Pass] = {}
        for number, graph in enumerate(self._graphs, 1):
            which = f" (graph {number} of {len(self._graphs)})" * (len(self._graphs) > 1)
            progress.step(f"Recording Inductor's passes{which}")
            sequences = helper.call(_PASSES, graph.package, self.target, graph.backward)
            titles = [
                f"{joining.title(self.tracing.order, graph, each.backward)}, {each.level}"
                for each in sequences
            ]
            for title, (_, _, stages) in zip(numbered(titles), sequences, strict=True):
                if found and len(stages) == 1:  # no pass changed it
                    continue
                names = numbered(f"{title.removeprefix(', ')}: {each.name}" for each in stages)
                for name, before, each in zip(names, [None, *names], stages, strict=False):
                    links = graph.links(each.links)
                    found[name] = Pass(name, each.language, each.text, links, before=before)
        return Stages(found, ready=found.values())

    def on(self, target: str) -> "InductorRecipe":
        return InductorRecipe(self._tracings, resolve(target, "torch"))

    def _graphs_with_rows(self) -> list[Stage]:
        pairs = zip(self.parts, self.rows, strict=True)
        return [joining.with_rows(made, rows) for (_, made), rows in pairs]

    def _placed(self, kernel: Kernel, part: Part, made: Generated) -> Kernel:
        kernel = notes.added(part.with_origins(kernel), made.may_pad)
        if kernel.language != "triton":
            return kernel
        if not kernel.links:
            kernel = _with_written_links(kernel, part)
        if not isinstance(part, Stretch):
            return tuning.attach_generated(kernel, self.target, self._add)
        if self.target.device_type != "cuda":
            return kernel
        lister = Lister(_WRITTEN, (*part.settled[kernel.text], self.target))
        return tuning.attach(kernel, self.target, lister, self._add_once)

    def _add(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings.append(finding)

    def _add_once(self, finding: Finding) -> None:
        """A kernel that doesn't compile has been reported at its launch, with its own line."""
        is_known = any((f.kind, f.line) == ("unsupported", finding.line) for f in self.findings)
        if not (is_known and finding.kind == "unsupported"):
            self._add(finding)

    def _require_code(self) -> None:
        for part, generated in self.parts:
            if generated.failure:
                found = part.finding("unavailable", generated.failure, generated)
                raise Unavailable(f"Line {found.line}: " * bool(found.line) + found.message)


def _is_whole(results: list[Generated]) -> bool:
    """Inductor may fail for a passing reason, such as a full disk or a missing compiler."""
    return not any(generated.failure or generated.missing for generated in results)


def _with_written_links(kernel: Kernel, part: Part) -> Kernel:
    """Link a hand-written kernel's lines. Its text is a copy, so they are found by their text."""
    links: dict[int, tuple[Origin, ...]] = {}
    for launch in kernel.origins:
        pending = collections.defaultdict(list)
        for text, origin in reversed(part.written.get(launch.id, [])):
            pending[text].append(origin)
        for number, text in enumerate(kernel.text.split("\n"), 1):
            if pending[text.strip()]:
                links[number] = (*links.get(number, ()), pending[text.strip()].pop())
    inside = dict.fromkeys(origin for origins in links.values() for origin in origins)
    return dataclasses.replace(kernel, links=links, origins=(*kernel.origins, *inside))


def _caveats(graphs: list[Graph], target: Target) -> list[str]:
    found = []
    settings = [graph.package.settings for graph in graphs]
    left_out = {name for each in settings for name in each.left_out}
    if target.device_type != "cuda":  # only Triton's templates can be listed without timing them
        left_out |= {name for each in settings for name in AUTOTUNING if each.inductor.get(name)}
    if left_out:
        found.append(
            "The kernels were generated without these options of Inductor, which need a real run: "
            f"{', '.join(sorted(left_out))}."
        )
    if any(graph.package.symbolic and graph.package.aten for graph in graphs):
        found.append("The stages after `fx` are only for the present sizes of the dynamic axes.")
    return found
