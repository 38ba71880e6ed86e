"""This module carries out one operator on stand-ins: its shapes at once, and its values later."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import device_only, on_host, recurrent, stand_ins
from kernelext.backends.torch.on_target.values import Contents, Layout, NoValues, Step, View

MIXED_DEVICES = re.compile(r"two different devices|on the same device|Device Propagation")
_DENSE = torch.strided
_LOG = logging.getLogger("torch._subclasses.fake_tensor")
# These share their argument's memory, although their schemas don't say so.
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_"}
# Batch normalization's schemas don't say that it updates these.
_STATISTICS = ("running_mean", "running_var")
_UPDATES = re.compile(r"(native|cudnn|miopen)_batch_norm|batch_norm_gather_stats_with_counts")


@functools.cache
def is_view(op: Any) -> bool:
    """Say whether an operator only describes memory anew, and so launches nothing."""
    name = op.overloadpacket.__name__
    in_place = torch.Tag.inplace_view in op.tags and not name.startswith("resize")
    return bool(op.is_view or in_place or name in _UNMARKED_VIEWS)


def written(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """Return the tensors that a call writes to."""
    if not (names := _written_names(op)):
        return []
    given = on_host.arguments(op, args, kwargs)
    names = tuple(name for name in names if given.get("training", True) or name not in _STATISTICS)
    return [t for t in hooks.tree_leaves([given.get(n) for n in names]) if torch.is_tensor(t)]


@functools.cache
def _written_names(op: Any) -> tuple[str, ...]:
    updates = _UPDATES.fullmatch(op.overloadpacket.__name__)
    return tuple(
        each.name
        for each in op._schema.arguments
        if (each.alias_info and each.alias_info.is_write) or (updates and each.name in _STATISTICS)
    )


class Calls:
    def __init__(self, device: Any, at_once: bool, on_mixed: Callable[[], None]) -> None:
        """`at_once` computes every value straight away, so random numbers come in their order."""
        self._device, self._at_once, self._on_mixed = device, at_once, on_mixed

    @functools.cached_property
    def _fake_mode(self) -> Any:
        return hooks.FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)

    def __call__(self, op: Any, args: Any, kwargs: Any, has_values: bool = True) -> Any:
        if is_view(op):
            with stand_ins.on_shapes_alone():
                return stand_ins.registered(op(*args, **kwargs))
        leaves, structure = hooks.tree_flatten((args, kwargs))
        changed = written(op, args, kwargs)
        if op is hooks.unscale:
            changed = list(args[0])  # GradScaler finds no overflow, so its optimizer does step
        views = [stand_ins.view(each) if torch.is_tensor(each) else each for each in leaves]
        step = Step(op, views, structure)
        has_values &= all(view.contents.exist for view in step.views())
        if has_values and any(stand_ins.contents(tensor) is None for tensor in changed):
            return self._into_real_tensors(op, leaves, structure)
        try:
            fakes, results = self._shapes(op, leaves, structure)
        except Exception as error:
            # Its shapes depend on values, or it is the user's mistake, which the CPU words best.
            if has_values:
                return self._now(step, leaves, changed)
            if isinstance(error, hooks.DataDependent | hooks.DynamicOutputShape):
                raise NoValues("this needs a value, and a meta tensor has none") from None
            if isinstance(error, hooks.UnsupportedOperator):
                raise NoValues(f"`{op}` has no rule for its shapes, so it needs values") from None
            raise
        if any(getattr(each, "layout", _DENSE) != _DENSE for each in hooks.tree_leaves(results)):
            if has_values:  # a sparse tensor has no stand-in, so its work stays here
                return self._now(step, leaves, changed)
            raise NoValues("this makes a sparse tensor, and a meta tensor has no values for it")
        later = step if has_values else None
        originals = {id(fake): leaf for fake, leaf in zip(fakes, leaves, strict=True)}
        for tensor in changed:
            fake = next(fake for fake in fakes if originals[id(fake)] is tensor)
            self._reshape(tensor, fake, step, leaves)
        self._write(changed, step, later)

        def made(at: int, fake: Any) -> Any:
            if not torch.is_tensor(fake) or id(fake) in originals:
                return originals[id(fake)] if torch.is_tensor(fake) else fake
            view = View(Contents(step=later), Layout.of(fake))
            step.made[at] = view, (nbytes := fake.untyped_storage().nbytes())
            return stand_ins.new(view.layout, nbytes, fake.device, view.contents)

        flat, shape = hooks.tree_flatten(results)
        flat = [made(at, fake) for at, fake in enumerate(flat)]
        if has_values and self._at_once:
            step.run()
        return hooks.tree_unflatten([self._left_device(each, leaves) for each in flat], shape)

    def _shapes(self, op: Any, leaves: list[Any], structure: Any) -> tuple[list[Any], Any]:
        """Run the operator on fake tensors, which know the device's own strides and dtypes."""

        def attempt(device: Any) -> tuple[list[Any], Any]:
            fakes = [self._fake(each, device) if torch.is_tensor(each) else each for each in leaves]
            args, kwargs = hooks.tree_unflatten(fakes, structure)
            was_quiet, _LOG.disabled = _LOG.disabled, True  # it logs the errors that it raises
            try:
                with self._fake_mode:
                    if recurrent.is_library_call(op):
                        return fakes, recurrent.blank(op, on_host.arguments(op, args, kwargs))
                    return fakes, device_only.FORMS.get(op.name(), op)(*args, **kwargs)
            finally:
                _LOG.disabled = was_quiet

        try:
            return attempt(None)
        except RuntimeError as error:
            if not MIXED_DEVICES.search(str(error)):
                raise
        self._on_mixed()
        return attempt(self._device)

    def _fake(self, tensor: Any, device: Any) -> Any:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        own = self._device if tensor.is_meta else tensor.device
        return hooks.FakeTensor(self._fake_mode, meta, device or own)

    def _reshape(self, tensor: Any, fake: Any, step: Step, leaves: list[Any]) -> None:
        """Follow an `out=` that was resized, or a real tensor that now has no values."""
        if tensor.shape != fake.shape or stand_ins.contents(tensor) is None:
            nbytes = fake.untyped_storage().nbytes()
            blank = Contents(torch.zeros(nbytes, dtype=torch.uint8, device="cpu").untyped_storage())
            tensor.data = stand_ins.new(Layout.of(fake), nbytes, tensor.device, blank)
            step.leaves[next(at for at, x in enumerate(leaves) if x is tensor)] = View(
                blank, Layout.of(fake)
            )

    def _write(self, changed: list[Any], step: Step, later: Step | None) -> None:
        olds = [stand_ins.view(tensor).contents for tensor in changed]
        for tensor, old in zip(changed, olds, strict=True):
            stand_ins.write(tensor, step.written.setdefault(old, Contents(step=later)))

    def _left_device(self, result: Any, leaves: list[Any]) -> Any:
        """Return a result that lies on the host as a real tensor, if it has values."""
        held = torch.is_tensor(result) and stand_ins.contents(result)
        is_new = held and held.exist and all(result is not leaf for leaf in leaves)
        if is_new and result.is_cpu:
            return stand_ins.view(result).on_host().clone()
        return result

    def _now(self, step: Step, leaves: list[Any], changed: list[Any]) -> Any:
        step.written = {stand_ins.view(tensor).contents: Contents() for tensor in changed}
        results = step.call()
        for tensor in changed:
            old = stand_ins.view(tensor).contents
            stand_ins.write(tensor, step.written.get(old, old))
        if changed and step.op._schema.returns:
            return changed[0] if len(changed) == 1 else tuple(changed)

        def placed(at: int, result: Any) -> Any:
            stays = not torch.is_tensor(result) or result.layout != torch.strided
            stays |= self._device.type == "cpu"
            stays |= (step.op.overloadpacket.__name__, at) == ("_pack_padded_sequence", 1)
            return result if stays else stand_ins.of(result, self._device)

        flat, shape = hooks.tree_flatten(results)
        return hooks.tree_unflatten([placed(at, each) for at, each in enumerate(flat)], shape)

    def _into_real_tensors(self, op: Any, leaves: list[Any], structure: Any) -> Any:
        if op.overloadpacket.__name__ not in ("copy_", "_foreach_copy_"):
            self._on_mixed()
        real = hooks.tree_map_only(torch.Tensor, stand_ins.on_host, leaves)
        args, kwargs = hooks.tree_unflatten(real, structure)
        return op(*args, **kwargs)
