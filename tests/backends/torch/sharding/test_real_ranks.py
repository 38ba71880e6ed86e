"""Two real gloo ranks. Only one inspects, so a real collective would leave it waiting for good."""

import json
import os
import select
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.torch_release

START = """
%load_ext kernelext
import collections, pytest, torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel as DDP
from sharded_models import *
mesh = init_device_mesh("cpu", (2,))

def inspected(trace):
    return collections.Counter(c.kind for c in trace.collectives for _ in range(c.runs))

def with_statistics(net):
    net.layers.append(nn.BatchNorm1d(16))
    return net

def weights(model):
    return [(p.to_local() if hasattr(p, "to_local") else p).tolist() for p in model.parameters()]

def step(model, optimizer):
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
MAKING = """
def new():
    torch.manual_seed(0)
    model = {}
    return model, torch.optim.AdamW(model.parameters(), foreach=False)
(model, optimizer), twin = new(), new()
x = torch.randn(8, 16) + dist.get_rank()
"""
INTERRUPTED = """
def interrupt(gradient):
    raise KeyboardInterrupt
cell = "y = x.clone().requires_grad_(); y.register_hook(interrupt); model(y).sum().backward()"
with pytest.raises(KeyboardInterrupt):
    get_ipython().run_cell_magic("kernels", "--eager -t cpu", cell)
"""
MODELS = {
    "fsdp": "shard(Net(), mesh)",
    "tensor parallelism": "split(Net(), mesh)",
    "ddp": "DDP(with_statistics(Net()), bucket_cap_mb=0.004)",
}


class Ranks:
    def __init__(self, processes):
        self._processes = processes

    def __call__(self, cell, ranks=(0, 1)):
        """Run a cell on these ranks, and return its value on the first."""
        chosen = [self._processes[rank] for rank in ranks]
        for process in chosen:
            print(json.dumps(textwrap.dedent(cell).strip()), file=process.stdin, flush=True)
        values = []
        for process in chosen:
            assert select.select([process.stdout], [], [], 240)[0], "a rank is still waiting"
            error, value = json.loads(process.stdout.readline())
            assert not error, error
            values.append(value)
        return values[0]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder, here = tmp_path_factory.mktemp("ranks"), Path(__file__)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(here.parents[3])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    commands = ([sys.executable, here.with_name("rank.py"), rank, "store"] for rank in "01")
    processes = [subprocess.Popen(each, cwd=folder, env=env, **pipes) for each in commands]
    try:
        (ranks := Ranks(processes))(START)
        yield ranks
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@pytest.mark.parametrize("name", MODELS)
def test_an_inspection_lists_what_a_real_step_sends_and_changes_nothing(both, name):
    both(MAKING.format(MODELS[name]))

    def inspected(flags, rank):
        both(f"%%kernels {flags} -o trace\nstep(model, optimizer)", [rank])
        return both("inspected(trace)", [rank])

    before = inspected("--eager -t cpu", 1)
    both("for _ in range(2):\n    step(model, optimizer), step(*twin)")  # DDP settles its buckets
    later = inspected("--eager -t h100", 0)
    compiled = inspected("-t h100", 0)
    real = both(
        "with CommDebugMode() as mode:\n    step(model, optimizer)\nby_kind(mode.get_comm_counts())"
    )
    assert before == later == compiled == real and real
    assert not both("[f for f in trace.findings if f.kind == 'graph_break']")
    both("step(*twin)")
    for rank in 0, 1:
        assert both("weights(model) == weights(twin[0])", [rank])


@pytest.mark.parametrize("name", ["fsdp", "ddp"])
def test_an_inspection_in_the_middle_of_a_real_step_changes_nothing(both, name):
    both(MAKING.format(MODELS[name]))
    both("loss = model(x).square().mean()")
    both("%%kernels --eager -t cpu\nloss.backward()", [0])
    both(INTERRUPTED, [0])
    both("loss.backward()\noptimizer.step()\noptimizer.zero_grad()\nstep(model, optimizer)")
    assert both("step(*twin), step(*twin)\nweights(model) == weights(twin[0])")


def test_a_compiler_sends_no_constant(both):
    both("%%kernels -t cpu -o trace\nn = torch.tensor(3.0)\ndist.all_reduce(n)\nn + 1", [0])
    assert both("inspected(trace)", [0]) == {"all-reduce": 1}


@pytest.mark.parametrize("name", MODELS)
def test_run_on_really_exchanges(both, name):
    both(MAKING.format(MODELS[name]))
    both("%%run_on cpu --eager\nstep(model, optimizer)")
    assert both("step(*twin)\nweights(model) == weights(twin[0])")


def test_compiled_run_on_really_exchanges(both):
    both("mine = torch.tensor([dist.get_rank() + 1.0])")
    both("%%run_on cpu\ntotal = mine * 2\ndist.all_reduce(total)")
    assert both("total.item()") == 6
