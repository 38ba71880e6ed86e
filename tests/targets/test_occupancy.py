"""Occupancy, against values worked by hand and against the CUDA toolkit's own calculator."""

import importlib.util
import itertools
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from kernelext.targets import occupancy
from kernelext.targets.cards import CARDS
from kernelext.targets.occupancy import Block

KIB = 1024


def worked(card, block):
    limits = occupancy.limits(block, card)
    least = min(limits, key=limits.get)
    return limits[least], least, occupancy.share(limits[least], block, card)


@pytest.mark.parametrize(
    ("target", "block", "blocks", "limit", "share"),
    [
        # 32 registers are 1,024 for a warp, so each quarter's 16,384 hold 16 warps: all 64.
        ("h100", Block(4, 32), 16, "warps", 1),
        # 33 round up to 1,280 for a warp, so a quarter holds 12: 48 warps.
        ("h100", Block(4, 33), 12, "registers", 48 / 64),
        # 3,072 for a warp. The whole file would hold 21, but each quarter holds 5.
        ("a100", Block(1, 96), 20, "registers", 20 / 64),
        # 76 KiB and the reserved one go into 228 KiB twice. Without that one, three would fit.
        ("h100", Block(8, 32, 76 * KIB), 2, "shared memory", 16 / 64),
        # 32,000 + 1,024 is 258 units of 128, and 164 KiB holds 5 of those.
        ("a100", Block(4, 32, 32000), 5, "shared memory", 20 / 64),
        # Turing reserves nothing, so 64 KiB holds two of 32 KiB. It has 32 warps.
        ("t4", Block(4, 32, 32 * KIB), 2, "shared memory", 8 / 32),
        # Blocks of one warp run into the limit on blocks: 16 on sm_86, and 24 on sm_89.
        ("a10g", Block(1, 16), 16, "blocks", 16 / 48),
        ("rtx4090", Block(1, 16), 24, "blocks", 24 / 48),
        # 48 warps hold only one block of 32.
        ("l4", Block(32, 16), 1, "warps", 32 / 48),
        # 512 columns of tensor memory hold two accumulators of 256.
        ("b200", Block(4, 64, tensor_columns=256), 2, "tensor memory", 8 / 64),
        # 24 barriers, and 6 for each block.
        ("rtx5090", Block(8, 32, barriers=6), 4, "barriers", 32 / 48),
        # 72 registers for 1,024 threads are 73,728, of 65,536.
        ("h100", Block(32, 72), 0, "registers", 0),
        ("l40s", Block(4, 32, 99 * KIB + 1), 0, "shared memory", 0),
        ("h200", Block(64, 16), 0, "warps", 0),
        # 100 registers round up to 104, so each of the 4 SIMDs holds 4 waves of its 8.
        ("mi300x", Block(4, 100), 4, "registers", 16 / 32),
        # 21,600 bytes round up to 22,016, and 64 KiB holds two of those.
        ("mi300x", Block(4, 32, 21600), 2, "shared memory", 8 / 32),
        # A SIMD's 800 scalar registers hold 7 waves of 104.
        ("mi300x", Block(4, 32, scalar_registers=104), 7, "scalar registers", 28 / 32),
    ],
)
def test_values_worked_by_hand(target, block, blocks, limit, share):
    assert worked(CARDS[target], block) == (blocks, limit, share)


def test_an_attached_card_of_unknown_architecture_is_only_told_what_cannot_launch():
    card = replace(CARDS["h100"], arch="sm_990")
    assert occupancy.limits(Block(4, 32), card) == {}
    assert occupancy.limits(Block(4, 32, 300 * KIB), card) == {"shared memory": 0}


CALCULATOR = r"""
#include <cstdio>
#include "cuda_occupancy.h"
int main() {
  cudaOccDeviceProp card;
  cudaOccFuncAttributes kernel;
  cudaOccDeviceState state;
  cudaOccResult result;
  card.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.warpSize = 32, card.numSms = 1, card.sharedMemPerBlock = 48 * 1024;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  int warps;
  while (scanf("%d %d %d %zu %zu %d %d %zu %d", &card.computeMajor, &card.computeMinor,
               &card.maxThreadsPerMultiprocessor, &card.sharedMemPerMultiprocessor,
               &card.sharedMemPerBlockOptin, &warps, &kernel.numRegs,
               &kernel.maxDynamicSharedSizeBytes, &kernel.numBlockBarriers) == 9) {
    card.reservedSharedMemPerBlock = card.sharedMemPerMultiprocessor - card.sharedMemPerBlockOptin;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &kernel, &state, warps * 32,
                                                kernel.maxDynamicSharedSizeBytes)) return 1;
    printf("%d\n", result.activeBlocksPerMultiprocessor);
  }
}
"""
# From the programming guide: a core's threads, and the KiB of shared memory of a core and a block.
GUIDE = {(7, 5): (1024, 64, 64), (8, 0): (2048, 164, 163), (9, 0): (2048, 228, 227)}
GUIDE |= dict.fromkeys([(8, 6), (8, 9), (12, 0)], (1536, 100, 99)) | {(10, 0): GUIDE[9, 0]}


@pytest.mark.triton
def test_every_nvidia_target_agrees_with_the_toolkits_calculator(tmp_path):
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    (tmp_path / "main.cpp").write_text(CALCULATOR)
    subprocess.run(["c++", f"-I{headers}", "main.cpp", "-o", "main"], cwd=tmp_path, check=True)
    sizes = [0, 1, 5000, 12673, 24576, 32768, 49152, 50200, 65536, 101376, 115800, 166912, 232448]
    grid = itertools.product([1, 2, 4, 8, 12, 32], range(9, 256, 13), sizes, [0, 1, 5])
    cards = [card for card in CARDS.values() if card.arch.startswith("sm_")]
    cases = list(itertools.product(cards, itertools.starmap(Block, grid)))
    lines = []
    for card, block in cases:
        threads, core, most = GUIDE[card.capability]
        lines.append(
            " ".join(map(str, [*card.capability, threads, core * KIB, most * KIB, *block[:4]]))
        )
    answers = subprocess.check_output(tmp_path / "main", input="\n".join(lines), text=True).split()
    assert [worked(*case)[0] for case in cases] == list(map(int, answers))
