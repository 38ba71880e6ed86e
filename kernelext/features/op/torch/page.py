"""This module puts an operator's page together. Slow parts are computed when they are opened."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelext.features.op import source
from kernelext.features.op.torch import lazy_nodes, registry
from kernelext.features.op.torch.sample import Sample
from kernelext.model import Kernel, Origin, Stage, Stages
from kernelext.model.op import Handling, Op
from kernelext.support import progress
from kernelext.support.errors import Unavailable, unknown
from kernelext.targets.table import TARGETS
from kernelext.worker import helper

TARGET_OF = {"aten": "cpu", "cpp": "cpu", "triton": "h100", "metal": "metal"}
_CAPTIONS = {
    "aten": "The operators that reach Inductor, after decompositions.",
    "cpp": "Inductor's code for this machine's CPU.",
    "triton": f"Inductor's code for an {TARGETS['h100'].title}, generated without that device.",
    "metal": "Inductor's code for an Apple GPU, generated without that device.",
}


def named(name: str) -> Op | None:
    """Return the page for a name such as "aten.add.Tensor", or None if no operator has it."""
    parts = name.split(".")
    if len(parts) not in (2, 3):
        return None
    overloads = registry.overloads(".".join(parts[:2]))
    if not overloads:
        return _of_lazy_node(parts) if parts[0] in ("prim", "lazy_tensors") else None
    if len(parts) == 3 and name not in overloads:
        raise unknown("overload", name, overloads)
    return of_operator(overloads.get(name) or registry.main_overload(overloads.values()))


def of_lazy_kind(kind: str) -> Op | None:
    """Return the page for a lazy node's kind, such as "aten::mul", which names no overload."""
    name = kind.replace("::", ".")
    generated = [op for key, op in registry.overloads(name).items() if lazy_nodes.is_generated(key)]
    page = of_operator(registry.main_overload(generated)) if generated else named(name)
    if page:
        page.opens_on = "lazy_ir"
    return page


def of_operator(op: Any, call: Sample | None = None) -> Op:
    name = str(op)
    if not registry.is_built_in(op):
        return build(op, functools.partial(_needs_a_call, name), None)

    @functools.cache
    def sample() -> Sample | None:
        return call or _ask("search:find", name, step="Looking for a sample call")

    def compute(stage: str) -> Stage:
        if (found := sample()) is None:
            return _needs_a_call(name, stage)
        target = TARGETS[TARGET_OF[stage]]
        made = _ask("inductor:code", found, target, step="Generating code with Inductor")
        if stage == "aten":
            return Stage(stage, "python", made.stages["aten"].text, {})
        if made.failure:
            raise Unavailable(made.failure[0])
        return of_kernels(stage, made.kernels, [message for message, _ in made.notes])

    def code() -> str | None:
        return found.code if (found := sample()) else None

    return build(op, compute, code() if call else code)


def build(
    op: Any, compute: Callable[[str], Stage], sample: str | Callable[[], str | None] | None
) -> Op:
    name, schema = str(op), registry.schema(op)

    def stage(which: str) -> Stage:
        if which != "lazy_ir":
            return compute(which)
        text = _ask("lazy_ir:generate", schema, step="Generating the node with torchgen")
        return Stage(which, "cpp", text, {})

    doc_of, doc = registry.documentation(op)
    keys = registry.dispatch_keys(op)
    overloads = registry.overloads(str(op.overloadpacket))
    handling = functools.partial(_ask, "inductor:handling", name, step="Asking Inductor")
    return Op(
        name,
        "torch",
        str(torch.__version__),
        Stages([*TARGET_OF, "lazy_ir"], stage),
        {**_CAPTIONS, "lazy_ir": f"What torchgen writes from the schema. {_on_lazy(op)}"},
        registry.rules(op),
        doc,
        doc_of,
        schema,
        {key: registry.schema(each) for key, each in overloads.items()},
        tuple(tag.name for tag in op.tags),
        keys,
        _sample=sample,
        _inductor=_handling_here(op) or handling,
    )


def of_kernels(name: str, kernels: Sequence[Kernel], notes: Sequence[str] = ()) -> Stage:
    """Join all of a call's kernels into one text, in launch order."""
    if not kernels:
        raise Unavailable("Inductor needs no kernel for this call: it only views or allocates.")
    generated = any(kernel.language != "library" for kernel in kernels)
    language = name if generated else "python"
    mark = "//" if language in ("cpp", "metal") else "#"
    lines = [f"{mark} {note}" for note in notes]
    # A line without a link is boilerplate, which the page folds.
    links: dict[int, tuple[Origin, ...]] = dict.fromkeys(range(1, len(lines) + 1), ())
    for kernel in kernels:
        what = ": a library call, so there is no code to show" * (kernel.language == "library")
        lines += [""] * bool(lines) + [f"{mark} {kernel.name}{what}"]
        own = kernel.text.rstrip().split("\n")
        linked = kernel.links or dict.fromkeys(range(1, len(own) + 1), ())
        links |= {len(lines) + line: origins for line, origins in {0: (), **linked}.items()}
        lines += own
    return Stage(name, language, "\n".join(lines), links)


def _ask(function: str, *args: Any, step: str) -> Any:
    progress.step(step)
    return helper.cached(f"kernelext.features.op.torch.{function}", *args)


def _needs_a_call(name: str, stage: str) -> Stage:
    example = f"%op torch.ops.{name.rpartition('.')[0]}(x)"
    raise Unavailable(f"There is no sample call of {name}. Give one of your own: {example}")


def _handling_here(op: Any) -> Handling | None:
    """Say how Inductor handles an operator that only the notebook knows, and else return None."""
    if registry.is_built_in(op):
        return None
    if registry.is_composite(op) or registry.rules(op)["decomposition"]:
        return Handling("decomposed", "It's decomposed into other operators before lowering.")
    if (lowered := registry.notebook_lowering(op)) and not registry.is_fallback(lowered):
        return Handling("lowered", "A lowering is registered for it.", source.source(lowered))
    return None if registry.is_from_cpp(op) else registry.NO_LOWERING


def _on_lazy(op: Any) -> str:
    if not lazy_nodes.are_installed():
        return ""
    if lazy_nodes.is_generated(str(op)):
        return "The TorchScript back end is built with this node."
    if lazy_nodes.special(registry.schema(op).partition("(")[0].partition(".")[0]):
        return "The TorchScript back end has a special node for this operator instead."
    if registry.is_composite(op):
        return (
            "The TorchScript back end has no such node: it records the operators that this calls."
        )
    return "The TorchScript back end isn't built with this node."


def _of_lazy_node(parts: list[str]) -> Op | None:
    kind = "::".join(parts)
    if (text := lazy_nodes.special(kind)) is None:
        return None
    stages = Stages(["lazy_ir"], ready=[Stage("lazy_ir", "cpp", text, {})])
    caption = "A node of the lazy IR that no operator stands for, as PyTorch's header declares it."
    version = str(torch.__version__)
    return Op(kind, "torch", version, stages, {"lazy_ir": caption}, opens_on="lazy_ir")
