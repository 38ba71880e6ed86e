"""This module takes one of Dynamo's graphs through Inductor, and reads what each step makes."""

from collections.abc import Callable
from typing import Any

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import (
    allocations,
    fusion,
    listing,
    loop_ir,
    provenance,
    signature,
)
from kernelext.backends.torch.inductor.launches import Launches, recording
from kernelext.backends.torch.parts import Generated
from kernelext.targets.table import Target


class Lowering:
    """A Lowering runs `torch.compile`'s own back end, and keeps its stages and kernels.

    The steps are `compile`, then `read_aten` and `write_code` for the forward graph and again for
    the backward graph. `on_step` is called with the name and the product of each: "dynamo" and
    "aten" give an FX graph, and "code" gives the graph's `Generated`.
    """

    def __init__(
        self, target: Target, input_count: int, on_step: Callable[[str, Any], None] | None = None
    ) -> None:
        hooks.INDUCTOR.require()
        {"cpu": hooks.CPP, "metal": hooks.METAL}.get(target.kind, hooks.TRITON).require()
        self.results: list[Generated] = []
        self.on_step = on_step or (lambda name, product: None)
        self._input_count = input_count
        self._positions: dict[str, int] = {}  # each input's place among Dynamo's, by its ATen name

    def compile(self, module: Any, inputs: list[Any], **options: Any) -> Any:
        """Have AOTAutograd trace Dynamo's graph to ATen, and return the function that runs it."""
        self.on_step("dynamo", module)
        with provenance.tracking(), hooks.functorch_config.patch(enable_autograd_cache=False):
            return hooks.compile_fx(module, inputs, inner_compile=self.compile_aten, **options)

    def compile_aten(self, module: Any, inputs: list[Any], **options: Any) -> Any:
        """AOTAutograd calls this with each ATen graph. For a backward graph, that may be later."""
        result = self.read_aten(module, options.get("is_backward", False))
        return self.write_code(module, inputs, options, result)

    def read_aten(self, module: Any, backward: bool) -> Generated:
        placeholders = module.graph.find_nodes(op="placeholder")
        outputs = hooks.tree_leaves(module.graph.output_node().args)
        returned, places = [getattr(each, "name", "") for each in outputs], signature.places(module)
        # AOTAutograd keeps Dynamo's inputs in order, unless it merges or unpacks some.
        if not backward and len(placeholders) == self._input_count:
            places |= {("input", at): node.name for at, node in enumerate(placeholders)}
        elif backward and len(outputs) == len(self._positions) == self._input_count:
            places |= {("input gradient", at): x for at, x in enumerate(returned) if x}
        if not backward:
            self._positions |= signature.of_role(places, "input")
        provenance.inherit(module)
        aten = listing.read(module, self._positions, signature.of_role(places, "input gradient"))
        result = Generated(backward, {"aten": aten}, places=places, returned=returned)
        result.missing = hooks.LINKS.findings() + hooks.REFUSALS.findings()
        result.missing += hooks.DESCRIPTIONS.findings()
        self.results.append(result)
        self.on_step("aten", module)
        return result

    def write_code(
        self, module: Any, inputs: list[Any], options: dict[str, Any], result: Generated
    ) -> Any:
        """Run Inductor on an ATen graph, fill in `result`, and return the compiled function."""

        def read_code(codegen: Any, graph: Any) -> Any:
            if hasattr(graph, "parent"):  # a branch or a loop's body is read with its graph
                return codegen(graph)
            with (
                fusion.listening(),
                loop_ir.reading() as loops,
                recording(result.backward, self._positions) as found,
            ):
                code = codegen(graph)
            result.stages["inductor"] = loops.stage()
            self.code_written(graph, code[0].value, found, result)
            return code

        # Inductor writes no code for a graph that computes nothing.
        result.stages |= dict.fromkeys(("inductor", "wrapper", "kernels"), loop_ir.NOTHING)
        with (
            provenance.tracking(),
            hooks.INDUCTOR.wrapping({"GraphLowering.codegen": read_code}),
            # A hit in either cache would skip the code generation that is to be read.
            hooks.inductor_config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        ):
            return hooks.compile_fx_inner(module, inputs, **options)

    def code_written(self, graph: Any, wrapper: str, found: Launches, result: Generated) -> None:
        """Find each launch in the wrapper. Inductor compiles the code once this returns."""
        hints = graph.sizevars.shape_env.backed_var_to_val
        sizes = {str(symbol): int(hint) for symbol, hint in hints.items() if hint.is_integer}
        found.count_flops(result.stages["aten"])
        try:
            result.stages["wrapper"], result.kernels = found.locate(wrapper, sizes)
            text = result.stages["wrapper"].text
            result.routine = allocations.read(graph, text, found.steps, result.returned)
            result.failure = None
        except LookupError as error:  # the code still runs, though it can't be shown
            result.failure = str(error), ()
        result.stages["kernels"] = found.graph.stage(graph.get_output_names(), result.kernels)
        result.flow = found.graph.flow(graph, result.returned)
        self.on_step("code", result)
