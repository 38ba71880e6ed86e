"""This module counts how many blocks of a compiled kernel one core of a card can hold at once.

NVIDIA's figures are those that the CUDA toolkit's occupancy calculator uses. AMD's are those of
LLVM's AMDGPU back end.
"""

from typing import NamedTuple

from kernelext.targets.card import Card

MOST_THREADS = 1024  # in a block, on every card
TENSOR_COLUMNS = 512  # of tensor memory, on a Blackwell core that has any
_PARTS = 4  # A core's registers are split among this many schedulers, and a warp stays on one.
# By architecture: the most blocks on a core, and its barriers. Before Hopper those never run out.
_NVIDIA: dict[str, tuple[int, int | None]] = {
    "sm_70": (32, None),
    "sm_72": (32, None),
    "sm_75": (16, None),
    "sm_80": (32, None),
    "sm_86": (16, None),
    "sm_87": (16, None),
    "sm_89": (24, None),
    "sm_90": (32, 64),
    "sm_100": (32, 64),
    "sm_101": (24, 24),
    "sm_103": (32, 64),
    "sm_110": (24, 24),
    "sm_120": (24, 24),
    "sm_121": (24, 24),
}
_AMD_SHARED_UNIT = {"gfx90a": 512, "gfx942": 512, "gfx950": 1280}  # bytes


class Block(NamedTuple):
    """A Block is what one program of a compiled kernel asks of a core."""

    warps: int
    registers: int  # for each thread
    shared_bytes: int = 0
    barriers: int = 0
    tensor_columns: int = 0
    scalar_registers: int = 0  # for each of AMD's waves


def limits(block: Block, card: Card) -> dict[str, int]:
    """Return how many blocks each resource leaves room for. The least of them applies.

    They are in the order in which a tie is named. For an architecture whose rules aren't known,
    only the resources that leave room for none are listed.
    """
    is_known = card.arch in _NVIDIA or card.arch in _AMD_SHARED_UNIT
    found = {"warps": card.threads_per_core // card.warp_size // block.warps}
    if is_known:
        found |= (_nvidia if card.arch in _NVIDIA else _amd)(block, card)
    if block.warps * card.warp_size > MOST_THREADS:
        found["warps"] = 0
    if block.shared_bytes > card.shared_bytes:
        found["shared memory"] = 0
    return {name: blocks for name, blocks in found.items() if is_known or not blocks}


def share(blocks: int, block: Block, card: Card) -> float:
    """Return the occupancy: the share of a core's warps that so many blocks fill."""
    return blocks * block.warps * card.warp_size / card.threads_per_core


def _nvidia(block: Block, card: Card) -> dict[str, int]:
    most_blocks, barriers = _NVIDIA[card.arch]
    found = {"blocks": most_blocks}
    per_warp = _rounded(max(block.registers, 1) * card.warp_size, 256)
    found["registers"] = 65536 // _PARTS // per_warp * _PARTS // block.warps
    # From Ampere on, the driver keeps a kilobyte beside each block's own.
    reserved, unit = (1024, 128) if card.capability >= (8, 0) else (0, 256)
    if taken := _rounded(block.shared_bytes + reserved, unit):
        found["shared memory"] = (card.shared_bytes + reserved) // taken
    if block.tensor_columns:
        found["tensor memory"] = TENSOR_COLUMNS // block.tensor_columns
    if barriers and block.barriers:
        found["barriers"] = barriers // block.barriers
    return found


def _amd(block: Block, card: Card) -> dict[str, int]:
    # A lane's 512 registers hold both the ordinary ones and the accumulators.
    found = {"registers": 512 // _rounded(max(block.registers, 1), 8) * _PARTS // block.warps}
    if taken := _rounded(block.shared_bytes, _AMD_SHARED_UNIT[card.arch]):
        found["shared memory"] = card.shared_bytes // taken
    if block.scalar_registers:
        found["scalar registers"] = 800 // block.scalar_registers * _PARTS // block.warps
    return found


def _rounded(amount: int, unit: int) -> int:
    return -(-amount // unit) * unit
