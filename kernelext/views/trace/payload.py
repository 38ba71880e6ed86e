"""This module builds the explorer's messages from a trace, with highlighting, colours and folds."""

from collections.abc import Sequence
from dataclasses import replace

from kernelext.model import Config, Kernel, Links, Resources, Stage, Stages, Trace, Value
from kernelext.model.costs import Costs
from kernelext.model.stage import Listing
from kernelext.support.garbage import uncollected
from kernelext.views.boilerplate import Fold, folds
from kernelext.views.code import line_colours, sources_payload
from kernelext.views.configs import columns, common_values
from kernelext.views.findings import without_repeats
from kernelext.views.highlight import Highlighter, language_of
from kernelext.views.trace import messages
from kernelext.views.trace.control import worded
from kernelext.views.trace.estimate import boundaries_payload, outlook_payload
from kernelext.views.trace.launches import group_launches
from kernelext.views.trace.modules import chains_payload
from kernelext.views.trace.names import modules, source, what
from kernelext.views.trace.opening import first_graph, opening_tab, shown_targets
from kernelext.views.trace.regroup import regrouped

MOST_NODES = 250_000
_TEMPLATES = "Each is the template alone, as the card times it, before operations are fused in."
_MOST_POINTS, _MOST_ALIVE = 240, 12  # points of the memory curve, and arrays listed at its peak


@uncollected()
def trace_payload(trace: Trace, pending: Sequence[Trace] = ()) -> messages.Trace:
    """Return the first view: what all targets share, and a column for each target on show."""
    chains, chain_of = chains_payload(trace.origins)
    return messages.Trace(
        framework=trace.framework,
        targets=trace.targets,
        sources=sources_payload(trace.sources, line_colours(trace.origins)),
        heat=trace.heat or None,
        origins=[origin.places for origin in trace.origins],
        chains=chains,
        chain_of=chain_of,
        graph=stage_payload(trace._capture.graph),
        columns=[target_payload(each, each in pending) for each in shown_targets(trace)],
    )


def target_payload(trace: Trace, is_pending: bool = False) -> messages.Target:
    """Return a target's column, with the kernels and later stages that are already computed."""
    outlook = outlook_payload(trace)  # first, since an estimate may add a finding
    return messages.Target(
        name=trace.target,
        title=trace.target_title,
        attached=trace.attached,
        host=trace.host,
        opens_on=opening_tab(trace),
        findings=without_repeats(trace.findings),
        kernels=kernels_payload(trace.kernels) if trace.has_kernels else None,
        stages=_stages(trace.stages, Highlighter(), first_graph(trace)),
        times=trace.times,
        outlook=outlook,
        extra_tabs=("estimate", "passes") * bool(trace._capture.estimate),
        graph=stage_payload(trace.own_first_stage) if trace.own_first_stage else None,
        is_pending=is_pending,
    )


@uncollected()
def stage_payload(
    stage: Stage, highlighter: Highlighter | None = None, first: Stage | None = None
) -> messages.Stage:
    """Return a stage's text and graph. HLO is sorted into the groups of `first`, if given."""
    listing = _listing(stage, highlighter or Highlighter())
    if (size := len(stage.nodes)) > MOST_NODES:
        why = f"{size:,} operations are too many to draw: the limit is {MOST_NODES:,}. See Text."
        return messages.Stage(*listing, (), (), stage.resources, refused=why)
    stage = regrouped(stage, worded(first)) if first and stage.language == "hlo" else worded(stage)
    return messages.Stage(*listing, stage.nodes, stage.terminals, stage.resources)


def kernels_payload(kernels: tuple[Kernel, ...]) -> list[messages.Kernel]:
    highlighter = Highlighter()
    return [
        messages.Kernel(
            *_listing(kernel, highlighter),
            origins=kernel.origins,
            main=kernel.main,
            module=kernel.module,
            what=what(kernel),
            where=module or source(kernel),
            ops=kernel.ops,
            backward=kernel.backward,
            calls=kernel.calls,
            runs=kernel.runs,
            eager=kernel.eager,
            phase=kernel.phase,
            bytes_read=kernel.bytes_read,
            bytes_written=kernel.bytes_written,
            flops=kernel.flops,
            launch=kernel.launch,
            stages=_stages(kernel.stages, highlighter),
            choices=_choices(kernel, highlighter),
            notes=kernel.notes,
            is_tuned=kernel.has_configs,
            config=config_payload(kernel) if kernel.ready("config") else None,
            configs=configs_payload(kernel) if kernel.ready("configs") else None,
            is_editable=kernel.is_editable,
        )
        for kernel, module in zip(kernels, modules(kernels), strict=True)
    ]


def config_payload(kernel: Kernel) -> messages.Config:
    assert kernel.config
    return _config(kernel.config, list(kernel.config.values), {})


def configs_payload(kernel: Kernel) -> messages.Configs:
    configs, highlighter = kernel.configs, Highlighter()
    names = columns(configs)
    rows = [
        (
            [str(each.values.get(name, "")) for name in names],
            _config(each, names, _stages(each.stages, highlighter)),
        )
        for each in configs
    ]
    # A template is timed alone, so no row is of the kernel with its fused operations.
    shown = None if kernel.choices else configs.index(kernel.config)
    note = f"{common_values(configs)} {_TEMPLATES * bool(kernel.choices)}".strip()
    return messages.Configs(note, names, rows, shown)


def _config(config: Config, names: list[str], stages: messages.Stages) -> messages.Config:
    used = config.registers or 0, config.spills or 0, config.shared_bytes or 0
    telling = ((name, each) for name, each in config.values.items() if name in names)
    return messages.Config(
        label=" ".join(f"{name.removeprefix('num_')}={each}" for name, each in telling),
        resources=None if config.registers is None else Resources(*used),
        occupancy=config.occupancy,
        limited_by=config.limited_by,
        limits=config.limits,
        problem=config.problem,
        launch=config.launch,
        accesses=config.accesses,
        products=config.products,
        tensor_cores=config.tensor_cores,
        stages=stages,
    )


def _choices(kernel: Kernel, highlighter: Highlighter) -> messages.Listing | None:
    listing = Listing(f"{len(kernel.choices)} candidates", "text", "\n".join(kernel.choices), {})
    return messages.Listing(*_listing(listing, highlighter)) if kernel.choices else None


def kernel_graph_payload(trace: Trace) -> messages.Stage:
    if len(trace.kernel_graph.nodes) > MOST_NODES:
        return stage_payload(replace(trace.kernel_graph, text="", links={}))
    first = worded(first_graph(trace))
    graph, launches = group_launches(trace.kernel_graph, trace.kernels, first)
    message = stage_payload(graph)
    message.launches = list(launches.items())
    message.kernel_names = [what(kernel) for kernel in trace.kernels]
    message.boundaries = boundaries_payload(trace.ready_boundaries() or (), with_edges=True)
    return message


def costs_payload(costs: Costs) -> messages.Costs:
    """Return the costs tab. The memory curve is thinned to the highest point of each stretch."""
    memory = costs.memory
    steps = range(len(memory.curve))
    stride = len(steps) // _MOST_POINTS + 1
    stretches = (steps[at : at + stride] for at in steps[::stride])
    highest = (max(stretch, key=memory.curve.__getitem__) for stretch in stretches)
    return messages.Costs(
        flops=costs.flops,
        nbytes=costs.nbytes,
        uncounted=costs.uncounted,
        lines=[(each.line, each.flops, each.nbytes, each.origins) for each in costs.lines],
        peak=memory.peak,
        line=memory.line,
        inputs=memory.inputs,
        curve=[(memory.curve[at], memory.origins[at]) for at in highest],
        arrays=len(memory.alive),
        alive=[
            (v.name if v.op == "input" else v.op, Value(v.shape, v.dtype), v.nbytes, v.origins)
            for v in memory.alive[:_MOST_ALIVE]
        ],
    )


def _stages(
    stages: Stages, highlighter: Highlighter, first: Stage | None = None
) -> messages.Stages:
    """Return each stage, or None if it isn't computed. If `first` is given, it is left out."""
    return {
        name: stage_payload(stages[name], highlighter, first) if name in stages.computed else None
        for name in list(stages)[bool(first) :]
    }


def _listing(
    listing: Listing, highlighter: Highlighter
) -> tuple[str, str, str, Links, list[str], list[Fold]]:
    """Return the fields that a stage's message and a kernel's both start with."""
    spans = highlighter.spans(language_of(listing), listing.text.split("\n"))
    return listing.name, listing.language, listing.text, listing.links, spans, folds(listing)
