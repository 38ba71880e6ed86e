"""This module has JAX's CUDA plugin compile StableHLO for an NVIDIA card that isn't here."""

import math

from jax.experimental import topologies

from kernelext.backends.jax.xla.direct import Axes, Compiled, compile_on
from kernelext.targets.card import Card
from kernelext.targets.table import Target


def compile_for(stablehlo: str, target: Target, axes: Axes = ()) -> Compiled:
    assert target.card is not None
    count = math.prod(size for _, size in axes)
    # The platform must be named: the default is TPU, whose library calls out as it loads.
    topology = topologies.get_topology_desc(
        target.name, "cuda", target_config=_description(target.card), topology=f"1x1x{count}"
    )
    return compile_on(stablehlo, topology.devices, axes, ("llvm", "ptx"), attached=False)


def _description(card: Card) -> str:
    """Return XLA's GpuTargetConfigProto for the card, as text."""
    major, minor = card.capability
    reserved = 1024 if major >= 8 else 0  # shared bytes that the driver keeps on a multiprocessor
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    return f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
            core_count: {card.cores}
            fpus_per_core: {card.fpus_per_core}
            clock_rate_ghz: {card.gigahertz}
            threads_per_warp: {card.warp_size}
            threads_per_block_limit: 1024
            threads_per_core_limit: {card.threads_per_core}
            block_dim_limit_x: {2**31 - 1}
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            registers_per_block_limit: 65536
            registers_per_core_limit: 65536
            shared_memory_per_block: {48 * 1024}
            shared_memory_per_block_optin: {card.shared_bytes}
            shared_memory_per_core: {card.shared_bytes + reserved}
            l2_cache_size: {card.l2_bytes}
            device_memory_size: {card.memory_bytes}
            memory_bandwidth: {card.gigabytes_per_second * 10**9}
        }}"""
