import pytest

START = """
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing._internal.distributed.fake_pg import FakeStore
from sharded_models import *
dist.init_process_group("fake", rank=0, world_size={dp} * {tp}, store=FakeStore())
mesh = init_device_mesh("cpu", ({dp}, {tp}), mesh_dim_names=("dp", "tp"))
x = torch.randn(8, 16)
"""


@pytest.fixture
def fake_ranks(torch_nb):
    """Return a function that makes the notebook rank 0 of torch's fake process group."""
    import torch.distributed as dist
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    def start(dp=2, tp=4):
        torch_nb(START.format(dp=dp, tp=tp))
        return torch_nb

    yield start
    dist.destroy_process_group()
    _clear_sharding_prop_cache()  # it holds this test's meshes, which equal the next one's


@pytest.fixture
def ranks(fake_ranks):
    return fake_ranks()
