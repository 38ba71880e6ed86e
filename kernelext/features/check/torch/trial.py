"""A Trial is one call of a graph, which can be made again on any implementation of that graph."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kernelext.backends.torch import hooks
from kernelext.features.check.torch.tensors import CPU, Packed

Key = tuple[str, Any]  # "output", "input" or "grad", and a position


class Traits(NamedTuple):
    """Traits are what a caller can notice about an output, besides its values and its type."""

    memory: Key | None  # the input or the earlier output whose memory it shares
    strides: tuple[int, ...]  # with 0 for an axis whose stride doesn't matter
    requires_grad: bool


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
        traits: dict[int, Traits] | None = None,
    ) -> dict[Key, Any]:
        """Return the outputs, gradients and changed inputs. With `convert`, return all inputs.

        `traits` is filled in for each output.
        """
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
        if traits is not None:
            traits.update(_traits(arguments, values))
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


def _traits(arguments: list[Any], outputs: dict[Key, Any]) -> Iterator[tuple[int, Traits]]:
    owners: dict[int, Key] = {}
    for key, value in ({("input", at): x for at, x in enumerate(arguments)} | outputs).items():
        if torch.is_tensor(value) and value.layout == torch.strided and value.numel():
            owner = owners.setdefault(value.untyped_storage()._cdata, key)
            axes = zip(value.shape, value.stride(), strict=True)
            strides = tuple(int(step) * (size > 1) for size, step in axes)
            if key[0] == "output":
                yield key[1], Traits(None if owner == key else owner, strides, value.requires_grad)
