"""This module describes the notebook's custom operators, so the helper process can define them."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import serialize, tags
from kernelext.support.errors import Unavailable


@dataclass
class Operator:
    schema: str  # with its namespace
    tags: tuple[str, ...]
    outputs: dict[str, Any] = field(default_factory=dict)  # by the arguments' shapes


def described(module: Any) -> dict[str, Operator]:
    """Describe the custom operators that an ATen graph calls, with what each call returned."""
    if any("auto_functionalized" in str(node.target) for node in tags.operations(module)):
        # An operator that writes to its arguments is wrapped. This shows the call itself.
        module = copy.deepcopy(module)
        hooks.decompose_auto_functionalized(module.graph)
    found: dict[str, Operator] = {}
    for node in tags.operations(module):
        op = node.target
        if isinstance(op, hooks.OpOverload) and not serialize.is_built_in(op):
            entry = found.setdefault(
                op.name(), Operator(str(op._schema), tuple(t.name for t in op.tags))
            )
            arguments = torch.fx.map_arg((node.args, node.kwargs), lambda n: n.meta.get("val"))
            entry.outputs[_key(op, *arguments)] = hooks.tree_map_only(
                torch.Tensor, serialize.describe, node.meta.get("val")
            )
    return found


def _key(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return serialize.describe(value).shape, value.dtype
        return None if isinstance(value, torch.device) else value

    arguments = op._schema.arguments
    given = {a.name: value for a, value in zip(arguments, args, strict=False)} | kwargs
    values = [given.get(a.name, a.default_value) for a in arguments]
    return repr([plain(leaf) for leaf in hooks.tree_leaves(values)])


@contextlib.contextmanager
def defined(
    operators: dict[str, Operator], run: Callable[..., Any] | None = None
) -> Iterator[None]:
    """Define these operators for one request only, as the notebook may define a name anew."""
    with contextlib.ExitStack() as stack:
        for name, described in operators.items():
            if hooks._dispatch_has_kernel(name):
                continue
            namespace, _, schema = described.schema.partition("::")
            library = stack.enter_context(hooks._scoped_library(namespace, "FRAGMENT"))
            library.define(schema, tags=[getattr(torch.Tag, tag) for tag in described.tags])
            fake = functools.partial(_outputs, name, described)
            torch.library.register_fake(name, fake, lib=library)
            if run:
                for key in ("CPU", "CUDA", "MPS"):
                    library.impl(name, functools.partial(run, name), key)
        yield


def _outputs(name: str, described: Operator, /, *args: Any, **kwargs: Any) -> Any:
    op = hooks.lookup_op(name)
    if not op._schema.returns:
        return None
    tensors = [t for t in hooks.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    device = tensors[0].device if tensors else None
    key = _key(op, args, kwargs)
    if key not in described.outputs:
        raise Unavailable(f"Inductor calls {name} with other shapes than the cell did.")
    return hooks.tree_map_only(
        serialize.Described,
        lambda output: output._replace(requires_grad=False).fake(device),
        described.outputs[key],
        is_leaf=lambda output: isinstance(output, serialize.Described),
    )
