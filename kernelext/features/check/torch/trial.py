"""A Trial is one call of a graph, which can be made again on any implementation of that graph."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.features.check.torch.tensors import CPU, Packed

Key = tuple[str, Any]  # "output", "input" or "grad", and a position


@dataclass(frozen=True)
class Trial:
    inputs: Packed
    random_state: Any
    tangents: dict[int, Any] = field(default_factory=dict)  # by output, for the backward pass

    def run(
        self,
        function: Callable[..., Any],
        device: Any = CPU,
        convert: Callable[[Any], Any] | None = None,
    ) -> dict[Key, Any]:
        """Return the outputs, gradients and changed inputs. With `convert`, return all inputs."""
        arguments = self.inputs.unpack(device)
        if convert:
            arguments = [convert(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        leaves = {}
        for at, like in enumerate(self.inputs.described):
            if getattr(like, "requires_grad", False):
                leaf = leaves[at] = arguments[at].requires_grad_()
                if not like.is_leaf:  # so it may be written to
                    with torch.enable_grad():
                        arguments[at] = hooks.unsafe_view(leaf, leaf.shape)
        torch.set_rng_state(self.random_state)
        outputs = function(*arguments)
        values = {("output", at): x for at, x in enumerate(outputs) if x is not None}
        pairs = [
            (outputs[at], tangent.to(outputs[at], copy=True))
            for at, tangent in self.tangents.items()
            if outputs[at].requires_grad
        ]
        if pairs and leaves:
            ends, tangents = zip(*pairs, strict=True)
            with hooks._DisableAutocast():
                gradients = torch.autograd.grad(
                    ends, [*leaves.values()], tangents, allow_unused=True
                )
            for (at, leaf), gradient in zip(leaves.items(), gradients, strict=True):
                values["grad", at] = torch.zeros_like(leaf) if gradient is None else gradient
        changed = range(len(arguments)) if convert else self.inputs.changed(arguments)
        return values | {("input", at): arguments[at] for at in changed}
