"""How the time to inspect a sharded Llama's step grows with the number of fake ranks.

Two ranks and 64 take turns. It exits with 1 if 64 take more than 1.2 times as long.
"""

import statistics
import sys
import time
from pathlib import Path

from quiet_shell import run

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from sharded_models import LLAMA_STEP

MOST, ROUNDS, LAYERS = 1.2, 5, 8
SETUP = """
dist.init_process_group("fake", rank=0, world_size={0}, store=FakeStore())
model = llama(init_device_mesh("cpu", ({0},), mesh_dim_names=("dp",)), num_hidden_layers={1})
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
ids = torch.zeros(1, 2048, dtype=torch.long, device="meta")
kernelext.clear_caches()
"""


def seconds(ranks, flag):
    run(SETUP.format(ranks, LAYERS))
    start = time.perf_counter()
    trace = run(f"%%kernels {flag} -t h100{LLAMA_STEP}")
    assert trace.estimate.peak_bytes and trace.collectives[0].group_size == ranks
    taken = time.perf_counter() - start
    run("dist.destroy_process_group()")
    return taken


def main():
    run("""
%load_ext kernelext
import kernelext, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from sharded_models import llama
""")
    ratios = []
    for flag in "--eager", "":
        seconds(2, flag)  # for the imports
        pairs = [(seconds(2, flag), seconds(64, flag)) for _ in range(ROUNDS)]
        few, many = (statistics.median(each) for each in zip(*pairs, strict=True))
        ratios.append(statistics.median(many / few for few, many in pairs))
        print(f"%%kernels {flag:7}  2 ranks {few:.1f} s  64 ranks {many:.1f} s  {ratios[-1]:.2f}")
    return max(ratios) > MOST


if __name__ == "__main__":
    sys.exit(main())
