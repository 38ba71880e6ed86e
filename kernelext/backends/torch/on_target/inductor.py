"""This module lets AOTAutograd and Inductor work for a GPU that they can't run anything on."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import card
from kernelext.backends.torch.on_target.dispatch import Dispatch
from kernelext.targets.card import Card
from kernelext.targets.table import Target


@contextlib.contextmanager
def without_running(target: Target, device: Any) -> Iterator[None]:
    """Use this inside `as_target`."""

    # Tracing and constant folding both compute small constants for real, on the device.
    computing = Dispatch(device).active

    def fold(run: Any, folder: Any) -> Any:
        with computing():
            return run(folder)

    assert target.card
    with contextlib.ExitStack() as stack:
        for patch in (
            hooks.ABSENT_INDUCTOR.replacing(
                {"GraphLowering.constant_name": _upload, "unset_fake_temporarily": computing}
            ),
            hooks.ABSENT_INDUCTOR.wrapping(
                {"UniformValueConstantFolder.run": fold, "get_aten_target": _operator}
            ),
            hooks.inductor_config.patch(shape_padding=False),  # it times products to decide
            # The other way to repeat a checkpoint's random numbers needs the card's generator.
            hooks.functorch_config.patch(graphsafe_rng_functionalization=False),
            torch.autograd.set_multithreading_enabled(False),
            *(_apple() if target.kind == "metal" else _gpu(target.card)),
        ):
            stack.enter_context(patch)
        yield


def constants(graph: Any) -> dict[str, Any]:
    """Return the real values of a graph's constants, by the names that the wrapper uses."""
    return {name: getattr(value, "on_host", value) for name, value in graph.constants.items()}


def _upload(graph: Any, name: str, device: Any) -> str:
    """Stand in for Inductor's copy of a constant to the device, with a fake tensor."""
    data = graph.constants[name]
    if device in (None, data.device):
        return name
    copy = f"{name}_{device.type}{device.index or 0}"
    with graph.fake_mode:
        fake = torch.empty_strided(data.shape, data.stride(), dtype=data.dtype, device=device)
    fake.on_host = getattr(data, "on_host", data)
    graph.constants[copy], graph.constant_reprs[copy] = fake, f"{device!r} {data.dtype!r}"
    return copy


def _operator(of_node: Any, node: Any) -> Any:
    """Tell the partitioner that moving a literal is free, as it would be on the device already."""
    is_move = node.target is torch.ops.prims.device_put.default
    is_literal = is_move and node.args[0].target is torch.ops.aten.lift_fresh_copy.default
    return hooks.to_copy.overloadpacket if is_literal else of_node(node)


def _apple() -> list[Any]:
    # MetalKernel keeps these on the class, so one kernel's would show in all later ones.
    fresh = {"multistage_reduction_entry": [], "headers": hooks.OrderedSet(["utils"])}
    kind = hooks.MetalKernel
    return [mock.patch.object(kind, name, v) for name, v in fresh.items() if name in vars(kind)]


def _gpu(gpu: Card) -> list[Any]:
    def answer(value: Any) -> Any:
        return staticmethod(lambda *args, **kwargs: value)

    answers = {
        "CudaInterface.Worker.get_device_properties": answer(card.properties(gpu)),
        "CudaInterface.get_device_properties": answer(card.properties(gpu)),
        "CudaInterface.current_device": answer(0),
        "CudaInterface.is_bf16_supported": answer(gpu.capability >= (8, 0)),
        "scheduler_has_triton": answer(True),
        "triton_hash_with_backend": answer(""),  # the real one asks the driver
    }
    # A ROCm build and a CUDA build have opposite defaults for these.
    is_amd = gpu.arch.startswith("gfx")
    config, defaults = hooks.inductor_config, {"layout_optimization": not is_amd}
    if hasattr(config, "_partitioned_scatter_default"):
        defaults["partitioned_scatter_enabled"] = is_amd
    other_build = is_amd != card.IS_ROCM_BUILD
    return [hooks.ABSENT_GPU.replacing(answers), config.patch(defaults if other_build else {})]
