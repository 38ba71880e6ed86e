"""This module gives these tests a notebook with a layer and a batch, as written for a GPU."""

import pytest

SETUP = """
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
L, z, bf16 = nn.Linear(256, 256), torch.randn(64, 256), torch.bfloat16
"""


@pytest.fixture
def gpu_nb(torch_nb):
    torch_nb(SETUP)
    return torch_nb
